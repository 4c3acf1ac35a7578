"""Loops that end early, fail, are stopped and come back."""

import signal
import threading
import time
from pathlib import Path

import pytest
import torch
from conftest import wait_until
from crew import assert_same, backward, batch, held_out_loss, join, mlp, train
from safetensors.torch import load_file
from torch.utils.data import DataLoader, TensorDataset

SYNC = '[protocol]\nkind = "sync"\n'
BRISK = '[network]\ntimeout = "2s"\n'


def own_shard(rank):
    model = mlp()
    shard = TensorDataset(*batch(rank, 0, [1, 100, 1000][rank]))
    loader = DataLoader(shard, 10, num_workers=1, multiprocessing_context="fork")
    with join(rank, model) as worker:
        for x, y in loader:
            torch.nn.functional.mse_loss(model(x), y).backward()
            worker.step(examples=len(x))


@pytest.mark.parametrize(
    ("tables", "layout"),
    [
        (SYNC, {"workers": 3}),
        ('[protocol]\nkind = "async"', {"workers": 3}),
        ("", {"peers": 3}),
        ('[gossip]\nalgorithm = "sgp"', {"peers": 3}),
    ],
    ids=["sync", "async", "adpsgd", "sgp"],
)
def test_shards_of_any_size_end_well(crew, lab, tables, layout):
    crew.file(1000, tables, **layout)
    crew.results(3, own_shard)
    assert lab.summary()["status"] == "finished"
    assert lab.summary()["examples"] == 1101


def goes_at_step_5(rank, how):
    model = mlp()
    with join(rank, model) as worker:
        while worker.step(backward(model, worker)):
            if how == "error" and worker.steps == 5:
                raise KeyError("of the loop")
            if how and worker.steps == 5:
                signal.raise_signal(how)


@pytest.mark.parametrize(("how", "code"), [("error", 1), (signal.SIGTERM, 143), (signal.SIGINT, 1)])
def test_going_is_a_clean_leave(crew, lab, how, code):
    crew.file(20, SYNC + '[network]\ntimeout = "1h"')
    stayer = crew.start(goes_at_step_5, 0, None)
    crew.start(goes_at_step_5, 1, how).ends(code)
    stayer.ends()
    assert lab.summary()["steps"] == 20
    assert lab.summary()["actors"]["worker-1"]["state"] == "left"


def waits_for_nobody():
    def interrupt_once_listening():  # It can only run if the wait has released the GIL.
        wait_until(Path("out/cluster.toml").exists, "the node")
        signal.raise_signal(signal.SIGINT)

    threading.Thread(target=interrupt_once_listening).start()
    with pytest.raises(KeyboardInterrupt):
        join(0, mlp())


def test_a_wait_answers_ctrl_c(crew, lab):
    crew.file(5, '[network]\njoin_timeout = "1h"')
    crew.start(waits_for_nobody).ends()
    assert lab.summary()["status"] == "interrupted"


class Tally:
    count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def resumable(rank, stop_at=None, how=signal.SIGTERM, keeps_scheduler=False):
    """Returns what it began with."""
    model, tally = mlp(), Tally()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (step + 1) / 100)
    loader = DataLoader(range(7), None)
    own = {"state": {"tally": tally, "scheduler": scheduler}}
    if not keeps_scheduler:
        own = {"state": {"tally": tally}, "scheduler": scheduler}
    seen = []
    with join(rank, model, optimizer=optimizer, **own) as worker:
        for index in worker.batches(loader):
            seen.append(
                (worker.steps, index, round(optimizer.param_groups[0]["lr"] * 1e4), tally.count)
            )
            if worker.steps == stop_at:
                signal.raise_signal(how)
            tally.count += 1
            worker.step(backward(model, worker))
            if keeps_scheduler:
                scheduler.step()
    return seen[0], model.state_dict()


@pytest.mark.parametrize("keeps_scheduler", [False, True])
@pytest.mark.parametrize("local_steps", [1, 2])
def test_a_restarted_loop_ends_as_if_it_had_never_stopped(crew, lab, keeps_scheduler, local_steps):
    crew.file(20, SYNC + f"[worker]\nlocal_steps = {local_steps}", workers=1)
    _, expected = crew.start(resumable, 0, keeps_scheduler=keeps_scheduler).result()
    lab.out.rename(lab.folder / "whole")
    crew.start(resumable, 0, 9, keeps_scheduler=keeps_scheduler).ends(143)
    first, state = crew.start(resumable, 0, keeps_scheduler=keeps_scheduler).result()
    done = 9 * local_steps
    assert first == (9, done % 7, done + 1, done)
    assert_same(state, expected)


def test_a_killed_worker_goes_on_with_its_schedule_and_its_data(crew, lab):
    crew.file(20, SYNC + "min_workers = 2\n[worker]\nlocal_steps = 2\n" + BRISK, hub=True)
    hub, steady = crew.hub(), crew.start(resumable, 0)
    crew.start(resumable, 1, 9, signal.SIGKILL).ends(-signal.SIGKILL)
    lab.wait_for_event("lost", "worker-1")
    (step, index, rate, _), state = crew.start(resumable, 1).result()
    assert step in (9, 10)
    assert (index, rate) == (2 * step % 7, 2 * step + 1)
    assert_same(state, steady.result()[1])
    hub.ends()


def patient(rank):
    model = mlp()
    with join(rank, model, optimizer=torch.optim.SGD(model.parameters(), 0.05)) as worker:
        while worker.step(backward(model, worker)):
            if worker.steps == 10 and not Path("go").exists():
                Path("halfway").touch()
                wait_until(Path("go").exists, "the word")
    return model.state_dict()


def test_loops_under_tls_outlive_a_server_that_is_resumed(crew, lab):
    file = crew.file(40, SYNC + BRISK + "[network.tls]\n", hub=True)
    lab.start("certs", file).ends()
    hub, jobs = crew.hub(), [crew.start(patient, rank) for rank in range(2)]
    wait_until((lab.folder / "halfway").exists, "step 10")
    hub.popen.terminate()
    hub.ends(130)
    (lab.folder / "go").touch()
    crew.hub("--resume").says("resuming from step 10")
    for job in jobs:
        assert_same(job.result(), load_file(lab.out / "model.safetensors"))
    assert lab.summary()["steps"] == 40


def measured(rank):
    model = mlp()

    def evaluate(shared):
        assert not shared.training
        return {"loss": held_out_loss(shared), "by": rank}

    with join(rank, model, evaluate=evaluate if rank == 1 else None) as worker:
        while worker.running:
            assert model.training
            worker.log(mine=10 * worker.steps + rank)
            worker.step(backward(model, worker))
    return worker.stats


def test_scores_and_notes_reach_the_metrics(crew, lab):
    crew.file(30, SYNC, run="eval_every = 10")
    stats = crew.results(2, measured)[1]
    lines = lab.metrics()
    scores = [line for line in lines if "test_by" in line]
    assert [(line["step"], line["test_by"]) for line in scores] == [(10, 1), (20, 1), (30, 1)]
    assert scores[0]["test_loss"] > scores[-1]["test_loss"] == lab.summary()["test_loss"]
    notes = sorted(line["mine"] for line in lines if "mine" in line)
    assert notes == [10 * step + rank for step in range(30) for rank in range(2)]
    assert (stats["step"], stats["batches"]) == (30, 30)
    assert stats["bytes_sent"] > 30 * 4 * sum(own.numel() for own in mlp().parameters())


def slow(rank):
    model = mlp()
    with join(rank, model) as worker:
        time.sleep(2 * rank)
        train(model, worker)


def test_a_busy_loop_is_not_a_silent_one(crew, lab):
    crew.file(3, SYNC + '[network]\ntimeout = "1s"')
    crew.results(2, slow)
    assert lab.summary()["actors"]["worker-1"]["steps"] == 3
