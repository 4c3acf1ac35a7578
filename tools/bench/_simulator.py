"""The simulator's times beside those of real runs on shaped links. It takes root."""

import subprocess
from dataclasses import replace
from functools import partial

from _launch import Job, built_in, node_command, running
from _links import shaped_hosts
from _race import Bench, Figures, Row

INT8 = "compression = {kind = 'int8', download = 'none'}"
TOP_K = "compression = {kind = 'local_topk', k = 0.01, download = 'topk'}"
CASES = {
    "`sync`": (Job(steps=10), []),
    "`async`": (Job(steps=400), ["protocol.kind=async"]),
    "top-k": (Job(steps=200, tables=TOP_K), []),
    "partitioned": (Job(steps=30, is_partitioned=True), []),
    "partitioned, `int8`": (Job(steps=30, is_partitioned=True, tables=INT8), []),
    "`sgp`": (Job(steps=40, momentum=0, gossip="sgp"), []),
    "`dpsgd`": (Job(steps=20, momentum=0, gossip="dpsgd"), []),
}


def _seconds(bench: Bench, command: str, job: Job, *settings: str) -> float:
    with running(job) as run:
        words = node_command(bench.starling, run, settings)
        subprocess.run([str(bench.starling), command, "--quiet", *map(str, words[2:])], check=True)
        return float([line for line in run.lines() if "event" not in line][-1]["seconds"])


def _simulated(bench: Bench, job: Job, *settings: str) -> Figures:
    """It is told only the links' rate, and how long a step takes for one worker alone."""
    alone = _seconds(bench, "run", replace(Job(), workers=1, steps=200)) / 200
    link = f"simulation={{step_time='{1e6 * alone:.0f}us', latency='50us', bandwidth='100Mbit'}}"
    return {"s": _seconds(bench, "simulate", job, link, *settings)}


def error(bench: Bench) -> list[Row]:
    rows = []
    with shaped_hosts(4) as hosts:
        for name, (job, settings) in CASES.items():
            real = partial(built_in, bench.starling, job, *settings, hosts=hosts)
            found = bench.race({"": partial(_simulated, bench, job, *settings), "real": real})
            simulated, measured = (own["s"] for own in found.values())
            rows.append(Row(f"simulated {name}", "s", simulated, "a real run", measured))
    return rows
