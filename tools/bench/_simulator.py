"""The simulator's times beside those of real runs on shaped links. It takes root."""

import json
import subprocess
from functools import partial

from _launch import Job, Line, built_in, node_command, running
from _links import shaped_hosts
from _race import Bench, Figures, Row

INT8 = "compression = {kind = 'int8'}"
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


def _summary(bench: Bench, command: str, job: Job, *settings: str) -> Line:
    with running(job) as run:
        words = node_command(bench.starling, run, settings)
        subprocess.run([str(bench.starling), command, "--quiet", *map(str, words[2:])], check=True)
        last = [line for line in run.lines() if "event" not in line][-1]
        return {**json.loads((run.folder / "summary.json").read_text()), "s": last["seconds"]}


def _simulated(bench: Bench, job: Job, *settings: str) -> Figures:
    """It is told only the links' rate, and how long one worker alone computes for a step."""
    alone = _summary(bench, "run", Job(1, steps=200))["actors"]["worker-0"]["seconds_computing"]
    link = f"{{step_time='{1e6 * alone / 200:.0f}us', latency='50us', bandwidth='100Mbit'}}"
    return {"s": _summary(bench, "simulate", job, f"simulation={link}", *settings)["s"]}


def error(bench: Bench) -> list[Row]:
    rows = []
    with shaped_hosts(4) as hosts:
        for name, (job, settings) in CASES.items():
            real = partial(built_in, bench.starling, job, *settings, hosts=hosts)
            found = bench.race({"": partial(_simulated, bench, job, *settings), "real": real})
            simulated, measured = (own["s"] for own in found.values())
            rows.append(Row(f"simulated {name}", "s", simulated, "a real run", measured))
    return rows
