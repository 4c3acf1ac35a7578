"""Trains two clusters under TLS in network namespaces, and keeps striking them. It takes root.

Each machine has a thin link, and every 10 s a random process is killed or frozen. Every third time,
some machines are also cut off. A cluster passes if it ends within a point of a run without faults,
no process ends unasked, and the one that is never killed grows in neither memory nor descriptors.
"""

import argparse
import collections
import json
import random
import re
import shutil
import signal
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from _links import Host, partition, switched_hosts

BEAT_SECONDS = 10
UPLOAD_MEGABITS = (20, 30)  # The links set the pace, so a run takes as long on any machine.
MEMORY_GROWTH_MAX = 1.05
DESCRIPTOR_GROWTH_MAX = 1  # A connection may be half open when they are counted.

COMMON = """
run = {{ steps = {steps}, eval_every = {eval_every}, checkpoint_every = "30s", threads = 1 }}
model.hidden = [64]
optimizer = {{ lr = 0.02, momentum = 0.9, schedule = "cosine" }}
network = {{ timeout = "3s", tls = {{}} }}
"""


@dataclass(frozen=True)
class Cluster:
    name: str
    keys: str
    roles: tuple[str, ...]
    steps_per_minute: int


CLUSTERS = [
    Cluster(
        "failover",
        'protocol = { kind = "sync", min_workers = 3 }',
        ("servers",) * 2 + ("workers",) * 4,
        105,
    ),
    Cluster("gossip", 'gossip.algorithm = "sgp"', ("peers",) * 6, 580),
]


class Node:
    """A process with a machine and a folder of its own."""

    def __init__(self, starling: Path, file: Path, name: str, host: Host) -> None:
        self.name, self.host, self.out = name, host, file.parent / name
        self.command = [*host.prefix, str(starling), "node", str(file), "--name", name]
        self.command += ["--out", str(self.out), "--resume"]
        self.start()

    def start(self) -> None:
        with self.out.with_suffix(".log").open("a") as log:
            self.process = subprocess.Popen(self.command, stdout=log, stderr=log)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def step(self) -> int:
        metrics = self.out / "metrics.jsonl"
        lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
        return max((json.loads(line)["step"] for line in lines), default=0)

    def mebibytes(self) -> float:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.findall(r"VmRSS:\s+(\d+)", status)[0]) / 1024

    def descriptors(self) -> int:
        return len(list(Path(f"/proc/{self.process.pid}/fd").iterdir()))


def write_file(cluster: Cluster, folder: Path, steps: int, hosts: list[Host]) -> Path:
    text = COMMON.format(steps=steps, eval_every=max(1, steps // 200)) + cluster.keys
    for index, (role, host) in enumerate(zip(cluster.roles, hosts, strict=True)):
        text += f'\n[[node]]\nname = "n{index}"\n{role} = 1\n'
        text += f'address = "{host.address}:7400"\n' if role != "workers" else ""
    folder.mkdir(parents=True)
    (folder / "soak.toml").write_text(text)
    return folder / "soak.toml"


def accuracy_in(*folders: Path) -> float:
    summaries = [json.loads(s.read_text()) for f in folders for s in f.glob("summary.json")]
    return 100 * min(float(s["test_accuracy"]) for s in summaries if s["status"] == "finished")


def strike(nodes: list[Node], draws: random.Random, with_partition: bool) -> list[str]:
    """Some blows outlast the timeout, and some do not. All are over when this returns."""
    victim = draws.choice(nodes)
    is_killed = victim is not nodes[0] and draws.random() < 0.6
    hosts = [node.host for node in nodes]
    island = draws.sample(hosts, draws.randint(1, len(hosts) // 2)) if with_partition else []
    with partition(island, [host for host in hosts if host not in island]):
        if is_killed:
            victim.kill()
        else:
            victim.process.send_signal(signal.SIGSTOP)
        time.sleep(draws.uniform(1, 6))
        if is_killed:
            victim.start()
        else:
            victim.process.send_signal(signal.SIGCONT)
    return ["kills" if is_killed else "freezes", *(["partitions"] if island else [])]


def early_and_late(samples: list[float]) -> tuple[float, float]:
    """The medians of the second fifth, when all is warm, and of the last."""
    fifth = max(1, len(samples) // 5)
    return statistics.median(samples[fifth : 2 * fifth]), statistics.median(samples[-fifth:])


def soak(cluster: Cluster, hosts: list[Host], given: argparse.Namespace) -> bool:
    steps, seconds = round(cluster.steps_per_minute * given.minutes), 60 * given.minutes
    file = write_file(cluster, given.out / cluster.name, steps, hosts)
    calm = file.parent / "calm"
    for words in (["certs", str(file)], ["run", str(file), "--out", str(calm), "--quiet"]):
        subprocess.run([given.starling, *words], check=True, stdout=subprocess.DEVNULL)
    draws = random.Random(f"{given.seed} {cluster.name}")
    for host in hosts:
        host.limit_upload(draws.randint(*UPLOAD_MEGABITS))
    blows: collections.Counter[str] = collections.Counter()
    memory: list[float] = []
    descriptors: list[float] = []
    nodes = [Node(given.starling, file, f"n{index}", host) for index, host in enumerate(hosts)]
    began, reached, longest_leap = time.monotonic(), 0, 0
    try:
        # A node that came back after the end would wait in vain, so the last beats are left alone.
        while reached + 2 * longest_leap < steps:
            beat_began = time.monotonic()
            if beat_began - began > 2 * seconds:
                raise SystemExit(f"{cluster.name}: it is stuck; see {file.parent}")
            if ended := [node.name for node in nodes if node.process.poll() is not None]:
                raise SystemExit(f"{cluster.name}: {ended} ended unasked; see {file.parent}")
            memory.append(nodes[0].mebibytes())
            descriptors.append(nodes[0].descriptors())
            blows.update(strike(nodes, draws, with_partition=len(memory) % 3 == 0))
            time.sleep(max(0, beat_began + BEAT_SECONDS - time.monotonic()))
            before, reached = reached, max(node.step() for node in nodes)
            longest_leap = max(longest_leap, reached - before)
        minutes = (time.monotonic() - began) / 60
        codes = [node.process.wait(300) for node in nodes]
    finally:
        for node in nodes:
            node.kill()
    expected, found = accuracy_in(calm), accuracy_in(*(node.out for node in nodes))
    (early, late), (few, many) = early_and_late(memory), early_and_late(descriptors)
    has_passed = (
        not any(codes)
        and found >= expected - 1
        and late <= MEMORY_GROWTH_MAX * early
        and many <= few + DESCRIPTOR_GROWTH_MAX
    )
    print(
        f"{cluster.name}: {'passed' if has_passed else 'FAILED'} after {minutes:.1f} minutes with "
        f"{', '.join(f'{count} {kind}' for kind, count in sorted(blows.items()))}\n"
        f"  {found:.2f}% against {expected:.2f}% without faults; exit statuses {codes}\n"
        f"  {early:.0f} then {late:.0f} MiB; {few:g} then {many:g} descriptors",
        flush=True,
    )
    return has_passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("starling", type=Path, help="the starling command")
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--seed", type=int, default=1, help="of the blows")
    parser.add_argument("--out", type=Path, default=Path("runs/soak"))
    given = parser.parse_args()
    for cluster in CLUSTERS:
        shutil.rmtree(given.out / cluster.name, ignore_errors=True)
    with switched_hosts(sum(len(c.roles) for c in CLUSTERS)) as hosts, ThreadPoolExecutor() as pool:
        free = iter(hosts)
        runs = [pool.submit(soak, c, [next(free) for _ in c.roles], given) for c in CLUSTERS]
        verdicts = [run.result() for run in runs]
    raise SystemExit(0 if all(verdicts) else 1)


if __name__ == "__main__":
    main()
