"""Trains between two network namespaces over 100 Mbit/s, dense and with top-k. It takes root."""

import argparse
import json
import os
import subprocess
import tempfile
from pathlib import Path

from _links import shaped_hosts

EXAMPLE = Path(__file__).parents[2] / "examples/thin_link.toml"
TARGET = 0.84
SETTINGS = [
    "node=[{name='hub', servers=1, address='10.78.0.1:7400'}, {name='edge', workers=8}]",
    "network.insecure=true",
    "run.threads=1",
    "run.eval_every=30",
]


def seconds_to_target(starling: Path, name: str, assignments: list[str]) -> float:
    with shaped_hosts(2) as (hub, edge), tempfile.TemporaryDirectory() as out:
        command = [str(starling), "node", str(EXAMPLE), "--quiet", "--out", out]
        command += [f"--set={text}" for text in SETTINGS + assignments]
        nodes = [
            subprocess.Popen([*host.prefix, *command, "--name", node])
            for node, host in (("hub", hub), ("edge", edge))
        ]
        statuses = [node.wait() for node in nodes]
        if any(statuses):
            raise SystemExit("a node failed")
        counters = json.loads(
            subprocess.check_output([*edge.prefix, "ip", "-json", "-stats", "link", "show", "eth0"])
        )[0]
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
