"""Runs one job in real processes, under Starling or under DDP, and watches its metrics."""

import contextlib
import dataclasses
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from _links import Host

HERE = Path(__file__).parent
BATCH = 64
PATIENCE_SECONDS = 600

Line = dict[str, Any]


@dataclass(frozen=True)
class Job:
    """By default an MLP on Fashion-MNIST, with a process and a thread for each worker."""

    workers: int = 4
    hidden: Sequence[int] = (256, 128)
    steps: int = 100_000
    lr: float = 0.05
    momentum: float = 0.9
    seed: int = 1
    slow: float = 1  # How many times as long the last worker takes.
    target: float | None = None  # An accuracy at which to stop.
    score_every: int = 40
    hook: str | None = None  # These four are for _loop.py.
    model: str = "mlp"
    sleep: float = 0
    lighthouse: str = ""
    is_partitioned: bool = False
    gossip: str = ""  # An algorithm.
    tables: str = ""  # For the cluster file.
    script: str = "_loop.py"
    more: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # For _local_loop.py.


class Run:
    def __init__(self, folder: Path, job: Job, hosts: Sequence[Host] | None) -> None:
        self.folder, self.job = folder, job
        self.hosts = hosts or [Host()] * job.workers
        self.processes: list[subprocess.Popen[bytes]] = []
        self._launched_at = time.monotonic()

    def start(self, rank: int, *command: object) -> subprocess.Popen[bytes]:
        host = self.hosts[rank]
        variables = {
            "RANK": str(rank),
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": host.interface,
            "PYTHONPATH": os.pathsep.join([str(HERE.parents[1] / "examples/python"), *sys.path]),
        }
        with (self.folder / "log").open("a") as log:
            words = [*host.prefix, *map(str, command)]
            self.processes.append(
                subprocess.Popen(words, env=os.environ | variables, stdout=log, stderr=log)
            )
        return self.processes[-1]

    def loop_command(self) -> list[str]:
        job = dataclasses.asdict(self.job) | {"folder": str(self.folder)}
        return [str(HERE / self.job.script), json.dumps(job)]

    def write_cluster_file(self) -> Path:
        """The first worker's process has the server too."""
        job = self.job
        nodes = []
        for rank, host in enumerate(self.hosts):
            with socket.create_server(("127.0.0.1", 0)) as probe:
                address = f", address = '{host.address}:{probe.getsockname()[1]}'"
            actors = "peers = 1" if job.gossip else f"workers = 1, servers = {int(rank == 0)}"
            listens = rank == 0 or job.is_partitioned or job.gossip
            nodes.append(f"{{name = 'n{rank}', {actors}{address if listens else ''}}}")
        every = job.score_every if job.target else job.steps
        text = f"""
            run = {{steps = {job.steps}, seed = {job.seed}, threads = 1, eval_every = {every}}}
            protocol.kind = "{"gossip" if job.gossip else "sync"}"
            network.insecure = true
            node = [{", ".join(nodes)}]
            {job.tables}
        """
        if job.hook in ("attach", "join"):
            text += 'model.kind = "external"\n'
        else:
            text += f"model.hidden = {list(job.hidden)}\ndata.batch = {BATCH}\n"
            text += f"optimizer = {{lr = {job.lr}, momentum = {job.momentum}}}\n"
        if job.gossip:
            text += f'gossip.algorithm = "{job.gossip}"\n'
        if job.slow > 1:
            last = f"worker-{job.workers - 1}"
            text += f'fault = [{{kind = "slow", factor = {job.slow}, targets = ["{last}"]}}]'
        (self.folder / "cluster.toml").write_text(text)
        return self.folder / "cluster.toml"

    def lines(self) -> list[Line]:
        file = self.folder / "metrics.jsonl"
        return list(map(json.loads, file.read_text().split("\n")[:-1])) if file.exists() else []

    def await_line(self, is_wanted: Callable[[Line], bool]) -> Line:
        while time.monotonic() < self._launched_at + PATIENCE_SECONDS:
            has_ended = self.processes[0].poll() is not None
            if found := next(filter(is_wanted, self.lines()), None):
                return found
            if has_ended:
                break
            time.sleep(0.05)
        raise SystemExit(
            f"{self.job} did not get there:\n{(self.folder / 'log').read_text()[-3000:]}"
        )

    def await_start(self) -> float:
        """The seconds from the launch to the first step."""
        self.await_line(lambda line: line.get("event", "started") == "started")
        return time.monotonic() - self._launched_at

    def figures(self) -> dict[str, float]:
        """Of a run to its target, or else to its end."""
        start_up, job = self.await_start(), self.job
        last = self.await_line(
            lambda line: (
                line.get("test_accuracy", 0) >= job.target
                if job.target
                else line["step"] == job.steps and "event" not in line
            )
        )
        rate = last["step"] * job.workers * BATCH / last["seconds"]
        return {
            "start-up": start_up,
            "s": last["seconds"],
            "step": last["step"],
            "examples/s": rate,
        }

    def steps_of(self, rank: int) -> list[tuple[float, float]]:
        """The time of each step so far, and the process's peak memory by then, in bytes."""
        file = self.folder / f"steps-{rank}"
        lines = file.read_text().split("\n")[:-1] if file.exists() else []
        return [(float(at), 1024 * float(peak)) for at, peak in map(str.split, lines)]

    def await_steps(self, count: int, rank: int = 0) -> list[tuple[float, float]]:
        while len(steps := self.steps_of(rank)) < count:
            if self.processes[0].poll() or time.monotonic() > self._launched_at + PATIENCE_SECONDS:
                log = (self.folder / "log").read_text()[-3000:]
                raise SystemExit(f"{self.job} did not get there:\n{log}")
            time.sleep(0.2)
        return steps

    def stop(self) -> None:
        for process in self.processes:
            process.send_signal(signal.SIGTERM)
        for process in self.processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(40)  # torchrun gives its own 30.
            process.kill()


@contextlib.contextmanager
def running(job: Job, hosts: Sequence[Host] | None = None) -> Iterator[Run]:
    with tempfile.TemporaryDirectory() as folder:
        run = Run(Path(folder), job, hosts)
        try:
            yield run
        finally:
            run.stop()


def node_command(starling: Path, run: Run, settings: Sequence[str]) -> list[object]:
    changes = [f"--set={text}" for text in settings]
    return [starling, "node", run.write_cluster_file(), "--out", run.folder, *changes]


def built_in(
    starling: Path, job: Job, *settings: str, hosts: Sequence[Host] | None = None
) -> dict[str, float]:
    with running(job, hosts) as run:
        command = node_command(starling, run, settings)
        for rank in range(job.workers):
            run.start(rank, *command)
        return run.figures()


def python_loop(job: Job, hosts: Sequence[Host] | None = None) -> dict[str, float]:
    with running(job, hosts) as run:
        run.write_cluster_file()
        for rank in range(job.workers):
            run.start(rank, sys.executable, *run.loop_command())
        return run.figures()
