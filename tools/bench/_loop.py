"""One process of a Python training loop, under DDP or under Starling. _launch.py starts it."""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import _models
import _torchft
import fashion
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import (
    default_hooks,
    post_localSGD_hook,
    powerSGD_hook,
)
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager

JOB: dict[str, Any] = json.loads(sys.argv[1])  # The fields of `Job`, and its folder.
FOLDER = Path(JOB["folder"])
RANK = int(os.environ["RANK"])

torch.set_num_threads(1)
torch.manual_seed(JOB["seed"])
if JOB["model"] == "mlp":
    model, loss_of = _models.mlp(JOB["hidden"], RANK, JOB["workers"])
    test_images, test_labels = fashion.dataset("t10k").tensors
elif JOB["model"] == "transformer":
    model, loss_of = _models.transformer(RANK)
else:
    model, loss_of = _models.sleeper(RANK, JOB["sleep"])
optimizer = torch.optim.SGD(model.parameters(), JOB["lr"], JOB["momentum"], fused=True)


def backward(module: nn.Module, step: int) -> None:
    loss_of(module, step).backward()


def note_step() -> None:
    """For the jobs that are timed from within."""
    if JOB["model"] != "mlp":
        with (FOLDER / f"steps-{RANK}").open("a") as log:
            peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
            print(time.monotonic(), peak, file=log)


def alone() -> None:
    for step in range(JOB["steps"]):
        backward(model, step)
        optimizer.step()
        optimizer.zero_grad()
        note_step()


def under_torchft() -> None:
    manager, await_means, stepper = _torchft.replica(
        model, optimizer, f"r{RANK}", JOB["lighthouse"]
    )
    while (step := manager.current_step()) < JOB["steps"]:
        stepper.zero_grad()
        backward(model, step)
        await_means()
        stepper.step()
        if manager.current_step() > step:
            note_step()


def under_attach() -> None:
    import starling

    with starling.attach(
        FOLDER / "cluster.toml", model, optimizer=optimizer, out=FOLDER, quiet=True
    ) as worker:
        while worker.running:
            backward(model, step := worker.steps)
            optimizer.step()
            optimizer.zero_grad()
            if worker.steps > step:
                note_step()


def under_join() -> None:
    import starling

    with starling.join(
        FOLDER / "cluster.toml", model, optimizer=optimizer, out=FOLDER, quiet=True
    ) as worker:
        while worker.running:
            backward(model, worker.steps)
            worker.step(examples=64)


def lag() -> float:
    """What the last worker sleeps in each step, so that its gradient takes `slow` times as long."""
    if JOB["workers"] > RANK + 1 or JOB["slow"] == 1:
        return 0
    start = time.process_time()
    for step in range(50):
        backward(model, step)
        optimizer.zero_grad()
    return float((JOB["slow"] - 1) * (time.process_time() - start) / 50)


def accuracy() -> float:
    with torch.no_grad():
        return float(model(test_images).argmax(1).eq(test_labels).float().mean())


def report(**figures: float) -> None:
    if RANK == 0:
        with (FOLDER / "metrics.jsonl").open("a") as log:
            print(json.dumps(figures), file=log)


def restored_step() -> int:
    if not (FOLDER / "saved.pt").exists():
        return 0
    step, weights, moments = torch.load(FOLDER / "saved.pt")
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
    return int(step)


def halved(group: None, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    return default_hooks.bf16_compress_hook(group, bucket)


def under_ddp() -> None:
    pause = lag()
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT")
    (FOLDER / f"rank-{RANK}.pid").write_text(str(os.getpid()))
    dist.init_process_group(
        "gloo", (FOLDER / f"rendezvous-{attempt}").as_uri(), world_size=JOB["workers"], rank=RANK
    )
    first = restored_step()
    ddp = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    averager = None
    if JOB["hook"] == "bf16":
        # By its name, DDP would take the hook for one that needs NCCL.
        ddp.register_comm_hook(None, halved)
    if JOB["hook"] == "PowerSGD":
        state = powerSGD_hook.PowerSGDState(
            None, matrix_approximation_rank=2, start_powerSGD_iter=2
        )
        ddp.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    if JOB["hook"] == "post-local SGD":
        state = post_localSGD_hook.PostLocalSGDState(
            None, None, 0, post_local_gradient_allreduce=False
        )
        ddp.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)
        averager = PeriodicModelAverager(
            period=JOB["score_every"], warmup_steps=JOB["score_every"] - 1
        )
    dist.barrier()
    report(step=first, seconds=0)
    seconds, start = 0.0, time.perf_counter()
    for step in range(first + 1, JOB["steps"] + 1):
        if pause:
            time.sleep(pause)
        backward(ddp, step)
        optimizer.step()
        if averager:  # It skips any parameter that has no gradient.
            averager.average_parameters(model.parameters())
        optimizer.zero_grad()
        note_step()
        if attempt is not None and step % 100 == 0 and RANK == 0:
            torch.save((step, model.state_dict(), optimizer.state_dict()), FOLDER / "next.pt")
            (FOLDER / "next.pt").replace(FOLDER / "saved.pt")
        if step % JOB["score_every"] == 0 or step == JOB["steps"]:
            seconds += time.perf_counter() - start  # The clock stands still while it is scored.
            is_scored = JOB["target"] is not None and RANK == 0
            report(step=step, seconds=seconds, test_accuracy=accuracy() if is_scored else 0)
            if JOB["target"] is not None:
                dist.barrier()
            start = time.perf_counter()
    dist.destroy_process_group()


LOOPS = {"attach": under_attach, "join": under_join, "torchft": under_torchft, "alone": alone}
LOOPS.get(JOB["hook"], under_ddp)()
