"""Under `join`, what a loop does beside its steps has the right result, or points to `attach`."""

import itertools
import signal
import time
import warnings

import pytest
import torch
from crew import assert_same, backward, batch, die, join, loss_of, mlp, train
from safetensors.torch import load_file, load_model
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

ASYNC = '[protocol]\nkind = "async"\n'


def clamp(dtype, through_data):
    model = nn.Linear(4, 1, bias=False, dtype=dtype)
    nn.init.zeros_(model.weight)
    with join(0, model, optimizer=torch.optim.SGD(model.parameters(), 0.02)) as worker:
        while worker.running:
            (-model.weight.sum()).backward()
            worker.step()
            with torch.no_grad():
                (model.weight.data if through_data else model.weight).clamp_(-0.1, 0.1)


@pytest.mark.parametrize("through_data", [False, True])
def test_a_write_that_a_server_would_lose_is_refused(crew, through_data):
    crew.file(40, workers=1)
    log = crew.start(clamp, torch.float32, through_data).ends(1).log
    assert "has changed weight itself" in log
    assert "starling.attach" in log


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_write_between_local_steps_is_kept(crew, lab, dtype):
    crew.file(10, "[worker]\nlocal_steps = 4", workers=1)
    crew.start(clamp, dtype, True).ends()
    assert load_file(lab.out / "model.safetensors")["weight"].max().item() == pytest.approx(
        0.12, abs=2e-3
    )


def count_in_frozen(stop_at=None):
    model = nn.ModuleDict({"net": mlp(), "teacher": nn.Linear(512, 1).requires_grad_(False)})
    nn.init.zeros_(model.teacher.weight)
    with join(0, model) as worker:
        while worker.running:
            if worker.steps == stop_at:
                signal.raise_signal(signal.SIGTERM)
            model.teacher.weight += 1
            worker.step(backward(model.net, worker))


def test_a_frozen_tensor_that_the_loop_changes_is_restored_and_saved(crew, lab):
    crew.file(10, workers=1)
    crew.start(count_in_frozen, 4).ends(143)
    crew.start(count_in_frozen).ends()
    saved = load_file(lab.out / "model.safetensors")
    assert saved["teacher.weight"].unique().tolist() == [10]
    assert "teacher.bias" not in saved


class Stream(IterableDataset):
    """It cannot be gone through again from its start."""

    def __init__(self, next_item):
        self.next_item = next_item

    def __iter__(self):
        while True:
            self.next_item += 1
            yield self.next_item - 1

    def state_dict(self):
        return {"next": self.next_item}

    def load_state_dict(self, state):
        self.next_item = state["next"]


def read(kind, stop_at=None):
    torch.manual_seed(0 if stop_at else 1)
    model, seen = nn.Linear(1, 1), []
    loader = {
        "shuffled": lambda: DataLoader(range(64), 4, shuffle=True),
        "own generator": lambda: DataLoader(range(64), 4, True, generator=torch.Generator()),
        "stream": lambda: DataLoader(Stream(0 if stop_at else 1000), 4),
    }[kind]()
    try:
        with join(0, model, optimizer=torch.optim.SGD(model.parameters(), 1e-5)) as worker:
            for indices in worker.batches(loader):
                if worker.steps == stop_at:
                    signal.raise_signal(signal.SIGTERM)
                model(indices[:, None].float()).mean().backward()
                worker.step()
                seen += indices.tolist()
    except SystemExit:
        assert stop_at
    return seen


@pytest.mark.parametrize("kind", ["shuffled", "own generator", "stream"])
def test_a_restart_goes_on_in_the_same_order(crew, kind):
    crew.file(48, workers=1)
    seen = crew.start(read, kind, 24).result() + crew.start(read, kind).result()
    if kind == "stream":
        assert seen == list(range(192))
        return
    epochs = [seen[first : first + 64] for first in (0, 64, 128)]
    assert [sorted(epoch) for epoch in epochs] == [list(range(64))] * 3
    assert epochs[0] != epochs[1]


def plateau(rank, in_evaluate):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
    evaluate = (lambda _: scheduler.step(1) or 1) if in_evaluate else None
    with join(
        rank, model, optimizer=optimizer, state={"s": scheduler}, evaluate=evaluate
    ) as worker:
        while worker.step(backward(model, worker)):
            time.sleep(0.01)
            if rank == 1 and not in_evaluate:
                scheduler.step(1)


@pytest.mark.parametrize(("tables", "in_evaluate"), [("", False), ("", True), (ASYNC, True)])
def test_rates_that_come_to_differ_are_an_error(crew, tables, in_evaluate):
    crew.file(200, tables, run="eval_every = 5", hub=True)
    crew.hub()
    jobs = [crew.start(plateau, rank, in_evaluate) for rank in range(2)]
    assert all("starling.attach" in job.ends(1).log for job in jobs)


def scheduled(rank, kind, dies_at=None):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    schedulers = torch.optim.lr_scheduler
    is_plateau = kind == "plateau"
    scheduler = (
        schedulers.ReduceLROnPlateau(optimizer, patience=999)
        if is_plateau
        else schedulers.StepLR(optimizer, 1, 0.5)
    )
    with join(rank, model, optimizer=optimizer, state={"s": scheduler}) as worker:
        first_rate = optimizer.param_groups[0]["lr"]
        while worker.step(loss := backward(model, worker)):
            if is_plateau:
                scheduler.step(loss.item())
            elif worker.steps % 100 == 1:
                scheduler.step()
            if worker.steps == dies_at:
                die()
    return first_rate


@pytest.mark.parametrize(("kind", "rate"), [("periodic", 0.05), ("plateau", 0.1)])
def test_a_restarted_scheduler_is_where_the_others_is(crew, kind, rate):
    crew.file(80, "[protocol]\nmin_workers = 2")
    survivor = crew.start(scheduled, 0, kind)
    crew.start(scheduled, 1, kind, 40).ends(-signal.SIGKILL)
    assert crew.start(scheduled, 1, kind).result() == rate
    survivor.ends()


def diloco(rank, stop_at=None):
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters(), 0.02)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 40)
    with join(rank, model, optimizer=optimizer, scheduler=scheduler) as worker:
        for index in worker.batches(range(99)):
            if index == stop_at:
                signal.raise_signal(signal.SIGTERM)
            loss_of(model, rank, index).backward()
            worker.step()
    return model.state_dict()


def test_a_loop_that_is_stopped_within_a_round_goes_on_within_it(crew, lab):
    tables = "[worker]\nlocal_steps = 8\n[optimizer]\nlr = 0.7\nmomentum = 0.9\nnesterov = true"
    crew.file(5, tables, workers=1)
    expected = crew.start(diloco, 0).result()
    lab.out.rename(lab.folder / "whole")
    crew.start(diloco, 0, 22).ends(143)
    assert_same(crew.start(diloco, 0).result(), expected)


def quantise(rank):
    warnings.simplefilter("ignore")
    from torch.ao import quantization

    model = nn.Sequential(quantization.QuantStub(), mlp(), quantization.DeQuantStub())
    model.qconfig = quantization.default_qat_qconfig
    quantization.prepare_qat(model, inplace=True).apply(quantization.disable_fake_quant)
    model.register_buffer("count", torch.tensor(0))
    with join(rank, model, optimizer=torch.optim.SGD(model.parameters(), 0.02)) as worker:
        while worker.running:
            if worker.steps >= 10:
                model.apply(quantization.enable_fake_quant)
            model.count += 1
            # Under async, one worker's first count arrives late.
            time.sleep(0.1 if rank == 1 and worker.steps == 0 else 0.01)
            worker.step(backward(model, worker))


@pytest.mark.parametrize("tables", ["", ASYNC])
def test_flags_stay_flags_and_observers_may_start_at_infinity(crew, lab, tables):
    crew.file(30, tables)
    crew.results(2, quantise)
    saved = load_file(lab.out / "model.safetensors")
    assert {int(own) for name, own in saved.items() if name.endswith("quant_enabled")} == {1}
    assert -5 < saved["0.activation_post_process.activation_post_process.min_val"] < -1
    assert 29 <= saved["count"] <= 30


def overflow(rank):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    scaler = torch.amp.GradScaler("cpu", 2.0**40)
    with join(rank, model, optimizer=optimizer) as worker:
        while worker.running:
            with torch.autocast("cpu", torch.float16):
                loss = loss_of(model, rank, worker.stats["batches"])
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            worker.step(loss)
            scaler.update()


def test_a_scale_may_have_to_halve_many_times(crew, lab):
    crew.file(20)
    crew.results(2, overflow)
    assert lab.summary()["status"] == "finished"


def half_empty(rank):
    model = mlp()
    with join(
        rank, model, optimizer=torch.optim.SGD(model.parameters(), 0.05), overwrite=True
    ) as worker:
        for step in itertools.takewhile(lambda _: worker.running, itertools.count()):
            x, y = batch(0, step, 16 * (rank == 0))
            nn.functional.mse_loss(model(x), y).backward()
            worker.step(examples=len(x))
    return model.state_dict()


@pytest.mark.parametrize("tables", ["", "[worker]\nlocal_steps = 2"])
def test_a_batch_of_no_examples_weighs_nothing(crew, tables):
    crew.file(10, tables, workers=1)
    expected = crew.start(half_empty, 0).result()
    crew.file(10, tables)
    assert_same(crew.results(2, half_empty)[1], expected)


class Tied(nn.Module):
    def __init__(self, wrap=lambda part: part):
        super().__init__()
        torch.manual_seed(0)
        first, second = nn.Linear(8, 8), nn.Linear(8, 8)
        second.weight = first.weight
        self.body = nn.Sequential(wrap(first), second, wrap(nn.Linear(8, 1)))

    def forward(self, x):
        return self.body(x)


def compiled_in_parts():
    model = Tied(lambda part: torch.compile(part, backend="eager"))
    with join(0, model, overwrite=True) as worker:
        train(model, worker)
    return model.body[1].weight.detach()


def test_the_saved_model_suits_the_plain_tied_module(crew, lab):
    crew.file(3, workers=1)
    trained, model = crew.start(compiled_in_parts).result(), Tied()
    load_model(model, lab.out / "model.safetensors")
    assert torch.equal(model.body[0].weight, trained)
    (lab.out / "model.safetensors").rename(lab.folder / "first.safetensors")
    crew.file(3, '[model]\nkind = "external"\ninit = "first.safetensors"', workers=1)
    assert not torch.equal(crew.start(compiled_in_parts).result(), trained)
