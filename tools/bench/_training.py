"""Whole training runs, beside DistributedDataParallel over Gloo."""

import contextlib
import itertools
import json
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from _launch import BATCH, Job, Run, built_in, node_command, python_loop, running
from _links import shaped_hosts
from _race import Bench, Figures, Row

TARGET = 0.85
KILL_EVERY_SECONDS = 10


def _sync_rows(bench: Bench, work: str, job: Job, aim: float) -> list[Row]:
    found = bench.race(
        {
            "built in": partial(built_in, bench.starling, job),
            "DDP": partial(python_loop, job),
            "attach": partial(python_loop, replace(job, hook="attach")),
            "join": partial(python_loop, replace(job, hook="join")),
        }
    )
    return [
        Row(name, unit, found[side][figure], "DDP", found["DDP"][figure], own_aim)
        for name, side, figure, unit, own_aim in (
            (work, "built in", "examples/s", "examples/s", aim),
            (f"{work}, `attach`", "attach", "examples/s", "examples/s", None),
            (f"{work}, `join`", "join", "examples/s", "examples/s", None),
            (f"{work}: start-up", "built in", "start-up", "s", None),
            (f"{work}, `attach`: start-up", "attach", "start-up", "s", None),
        )
    ]


def throughput(bench: Bench) -> list[Row]:
    return [
        *_sync_rows(bench, "`sync`, 2 processes", Job(workers=2, steps=500), 1.3)[:3],
        *_sync_rows(bench, "`sync`, 4 processes", Job(workers=4, steps=300), 1.3),
    ]


def large_model(bench: Bench) -> list[Row]:
    job = Job(workers=2, hidden=(4096, 4096, 1216), steps=15, lr=0.01)
    return _sync_rows(bench, "`sync`, 25 million parameters", job, 0.8)[:3]


def _seeded(measure: Callable[[Job], Figures], job: Job) -> Callable[[], Figures]:
    """Each turn has another seed, since the step at which a run gets there varies with it."""
    seeds = itertools.count(1)
    return lambda: measure(replace(job, seed=next(seeds)))


def straggler(bench: Bench) -> list[Row]:
    job = Job(slow=10, target=TARGET)
    ours = _seeded(lambda own: built_in(bench.starling, own, "aggregation.quorum=3"), job)
    found = bench.race({"Starling": ours, "DDP": _seeded(python_loop, job)})
    return [
        Row("to 85%, one of four slow", "s", found["Starling"]["s"], "DDP", found["DDP"]["s"], 3)
    ]


def thin_links(bench: Bench) -> list[Row]:
    job = Job(target=TARGET)
    local = [
        f"worker.local_steps={job.score_every}",
        f"worker.optimizer={{lr={job.lr}, momentum={job.momentum}}}",
        "optimizer=",
        "run.eval_every=1",
        "compression={kind='int8', download='int8'}",
    ]
    peers = {
        "DDP": (None, 10),
        "DDP with PowerSGD": ("PowerSGD", 1),
        "post-local SGD": ("post-local SGD", None),
    }
    with shaped_hosts(job.workers) as hosts:
        sides = {
            "Starling": _seeded(lambda own: built_in(bench.starling, own, *local, hosts=hosts), job)
        }
        for name, (hook, _) in peers.items():
            sides[name] = _seeded(partial(python_loop, hosts=hosts), replace(job, hook=hook))
        found = bench.race(sides)
    return [
        Row("to 85% at 100 Mbit/s", "s", found["Starling"]["s"], name, found[name]["s"], aim)
        for name, (_, aim) in peers.items()
    ]


def _blows(count: int) -> Iterator[None]:
    """Yields in the middle of each of so many periods, and ends with the last."""
    for _ in range(count):
        time.sleep(KILL_EVERY_SECONDS / 2)
        yield
        time.sleep(KILL_EVERY_SECONDS / 2)


def _starling_rate(bench: Bench, periods: int, kills: bool) -> float:
    with running(Job(momentum=0)) as run:
        command = node_command(bench.starling, run, ["protocol.kind=async"])
        first, *_, victim = [run.start(rank, *command) for rank in range(4)]
        run.await_start()
        for _blow in _blows(periods):
            if kills:
                victim.kill()
                victim.wait()
                victim = run.start(3, *command)
        first.send_signal(signal.SIGINT)
        first.wait(60)
        events = [(line.get("event"), line.get("actor")) for line in run.lines()]
        if kills and events.count(("joined", "worker-3")) <= periods:
            raise SystemExit("a killed worker has not come back, so the rate would mean nothing")
        summary = json.loads((run.folder / "summary.json").read_text())
        return float(summary["examples"] / summary["seconds"])


def _kill_last_rank(run: Run) -> None:
    """Its file goes too, so a restart that is still under way is left alone."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        file = run.folder / "rank-3.pid"
        os.kill(int(file.read_text()), signal.SIGKILL)
        file.unlink()


def _torchrun_rate(periods: int, kills: bool) -> float:
    options = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=4", "--max-restarts=99"]
    with running(Job(momentum=0, score_every=10)) as run:
        run.start(0, sys.executable, "-m", "torch.distributed.run", *options, *run.loop_command())
        run.await_start()
        for _blow in _blows(periods):
            if kills:
                _kill_last_rank(run)
        return float(run.lines()[-1]["step"] * 4 * BATCH / (periods * KILL_EVERY_SECONDS))


def kills(bench: Bench) -> list[Row]:
    def both(rate: Callable[[int, bool], float]) -> Figures:
        return {"calm": rate(1, False), "struck": rate(2, True)}

    found = bench.race(
        {
            "Starling": partial(both, partial(_starling_rate, bench)),
            "torchrun": partial(both, _torchrun_rate),
        }
    )
    ours, theirs = found["Starling"], found["torchrun"]
    work = "a worker killed every 10 s"
    return [
        Row(work, "examples/s", ours["struck"], "no kills", ours["calm"], 0.85),
        Row(work, "examples/s", ours["struck"], "torchrun, elastic", theirs["struck"]),
        Row("no kills, `async`", "examples/s", ours["calm"], "torchrun", theirs["calm"]),
    ]
