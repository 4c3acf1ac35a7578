"""What the scripts that fill the manual's tables have in common."""

import argparse
import json
import os
import subprocess
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]

Summary = dict[str, Any]


def starling_command(purpose: str | None) -> Path:
    parser = argparse.ArgumentParser(description=purpose)
    parser.add_argument("starling", type=Path, help="the starling command")
    return Path(parser.parse_args().starling)


def simulate(starling: Path, example: str, assignments: list[str]) -> Summary | None:
    """None if the run diverges."""
    with tempfile.TemporaryDirectory() as out:
        command = [str(starling), "simulate", str(ROOT / "examples" / example), "--out", out]
        command += [f"--set={text}" for text in [*assignments, "run.eval_every=1000000"]]
        run = subprocess.run(command, capture_output=True, text=True, check=False)
        if run.returncode == 0:
            return Summary(json.loads(Path(out, "summary.json").read_text()))
    if "diverged" in run.stderr:
        return None
    raise SystemExit(run.stderr)


def accuracy_of(summary: Summary | None) -> str:
    return f"{100 * summary['test_accuracy']:.1f}" if summary else "diverges"


def all_cores() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(len(os.sched_getaffinity(0)))


def rewrite_table(page: str, titles: list[str], rows: Iterable[list[str]]) -> None:
    """Replaces the table whose first two titles are the same, and prints its rows as they come."""

    def line(cells: list[str]) -> str:
        return f"| {' | '.join(cells)} |"

    lines = [line(titles), line(["---"] * len(titles))]
    for cells in rows:
        lines.append(line(cells))
        print(lines[-1], flush=True)
    path = ROOT / "docs" / page
    before, _, rest = path.read_text().partition(line(titles[:2]))
    path.write_text(before + "\n".join(lines) + "\n\n" + rest.partition("\n\n")[2])
