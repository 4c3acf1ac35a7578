"""Simulates every rule under each attack, and rewrites the table in docs/byzantine.md."""

import itertools
import json
from pathlib import Path

from _pages import accuracy_of, all_cores, rewrite_table, simulate, starling_command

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
    return accuracy_of(simulate(starling, "liars.toml", [*assignments, "aggregation.quorum=15"]))


def main() -> None:
    starling = starling_command(__doc__)
    with all_cores() as pool:
        cases = itertools.product(RULES, ATTACKS.values())
        cells = pool.map(lambda case: accuracy(starling, *case), cases)
        rows = ([f"`{rule}`", *itertools.islice(cells, len(ATTACKS))] for rule in RULES)
        rewrite_table("byzantine.md", ["Rule", *ATTACKS], rows)


if __name__ == "__main__":
    main()
