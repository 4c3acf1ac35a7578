"""A language model's held-out loss, against time and against bytes. These parts take one turn."""

import itertools
import json
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import _report
from _launch import Job, Line
from _links import Host, own_loopback, switched_hosts
from _local_runs import await_truth, lines_of, set_rate, started
from _race import Bench, Row

MEGABITS = 10
SECONDS = 60
# 3.3 million parameters.
RACE = Job(model="language", lr=0.001, more={"shape": (256, 4), "batch": 4, "seconds": SECONDS})
# Each side gets three tries at its one setting that matters on such a link.
TRIES: dict[str, Sequence[int | str]] = {
    "Starling": ("int8", "int4", "sparseloco"),  # Its codec, both ways.
    "DDP": (1, 3, 9),  # The batches that it accumulates.
    "post-local SGD": (64, 128, 256),  # Local steps.
    "torchft": (64, 128, 256),
}


def _scores(
    job: Job, hosts: Sequence[Host] | None = None, shape: Callable[[], None] | None = None
) -> list[Line]:
    with started(job, hosts, shape) as run:
        await_truth(run, (run.folder / "scored").exists)
        return lines_of(run, "scores")


def _curve(side: str, setting: int | str, seconds: float = SECONDS) -> list[Line]:
    job = replace(
        RACE, hook=side, more={**RACE.more, "setting": setting, "seconds": seconds, "copy_every": 3}
    )
    if side == "Starling":
        codec = f"compression = {{kind = '{setting}', download = '{setting}'}}"
        job = replace(job, hook="attach", tables=f"worker.local_steps = 'auto'\n{codec}\n")
    if (
        side == "torchft"
    ):  # It stays on loopback, where all workers' equal traffic shares one queue.
        with own_loopback() as host:
            shape = partial(host.limit_upload, MEGABITS * job.workers)
            lines = _scores(job, [host] * job.workers, shape)
        return [line | {"bytes": line["bytes"] / job.workers} for line in lines]
    with switched_hosts(job.workers) as hosts:
        is_shaped = side != "DDP" or seconds < SECONDS
        return _scores(job, hosts, partial(set_rate, hosts, MEGABITS) if is_shaped else None)


def _ddp_curves() -> dict[int | str, list[Line]]:
    """On the link it would take hours. So its losses are from a fast one, with the time that the
    thin one takes for the exchange of each step, and none for computing."""
    paced = _curve("DDP", 1, 30)[-1]
    seconds, sent = (paced[name] / paced["step"] for name in ("seconds", "bytes"))
    return {
        setting: [
            line | {"seconds": line["step"] * seconds, "bytes": line["step"] * sent}
            for line in _curve("DDP", setting)
        ]
        for setting in TRIES["DDP"]
    }


def _seconds_to(target: float, curve: list[Line]) -> float:
    for before, after in itertools.pairwise([{"seconds": 0, "loss": math.log(256)}, *curve]):
        if after["loss"] <= target:
            share = (before["loss"] - target) / (before["loss"] - after["loss"])
            return float(before["seconds"] + share * (after["seconds"] - before["seconds"]))
    return math.inf


def race(bench: Bench) -> list[Row]:
    tried = {
        side: _ddp_curves() if side == "DDP" else {own: _curve(side, own) for own in settings}
        for side, settings in TRIES.items()
    }
    bench.out.mkdir(parents=True, exist_ok=True)
    (bench.out / "language.json").write_text(json.dumps(tried))
    # The lowest loss that every side has reached.
    target = max(
        min(line["loss"] for curve in curves.values() for line in curve)
        for curves in tried.values()
    )
    best = {}
    for side, curves in tried.items():
        setting = min(curves, key=lambda own: _seconds_to(target, curves[own]))
        best[f"{side}, {setting}"] = curves[setting]
    (bench.out / "language.svg").write_text(_report.loss_curves(best))
    (_, ours), *peers = ((name, [_seconds_to(target, curve)]) for name, curve in best.items())
    work = f"to a held-out loss of {target:.2f} at {MEGABITS} Mbit/s, {next(iter(best))}"
    return [
        Row(work, "s", ours, name, theirs, 50 if name.startswith("DDP") else 2)
        for name, theirs in peers
    ]


LOCAL_STEPS = 16
STREAMED = "streaming.delay = 6\n"  # As `auto` has it on a link that is full.
SETTINGS = {
    "a plain mean": "",
    "a momentum of 0.3": "optimizer = {momentum = 0.3, nesterov = true}\n",
    "DiLoCo's 0.7 and 0.9": "optimizer = {lr = 0.7, momentum = 0.9, nesterov = true}\n",
    "sparseloco": "compression.kind = 'sparseloco'\n",
    "streaming with int4": f"{STREAMED}compression = {{kind = 'int4', download = 'int4'}}\n",
}


def outer_settings(_: Bench) -> list[Row]:
    """0.14 million parameters on loopback, for a short run and a long one."""
    rows = []
    for length in (640, 3200):
        found = {}
        for name, tables in SETTINGS.items():
            job = Job(
                steps=length // LOCAL_STEPS,
                hook="attach",
                model="language",
                lr=0.003,
                tables=f"worker.local_steps = {LOCAL_STEPS}\n{tables}",
                more={"shape": (64, 2), "batch": 8, "length": length},
            )
            found[name] = _scores(job)[0]
            print(length, name, found[name], file=sys.stderr)
        plain, work = found.pop("a plain mean"), f"{length} steps"
        aims = {"sparseloco": 1 / 1.03, "streaming with int4": 1 / 1.01}
        rows += [
            Row(
                f"{work}, {name}",
                "loss",
                [own["loss"]],
                "a plain mean",
                [plain["loss"]],
                aims.get(name),
            )
            for name, own in found.items()
        ]
        sent = [[own["bytes_sent"] / 1e6] for own in (found["sparseloco"], plain)]
        rows.append(
            Row(f"{work}, sparseloco, a worker's upload", "MB", sent[0], "dense", sent[1], 100)
        )
    return rows
