"""Trains a 600 MB model across two processes, and sets each one's peak memory against its size."""

import argparse
import os
import socket
import subprocess
import tempfile
from pathlib import Path

PARAMETERS = 150_000_000
CLUSTER = """
run.steps = 12
model = {{ kind = "synthetic", parameters = {parameters} }}
node = [
  {{ name = "hub", servers = 1, workers = {hub_workers}, address = "127.0.0.1:{port}" }},
  {{ name = "edge", workers = 1 }},
]
"""


def peak_bytes(starling: Path, parameters: int, hub_workers: int) -> dict[str, int]:
    """The largest resident size of each node, with every other setting at its default."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "large.toml")
        file.write_text(CLUSTER.format(parameters=parameters, hub_workers=hub_workers, port=port))
        command = [str(starling), "node", str(file), "--quiet", "--out", folder, "--name"]
        nodes = {name: subprocess.Popen([*command, name]) for name in ("hub", "edge")}
        ends = {name: os.wait4(node.pid, 0) for name, node in nodes.items()}
    if any(status != 0 for _, status, _ in ends.values()):
        raise SystemExit("a node failed")
    return {name: usage.ru_maxrss * 1024 for name, (_, _, usage) in ends.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("starling", type=Path, help="the starling command")
    starling = parser.parse_args().starling
    print(f"peak memory above idle, in models of {PARAMETERS:,} parameters")
    for hub_workers, hub in enumerate(("a server", "a server and a worker")):
        idle = peak_bytes(starling, 1, hub_workers)
        busy = peak_bytes(starling, PARAMETERS, hub_workers)
        models = {name: (busy[name] - idle[name]) / (4 * PARAMETERS) for name in busy}
        print(f"{hub:<32}{models['hub']:>9.2f}, beside a worker at {models['edge']:.2f}")


if __name__ == "__main__":
    main()
