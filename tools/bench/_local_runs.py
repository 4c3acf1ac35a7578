"""Starts the processes of _local_loop.py, and reads what they write."""

import contextlib
import json
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from _launch import PATIENCE_SECONDS, Job, Line, Run, running
from _links import Host


def lines_of(run: Run, name: str) -> list[Line]:
    file = run.folder / name
    return list(map(json.loads, file.read_text().split("\n")[:-1])) if file.exists() else []


def await_truth(run: Run, is_true: Callable[[], object]) -> None:
    limit = time.monotonic() + PATIENCE_SECONDS
    while not is_true():
        if run.processes[0].poll() or time.monotonic() > limit:
            log = (run.folder / "log").read_text()[-3000:]
            raise SystemExit(f"{run.job} did not get there:\n{log}")
        time.sleep(0.2)


def set_rate(hosts: Sequence[Host], megabits: float) -> None:
    for host in hosts:
        host.limit_upload(megabits)
        host.limit_download(megabits)


@contextlib.contextmanager
def started(
    job: Job, hosts: Sequence[Host] | None = None, shape: Callable[[], None] | None = None
) -> Iterator[Run]:
    """Calls `shape` once all have the first model."""
    with running(replace(job, script="_local_loop.py"), hosts) as run:
        run.write_cluster_file()
        for rank in range(job.workers):
            run.start(rank, sys.executable, *run.loop_command())
        await_truth(run, lambda: len(list(run.folder.glob("ready-*"))) == job.workers)
        if shape:
            shape()
        (run.folder / "go").touch()
        try:
            yield run
        finally:
            for process in run.processes:
                process.kill()
