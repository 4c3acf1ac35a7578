"""Loops that stream, and SparseLoCo, against plain PyTorch."""

import copy
import os
import signal
import time

import pytest
import torch
from crew import assert_same, attach, batch, die, held_out_loss, join, loss_of, mlp
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader

ROUNDS, LOCAL_STEPS, DELAY = 6, 6, 4
FIXED = (
    f"[worker]\nlocal_steps = {LOCAL_STEPS}\n[streaming]\nfragments = 3\ndelay = {DELAY}\nmix = 0.5"
)
AUTO = '[worker]\nlocal_steps = "auto"'


def optimizers_for(model):
    matrices = [own for own in model.parameters() if own.ndim == 2]
    vectors = [own for own in model.parameters() if own.ndim < 2]
    return [torch.optim.Muon(matrices, 0.01), torch.optim.AdamW(vectors, 0.01)]


def flat(model):
    """A vector of which the parameters become views."""
    vector = parameters_to_vector(model.parameters()).detach()
    nn.utils.vector_to_parameters(vector, model.parameters())
    return vector


def take_step(model, optimizers, rank, index):
    loss_of(model, rank, index).backward()
    for optimizer in optimizers:
        optimizer.step()
    model.zero_grad()


def plain_streaming():
    shared, models = mlp(), [mlp(), mlp()]
    center, own = flat(shared), [flat(model) for model in models]
    optimizers = [optimizers_for(model) for model in models]
    fragments = [slice(0, 104), slice(104, 216), slice(216, 321)]
    last, due_back = ROUNDS * LOCAL_STEPS, {}
    for step in range(1, last + 1):
        for rank in range(2):
            take_step(models[rank], optimizers[rank], rank, step - 1)
        for index, part in enumerate(fragments):
            if due_back.get(index) == step:
                for values in own:
                    values[part] = 0.5 * values[part] + 0.5 * center[part]
            is_turn = (step - 2 * (index + 1)) % LOCAL_STEPS == 0 and step <= last - LOCAL_STEPS
            if is_turn or step == last:
                center[part] -= sum(0.5 * (center[part] - values[part]) for values in own)
                due_back[index] = step + DELAY
    return shared.state_dict()


def streams(rank, stops_at=None, **keywords):
    model = mlp()
    optimizers = optimizers_for(model)
    with attach(rank, model, optimizer=optimizers, evaluate=score, **keywords) as worker:
        while worker.running:
            if (index := worker.stats["batches"]) == stops_at and rank == 0:
                os.kill(os.getpid(), signal.SIGINT)
            take_step(model, optimizers, rank, index)
    return model.state_dict()


def score(model):
    return {"loss": held_out_loss(model)}


@pytest.mark.parametrize("listen", [False, True], ids=["star", "partitioned"])
def test_streaming_with_muon_is_its_plain_pytorch_version(crew, lab, listen):
    crew.file(ROUNDS, FIXED, listen=listen)
    expected = crew.start(plain_streaming)
    for weights in crew.results(2, streams):
        assert_same(weights, expected.result())
    assert [line["step"] for line in lab.metrics() if "test_loss" in line][-1] == ROUNDS


@pytest.mark.parametrize("stops_at", [15, 20])
def test_ctrl_c_with_fragments_under_way_loses_and_repeats_nothing(crew, stops_at):
    crew.file(ROUNDS, FIXED)
    expected = crew.start(plain_streaming)
    first, second = (crew.start(streams, rank, stops_at) for rank in range(2))
    assert "KeyboardInterrupt" in first.ends(1).log
    second.ends(130)
    assert_same(crew.results(2, streams, resume=True)[0], expected.result())


def with_norms(rank, dtype, is_joined, out):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 1)).to(dtype)
    optimizer = torch.optim.AdamW(model.parameters(), 0.02)
    with (join if is_joined else attach)(rank, model, optimizer=optimizer, out=out) as worker:
        while worker.running:
            loss_of(model, rank, worker.stats["batches"]).backward()
            worker.step() if is_joined else optimizer.step()
            optimizer.zero_grad()
    return model.state_dict()


@pytest.mark.parametrize("is_joined", [False, True])
def test_one_fragment_without_a_delay_gives_the_bits_of_local_steps(crew, is_joined):
    results = []
    for out, more in {"plain": "", "streamed": "[streaming]\nfragments = 1\ndelay = 0"}.items():
        crew.file(4, f"[optimizer]\nmomentum = 0.5\n[worker]\nlocal_steps = 3\n{more}")
        results.append(crew.results(2, with_norms, torch.bfloat16, is_joined, out)[0])
    assert_same(*results)


def deals(rank, pause, steps=10**9, dies_at=None):
    """Returns its examples, and its learning rate at each place in the run."""
    model, used, rates = mlp(), [], {}
    x, y = batch(0, 0, 40_000)
    optimizer = torch.optim.SGD(model.parameters(), 0.03)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step / 500))
    with attach(rank, model, optimizer=optimizer, scheduler=scheduler) as worker:
        for rows in worker.batches(DataLoader(range(len(x)), 4, sampler=worker.sampler(x))):
            if worker.steps == dies_at:
                die()
            time.sleep(pause)
            nn.functional.mse_loss(model(x[rows]), y[rows]).backward()
            place = worker.stats["batches"]
            optimizer.step()
            rates[place] = optimizer.param_groups[0]["lr"]
            scheduler.step()
            optimizer.zero_grad()
            used += rows.tolist()
            if len(used) == 4 * steps:
                break
    return used, rates, held_out_loss(model)


@pytest.mark.parametrize("tables", [AUTO, "[worker]\nlocal_steps = 40\n[streaming]"])
def test_a_slow_worker_takes_fewer_steps_on_the_same_schedule(crew, tables):
    crew.file(8, tables)
    jobs = [crew.start(deals, 0, 0.002), crew.start(deals, 1, 0.06)]
    (fast, _, loss), (slow, rates, _) = (job.result() for job in jobs)
    assert len(fast) > 1.5 * len(slow)
    assert len(set(fast + slow)) == len(fast + slow)
    assert max(rates) > 1.5 * len(rates)
    assert rates[max(rates)] == pytest.approx(0.03 / (1 + max(rates) / 500))
    assert loss < 0.3


def test_a_killed_worker_comes_back_on_the_schedule(crew, lab):
    crew.file(10**6, f"{AUTO}\n[protocol]\nmin_workers = 1")
    first = crew.start(deals, 0, 0.005)
    crew.start(deals, 1, 0.005, dies_at=3).ends(-signal.SIGKILL)
    _, rates, _ = crew.start(deals, 1, 0.005, steps=30).result()
    assert min(rates) >= 24
    assert rates[max(rates)] == pytest.approx(0.03 / (1 + max(rates) / 500))
    first.signal(signal.SIGINT)
    first.ends(1)


def ends_by_itself(rank):
    model = nn.Linear(64, 4, bias=False)
    nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), 1)
    with attach(rank, model, optimizer=optimizer):
        for _ in range(9):
            model(torch.ones(64)).sum().neg().backward()
            optimizer.step()
            optimizer.zero_grad()
    return model.weight.detach()


def test_a_loop_that_ends_within_a_round_hands_in_all_its_steps(crew):
    crew.file(99, "[worker]\nlocal_steps = 6\n[streaming]\nfragments = 4\ndelay = 0")
    assert crew.results(2, ends_by_itself)[0].unique().tolist() == [9]


def counts_its_own_steps(rank, fast=1):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.03)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.03, total_steps=200)
    with attach(rank, model, optimizer=optimizer, scheduler=scheduler) as worker:
        for step in range(200):
            if not worker.running:
                break
            time.sleep(0.06 if rank >= fast else 0.002)
            take_step(model, [optimizer, scheduler], rank, step)
    return model.state_dict(), step


@pytest.mark.parametrize("tables", [AUTO, "[worker]\nlocal_steps = 30\n[streaming]"])
def test_the_first_loop_to_end_ends_a_run_without_a_length(crew, lab, tables):
    file = crew.file(1, f'{tables}\n[compression]\nkind = "sparseloco"')
    file.write_text(file.read_text().replace("steps = 1\n", "", 1))
    (fast, _), (slow, step) = crew.results(2, counts_its_own_steps)
    assert_same(fast, slow)
    assert step < 199
    assert lab.summary()["status"] == "finished"


def test_more_loops_than_may_lie_end_a_run_without_a_length(crew, lab):
    file = crew.file(1, f"{AUTO}\n[aggregation]\nbyzantine = 1", workers=5)
    file.write_text(file.read_text().replace("steps = 1\n", "", 1))
    steps = [step for _, step in crew.results(5, counts_its_own_steps, 2)]
    assert max(steps[2:]) < 199
    assert lab.summary()["status"] == "finished"


def goes_through_epochs(rank, is_prepared):
    """Returns each step's epoch, and the share of its length that the scheduler is at."""
    model, (x, y), shares = mlp(), batch(0, 0, 400), []
    length = 600 if is_prepared else 300
    optimizer = torch.optim.SGD(model.parameters(), 0.03)
    scheduler = schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.03, total_steps=length)
    loader = DataLoader(range(len(x)), 4)
    if is_prepared:
        import accelerate

        accelerator = accelerate.Accelerator(cpu=True)
        optimizer, loader, scheduler = accelerator.prepare(optimizer, loader, scheduler)
    with attach(rank, model, optimizer=optimizer, scheduler=scheduler) as worker:
        loader = loader if is_prepared else DataLoader(range(len(x)), 4, sampler=worker.sampler(x))
        for epoch in range(6):
            for rows in loader:
                time.sleep(0.05 if rank else 0.002)
                nn.functional.mse_loss(model(x[rows]), y[rows]).backward()
                optimizer.step()
                shares.append((epoch, schedule.last_epoch / length))
                scheduler.step()
                optimizer.zero_grad()
    return shares


@pytest.mark.parametrize("is_prepared", [False, True])
def test_in_a_loop_over_epochs_the_schedule_follows_the_data(crew, is_prepared):
    file = crew.file(1, AUTO)
    file.write_text(file.read_text().replace("steps = 1\n", "", 1))
    fast, slow = crew.results(2, goes_through_epochs, is_prepared)
    assert len(fast) > 300  # The length of its schedule, were the two alike.
    for epoch, share in fast:
        assert epoch / 6 - 0.05 < share < (epoch + 1) / 6 + 0.05
    assert slow[-1][1] > len(slow) / 300


def stalls(rank, path):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    with attach(rank, model, optimizer=optimizer) as worker:
        while worker.running:
            take_step(model, [optimizer], rank, index := worker.stats["batches"])
            if rank == 0 and index == 999:
                path.touch()
            while rank == 1 and not path.exists():
                time.sleep(0.01)
    return model.state_dict()


def test_a_run_goes_on_after_a_stall_of_the_longest_round(crew, lab):
    crew.file(5, AUTO)
    assert_same(*crew.results(2, stalls, lab.folder / "far ahead"))


def sparseloco_of(values, density):
    """What arrives of one tensor."""
    sent = torch.zeros_like(values)
    rows = values.view(len(values), -1)
    height = 4096 // min(rows.shape[1], 64)
    for band, out in zip(rows.split(height), sent.view_as(rows).split(height), strict=True):
        for chunk, target in zip(band.split(64, 1), out.split(64, 1), strict=True):
            order = chunk.flatten().abs().argsort(descending=True, stable=True)
            places = order[: max(1, int(density * chunk.numel() + 0.5))]
            places = places[chunk.flatten()[places] != 0]
            top = chunk.flatten()[places]
            sizes = top.abs().double()
            is_large = sizes > sizes.mean().float()
            levels = torch.where(is_large, sizes[is_large].mean(), sizes[~is_large].mean())
            kept = torch.zeros(chunk.numel())
            kept[places] = top.sign() * levels.float().bfloat16()
            target.copy_(kept.view_as(chunk))
    return sent


def broad():
    torch.manual_seed(0)
    layers = nn.Linear(8, 600), nn.Tanh(), nn.Linear(600, 100), nn.Tanh(), nn.Linear(100, 1)
    return nn.Sequential(*layers)


def plain_sparseloco():
    shared, residuals = broad(), [{}, {}]
    for first in range(0, 8, 2):
        sent = []
        for rank, left in enumerate(residuals):
            model = copy.deepcopy(shared)
            for index in (first, first + 1):
                take_step(model, [torch.optim.SGD(model.parameters(), 0.01)], rank, index)
            sent.append({})
            for name, own in model.state_dict().items():
                wanted = (shared.state_dict()[name] - own) + 0.8 * left.get(name, 0)
                sent[rank][name] = sparseloco_of(wanted, 1 / 32)
                left[name] = wanted - sent[rank][name]
        for name, own in shared.state_dict().items():
            values = torch.stack([each[name] for each in sent])
            own -= values.sum(0) / values.ne(0).sum(0).clamp(min=1)
    return shared.state_dict()


def with_sparseloco(rank):
    model = broad()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with attach(rank, model, optimizer=optimizer) as worker:
        while worker.running:
            take_step(model, [optimizer], rank, worker.stats["batches"])
    return model.state_dict()


def test_sparseloco_is_its_plain_pytorch_version(crew):
    codec = '[compression]\nkind = "sparseloco"\ndownload = "exact"'
    crew.file(4, f"[worker]\nlocal_steps = 2\n{codec}")
    expected = crew.start(plain_sparseloco)
    assert_same(crew.results(2, with_sparseloco)[0], expected.result())
