"""Measures Starling beside PyTorch's own distributed training and operators, and beside ByzFL."""

import argparse
import os
from pathlib import Path

import _exchange
import _kernels
import _language_race
import _long_link
import _report
import _simulator
import _streaming
import _training
import _wire
from _race import Bench

PARTS = {
    "throughput": _training.throughput,
    "large": _training.large_model,
    "transformer": _exchange.transformer,
    "gigabit": _exchange.gigabit_links,
    "replacements": _exchange.replacements,
    "straggler": _training.straggler,
    "thin": _training.thin_links,
    "streaming": _streaming.fixed_rounds,
    "auto": _streaming.auto_rounds,
    "language": _language_race.race,
    "outer": _language_race.outer_settings,
    "kills": _training.kills,
    "simulator": _simulator.error,
    "wire": _wire.compare,
    "far": _long_link.compare,
    "kernels": _kernels.compare,
}
NEED_ROOT = ("gigabit", "thin", "streaming", "auto", "language", "simulator", "far")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("starling", type=Path, help="the starling command")
    parser.add_argument("--only", nargs="+", choices=PARTS, help="the parts to measure")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--cuda", action="store_true", help="measure the kernels on the first GPU")
    parser.add_argument("--out", type=Path, default=Path("runs/bench"))
    given = parser.parse_args()
    bench = Bench(given.starling.absolute(), given.turns, given.cuda, given.out)
    for name in ["kernels"] if given.cuda else given.only or PARTS:
        if name in NEED_ROOT and os.geteuid() != 0:
            print(f"skipped {name}: making network namespaces takes root")
            continue
        rows = PARTS[name](bench)
        print(_report.table(rows), flush=True)
        _report.write(given.out / "cuda" if given.cuda else given.out, {name: rows})
    print(f"table.md, results.json and ratios.svg are under {given.out}")


if __name__ == "__main__":
    main()
