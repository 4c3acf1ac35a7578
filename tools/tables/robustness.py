"""Simulates every rule under each attack, and rewrites the table in docs/byzantine.md."""

import argparse
import itertools
import json
import os
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs/byzantine.md"
HEADING = "| Rule | No attack |"

ATTACKS = {
    "No attack": ["fault="],
    "`reverse`": [],
    "`ipm`, 5": ["fault.0.attack=ipm", "fault.0.tau=5"],
    "`alie`, 1.5": ["fault.0.attack=alie"],
    "`alie`, 5": ["fault.0.attack=alie", "fault.0.tau=5"],
    "`sign_flip`": ["fault.0.attack=sign_flip"],
    "`label_flip`": ["fault.0.attack=label_flip"],
}
RULES = [
    "mean",
    "median",
    "trimmed_mean",
    "meamed",
    "krum",
    "multi_krum",
    "bulyan",
    "mda",
    "aksel",
    "condense",
    "geometric_median",
    "centered_clipping",
    "monna",
    "caf",
    "smea",
    "nnm + trimmed_mean",
]


def accuracy(starling: Path, rule: str, attack: list[str]) -> str:
    *pre, last = rule.split(" + ")
    assignments = [f"aggregation.rule={last}", f"aggregation.pre={json.dumps(pre)}", *attack]
    assignments += ["aggregation.quorum=15", "run.eval_every=500"]
    with tempfile.TemporaryDirectory() as out:
        command = [str(starling), "simulate", str(ROOT / "examples/liars.toml"), "--out", out]
        command += [f"--set={assignment}" for assignment in assignments]
        run = subprocess.run(command, capture_output=True, text=True, check=False)
        if run.returncode == 0:
            return f"{100 * json.loads(Path(out, 'summary.json').read_text())['test_accuracy']:.1f}"
    if "diverged" in run.stderr:
        return "diverges"
    raise SystemExit(run.stderr)


def row(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("starling", type=Path, help="the starling command")
    starling = parser.parse_args().starling
    table = row(["Rule", *ATTACKS]) + row(["---"] * (1 + len(ATTACKS)))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        cases = itertools.product(RULES, ATTACKS.values())
        cells = pool.map(lambda case: accuracy(starling, *case), cases)
        for rule in RULES:
            line = row([f"`{rule}`", *itertools.islice(cells, len(ATTACKS))])
            print(line, end="", flush=True)
            table += line
    before, _, rest = PAGE.read_text().partition(HEADING)
    PAGE.write_text(before + table + "\n" + rest.partition("\n\n")[2])


if __name__ == "__main__":
    main()
