"""Trains between two network namespaces over 100 Mbit/s, dense and with top-k. It takes root."""

import argparse
import contextlib
import json
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples/thin_link.toml"
TARGET = 0.84
SETTINGS = [
    "node=[{name='hub', servers=1, address='10.78.0.1:7400'}, {name='edge', workers=8}]",
    "network.insecure=true",
    "run.threads=1",
    "run.eval_every=30",
]


def run(words: str) -> bytes:
    return subprocess.check_output(words.split())


@contextlib.contextmanager
def shaped_link() -> Iterator[dict[str, str]]:
    """The namespace of each node."""
    spaces = {node: f"starling-{os.getpid()}-{node}" for node in ("hub", "edge")}
    try:
        for space in spaces.values():
            run(f"ip netns add {space}")
        run(f"ip -n {spaces['hub']} link add eth0 type veth peer eth0 netns {spaces['edge']}")
        for number, space in enumerate(spaces.values(), start=1):
            run(f"ip -n {space} address add 10.78.0.{number}/24 dev eth0")
            run(f"ip -n {space} link set eth0 up")
            run(f"tc -n {space} qdisc add dev eth0 root tbf rate 100mbit burst 16kb latency 200ms")
        yield spaces
    finally:
        for space in spaces.values():
            subprocess.run(["ip", "netns", "delete", space], check=False)


def seconds_to_target(starling: Path, name: str, assignments: list[str]) -> float:
    with shaped_link() as spaces, tempfile.TemporaryDirectory() as out:
        command = [str(starling), "node", str(EXAMPLE), "--quiet", "--out", out]
        command += [f"--set={text}" for text in SETTINGS + assignments]
        nodes = [
            subprocess.Popen(["ip", "netns", "exec", space, *command, "--name", node])
            for node, space in spaces.items()
        ]
        statuses = [node.wait() for node in nodes]
        if any(statuses):
            raise SystemExit("a node failed")
        counters = json.loads(run(f"ip -n {spaces['edge']} -json -stats link show eth0"))[0]
        summary = json.loads(Path(out, "summary.json").read_text())
        points = map(json.loads, Path(out, "metrics.jsonl").read_text().splitlines())
        first = next(point for point in points if point.get("test_accuracy", 0) >= TARGET)
    up, down = (counters["stats64"][side]["bytes"] for side in ("tx", "rx"))
    print(
        f"{name:<24}{first['seconds']:>7.1f} s, at step {first['step']}; the interface counted "
        f"{up / summary['bytes_up']:.3f} x bytes_up, {down / summary['bytes_down']:.3f} x "
        f"bytes_down, {(up + down) / (summary['bytes_up'] + summary['bytes_down']):.3f} x both"
    )
    return float(first["seconds"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("starling", type=Path, help="the starling command")
    starling = parser.parse_args().starling
    if os.geteuid() != 0:
        print("skipped the shaped link: making network namespaces takes root")
        return
    print(f"time to {TARGET:.0%} over 100 Mbit/s")
    sparse = seconds_to_target(starling, "local_topk", [])
    seconds_to_target(starling, "the same, topk down", ["compression.download=topk"])
    dense = seconds_to_target(starling, "dense", ["compression="])
    print(f"local_topk is {dense / sparse:.1f} times sooner")


if __name__ == "__main__":
    main()
