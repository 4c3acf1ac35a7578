"""Simulates an open run of 256 workers that keep being replaced, for longer and longer."""

import argparse
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

CLUSTER = """
model = { kind = "synthetic", parameters = 1000 }
network.timeout = "1s"
simulation.step_time = "100ms"
[[node]]
name = "hub"
servers = 1
[[node]]
name = "spot"
workers = 1
open = true
count = 256
simulation.lifetime = "2500ms"
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("starling", type=Path, help="the starling command")
    starling = parser.parse_args().starling
    for steps in (50, 500, 2500):
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "churn.toml")
            file.write_text(f"run.steps = {steps}\n{CLUSTER}")
            start = time.perf_counter()
            command = [starling, "simulate", file, "--log-level", "error", "--out", folder]
            _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
            seconds = time.perf_counter() - start
            if status != 0:
                raise SystemExit("the simulation failed")
            actors = json.loads(Path(folder, "summary.json").read_text())["actors"]
            joins = max(int(name.rpartition("-")[2]) for name in actors) + 1
            checkpoint = max(own.stat().st_size for own in Path(folder).rglob("step-*"))
        print(
            f"{joins:>7,} joins{seconds:>8.1f} s{usage.ru_maxrss / 1024:>6.0f} MiB,"
            f" a checkpoint of {checkpoint / 1000:.0f} kB"
        )


if __name__ == "__main__":
    main()
