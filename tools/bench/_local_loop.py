"""One process of a loop for thin links: Starling's local steps, or one of their peers.

It writes a line for each step, and its first process scores copies of its model afterwards.
"""

import contextlib
import copy
import itertools
import json
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import _language
import _models
import _torchft
import torch
import torch.distributed as dist
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager

JOB: dict[str, Any] = json.loads(sys.argv[1])
MORE: dict[str, Any] = JOB["more"]
FOLDER, RANK = Path(JOB["folder"]), int(os.environ["RANK"])

torch.set_num_threads(1)
torch.manual_seed(JOB["seed"])
draws = torch.Generator().manual_seed(100 * JOB["seed"] + RANK)
if JOB["model"] == "sleeper":
    model, sleep = _models.sleeper(RANK, MORE["sleeps"][RANK], MORE["parameters"])
    optimizer = torch.optim.SGD(model.parameters(), JOB["lr"], fused=True)
else:
    model = _language.Transformer(*MORE["shape"])
    optimizer = torch.optim.AdamW(model.parameters(), JOB["lr"], (0.9, 0.95), fused=True)
copies: list[tuple[dict[str, float], torch.nn.Module]] = []


def pace(step: int) -> float:
    """A warm-up and, if the run has a length, a fall over its last 30%."""
    length = MORE.get("length")
    return float(min((step + 1) / 30, 1, (length - step) / (0.3 * length) if length else 1))


scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, pace)


def backward(module: torch.nn.Module) -> None:
    is_sleeper = JOB["model"] == "sleeper"
    loss = sleep(module, 0) if is_sleeper else module(_language.batch(MORE["batch"], draws))
    loss.backward()


def step() -> None:
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad()


def append(name: str, line: dict[str, float]) -> None:
    with (FOLDER / name).open("a") as log:
        print(json.dumps(line), file=log)


def sent_bytes() -> int:
    counter = Path("/sys/class/net", os.environ["GLOO_SOCKET_IFNAME"], "statistics/tx_bytes")
    return int(counter.read_text())


def steps() -> Iterator[int]:
    """Waits until the links have been shaped, which spares every side its first broadcast."""
    (FOLDER / f"ready-{RANK}").touch()
    while not (FOLDER / "go").exists():
        time.sleep(0.01)
    start, bytes_before, every = time.monotonic(), sent_bytes(), MORE.get("copy_every")
    for index in itertools.count():
        seconds = time.monotonic() - start
        if every and RANK == 1 and seconds >= every * (len(copies) + 1):
            place = {"step": index, "seconds": seconds, "bytes": sent_bytes() - bytes_before}
            copies.append((place, copy.deepcopy(model)))
        if every and RANK == 1 and seconds >= MORE["seconds"]:
            (FOLDER / "over").touch()
            for place, own in copies:
                append("scores", place | {"loss": _language.held_out_loss(own, 96)})
            (FOLDER / "scored").touch()
            time.sleep(60)
        if (FOLDER / "over").exists():
            time.sleep(60)
        yield index


def under_attach() -> None:
    import starling

    entered = time.monotonic()
    place = {"out": FOLDER, "quiet": True, "scheduler": scheduler, "optimizer": optimizer}
    with starling.attach(FOLDER / "cluster.toml", model, **place) as worker:
        for _ in steps():
            if not worker.running:
                break
            began = time.monotonic()
            backward(model)
            step()
            times = {"entered": entered, "began": began, "ended": time.monotonic()}
            append(f"times-{RANK}", times | {"round": worker.steps})
    if RANK == 1 and JOB["model"] != "sleeper":
        append("scores", {"loss": _language.held_out_loss(model), **worker.stats})
        (FOLDER / "scored").touch()


def join_group() -> None:
    store = (FOLDER / "rendezvous").as_uri()
    dist.init_process_group("gloo", store, world_size=JOB["workers"], rank=RANK)


def under_ddp() -> None:
    join_group()
    ddp = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    for _ in steps():
        with ddp.no_sync():
            for _ in range(MORE["setting"] - 1):
                backward(ddp)
        backward(ddp)
        step()


def under_post_local_sgd() -> None:
    join_group()
    averager = PeriodicModelAverager(period=MORE["setting"], warmup_steps=MORE["setting"] - 1)
    for _ in steps():
        backward(model)
        optimizer.step()
        averager.average_parameters(model.parameters())  # It skips what has no gradient.
        scheduler.step()
        optimizer.zero_grad()


def under_torchft() -> None:
    with contextlib.ExitStack() as stack:
        address = FOLDER / "lighthouse"
        if RANK == 0:
            (FOLDER / "next").write_text(stack.enter_context(_torchft.lighthouse(JOB["workers"])))
            (FOLDER / "next").replace(address)
        while not address.exists():
            time.sleep(0.05)
        place = f"r{RANK}", address.read_text(), MORE["setting"]
        stack.enter_context(_torchft.streaming_diloco(model, optimizer, *place))
        for _ in steps():
            backward(model)
            step()


LOOPS = {"attach": under_attach, "torchft": under_torchft, "post-local SGD": under_post_local_sgd}
LOOPS.get(JOB["hook"], under_ddp)()
