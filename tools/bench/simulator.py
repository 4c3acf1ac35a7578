"""Times the simulator with 1,024 workers, for 100,000 pushes and for ten times as many."""

import argparse
import os
import subprocess
import tempfile
import time
from pathlib import Path

CLUSTER = """
model = { kind = "synthetic", parameters = 1000 }
protocol.kind = "async"
node = [{ name = "hub", servers = 1 }, { name = "edge", count = 1024, workers = 1 }]
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("starling", type=Path, help="the starling command")
    starling = parser.parse_args().starling
    print("1,024 simulated workers, start-up included")
    for pushes in (100_000, 1_000_000):
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "many.toml")
            file.write_text(f"run.steps = {pushes}\n{CLUSTER}")
            start = time.perf_counter()
            run = subprocess.Popen([starling, "simulate", file, "--quiet", "--out", folder])
            _, status, usage = os.wait4(run.pid, 0)
            seconds = time.perf_counter() - start
        if status != 0:
            raise SystemExit("the simulation failed")
        print(f"{f'{pushes:,} pushes':<32}{seconds:>9.2f} s    {usage.ru_maxrss / 1024:.0f} MiB")


if __name__ == "__main__":
    main()
