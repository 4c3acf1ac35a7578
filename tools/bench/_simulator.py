"""The simulator's times beside those of real runs on shaped links. It takes root."""

import json
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from _delay import distant_hosts
from _launch import Job, Line, built_in, node_command, running
from _links import Host, shaped_hosts
from _race import Bench, Figures, Row

INT8 = "compression = {kind = 'int8'}"
TOP_K = "compression = {kind = 'local_topk', k = 0.01, download = 'topk'}"
SGP = Job(steps=40, momentum=0, gossip="sgp")
NEAR = {
    "`sync`": (Job(steps=10), []),
    "`async`": (Job(steps=400), ["protocol.kind=async"]),
    "top-k": (Job(steps=200, tables=TOP_K), []),
    "partitioned": (Job(steps=30, is_partitioned=True), []),
    "partitioned, `int8`": (Job(steps=30, is_partitioned=True, tables=INT8), []),
    "`sgp`": (SGP, []),
}
DISTANT = {
    "`sgp`, 20 ms apart": (SGP, list[str]()),
    "`dpsgd`, 20 ms apart": (replace(SGP, gossip="dpsgd"), []),
    "partitioned, 20 ms apart": NEAR["partitioned"],
}


def _summary(bench: Bench, command: str, job: Job, *settings: str) -> Line:
    with running(job) as run:
        words = node_command(bench.starling, run, settings)
        subprocess.run([str(bench.starling), command, "--quiet", *map(str, words[2:])], check=True)
        last = [line for line in run.lines() if "event" not in line][-1]
        return {**json.loads((run.folder / "summary.json").read_text()), "s": last["seconds"]}


def _simulated(bench: Bench, latency: str, job: Job, *settings: str) -> Figures:
    """It is told only the links' rate, and how long one worker alone computes for a step."""
    alone = _summary(bench, "run", Job(1, steps=200))["actors"]["worker-0"]["seconds_computing"]
    link = f"{{step_time='{1e6 * alone / 200:.0f}us', latency='{latency}', bandwidth='100Mbit'}}"
    return {"s": _summary(bench, "simulate", job, f"simulation={link}", *settings)["s"]}


def _rows(
    bench: Bench, hosts: Sequence[Host], latency: str, cases: dict[str, tuple[Job, list[str]]]
) -> list[Row]:
    rows = []
    for name, (job, settings) in cases.items():
        sides: dict[str, Callable[[], Figures]] = {
            "simulated": partial(_simulated, bench, latency, job, *settings),
            "real": partial(built_in, bench.starling, job, *settings, hosts=hosts),
        }
        simulated, measured = (own["s"] for own in bench.race(sides).values())
        rows.append(Row(f"simulated {name}", "s", simulated, "a real run", measured))
    return rows


def error(bench: Bench) -> list[Row]:
    with shaped_hosts(4) as hosts:
        rows = _rows(bench, hosts, "50us", NEAR)
    with distant_hosts(4, 0.02) as hosts:
        for host in hosts:
            host.limit_upload(100)
        return rows + _rows(bench, hosts, "10ms", DISTANT)
