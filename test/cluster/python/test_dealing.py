"""The run deals out the data."""

import signal
import time

import pytest
import torch
from crew import attach, die
from safetensors.torch import load_file
from torch.utils.data import BatchSampler, DataLoader

SIZE = 60


def count_examples(rank, loaders=0, dies_at=None, pace=0):
    """Its model counts how often it has been trained on each example."""
    model = torch.nn.Embedding(SIZE, 1, _weight=torch.zeros(SIZE, 1))
    optimizer = torch.optim.SGD(model.parameters(), 1)
    steps = []
    with attach(rank, model, optimizer=optimizer) as worker:
        sampler = worker.sampler(range(SIZE))
        context = "fork" if loaders else None
        loader = DataLoader(
            range(SIZE), 3, sampler=sampler, num_workers=loaders, multiprocessing_context=context
        )
        for indices in worker.batches(loader):
            if dies_at is not None and worker.steps >= dies_at:
                die()
            time.sleep(pace)
            (-model(indices).sum()).backward()
            model.weight.grad.sign_()
            steps.append(indices.tolist())
            optimizer.step()
            optimizer.zero_grad()
    return steps


def test_with_prefetching_a_step_has_the_next_examples_of_the_epoch(crew):
    crew.file(25)
    order = [
        index
        for epoch in range(3)
        for index in torch.randperm(SIZE, generator=torch.Generator().manual_seed(epoch)).tolist()
    ]
    for step, (one, other) in enumerate(zip(*crew.results(2, count_examples, 2), strict=True)):
        assert sorted(one + other) == sorted(order[6 * step : 6 * step + 6])


def plain_epochs(rank, dies_at=None):
    """Its loader draws ahead of a loop that Starling does not feed."""
    model = torch.nn.Embedding(SIZE, 1, _weight=torch.zeros(SIZE, 1))
    optimizer = torch.optim.SGD(model.parameters(), 1)
    with attach(rank, model, optimizer=optimizer) as worker:
        batcher = BatchSampler(worker.sampler(range(SIZE)), 3, drop_last=False)
        loader = DataLoader(
            range(SIZE), batch_sampler=batcher, num_workers=2, multiprocessing_context="fork"
        )
        for _ in range(2):
            for indices in loader:
                if worker.steps == dies_at:
                    die()
                (-model(indices).sum()).backward()
                model.weight.grad.sign_()
                optimizer.step()
                optimizer.zero_grad()


def test_what_a_dead_workers_loader_had_fetched_ahead_is_dealt_again(crew, lab):
    crew.file(100, '[network]\ntimeout = "1s"')
    survivor = crew.start(plain_epochs, 0)
    crew.start(plain_epochs, 1, 2).ends(-signal.SIGKILL)
    survivor.ends()
    assert load_file(lab.out / "model.safetensors")["weight"].flatten().tolist() == [2] * SIZE


def test_where_workers_may_lie_each_has_a_fixed_share(crew, lab):
    crew.file(10, '[aggregation]\nrule = "median"\nquorum = 2\nbyzantine = 0')
    shares = [{index for step in own for index in step} for own in crew.results(2, count_examples)]
    assert shares[0] | shares[1] == set(range(SIZE))
    assert lab.summary()["steps"] == 10


@pytest.mark.parametrize("protocol", ["sync", "async"])
def test_two_of_eight_workers_see_every_example_and_a_dead_ones_are_dealt_again(
    crew, lab, protocol
):
    crew.file(
        100,
        f'[protocol]\nkind = "{protocol}"\nmin_workers = 1\n[network]\ntimeout = "1s"',
        workers=8,
    )
    survivor = crew.start(count_examples, 0, 1, pace=0.03)
    crew.start(count_examples, 5, 0, 12).ends(-signal.SIGKILL)
    survivor.ends()
    counts = load_file(lab.out / "model.safetensors")["weight"].flatten()
    # The run ends within an epoch, and the survivor's loader holds some of the next.
    assert counts.min() >= 4
    assert counts.max() - counts.min() <= 1 + (protocol == "sync")


def by_epochs(rank, size, dies_at=None, **loading):
    """Steps a scheduler after each pass. Returns the steps at which its passes have ended."""
    model = torch.nn.Embedding(size, 1, _weight=torch.zeros(size, 1))
    optimizer = torch.optim.SGD(model.parameters(), 1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    ends = {}
    with attach(rank, model, optimizer=optimizer, scheduler=scheduler) as worker:
        loader = DataLoader(range(size), 3, sampler=worker.sampler(range(size)), **loading)
        for epoch in range(worker.epoch, 6):
            for indices in loader:
                if worker.steps == dies_at:
                    die()
                time.sleep(0.05 if worker.world_size == 3 else 0)
                (-model(indices).sum()).backward()
                optimizer.step()
                optimizer.zero_grad()
            scheduler.step()
            ends[epoch] = worker.steps
    return ends


FORKING = {"num_workers": 2, "multiprocessing_context": "fork"}


@pytest.mark.parametrize(
    ("size", "loading", "steps"),
    [
        (13, {}, 3),
        (13, FORKING, 3),
        (7, {}, 2),
        (16, {"drop_last": True}, 2),
        (16, {"drop_last": True, **FORKING}, 2),
    ],
)
def test_passes_end_together_even_if_the_shares_are_uneven(crew, size, loading, steps):
    crew.file(100)
    expected = {epoch: steps * (epoch + 1) for epoch in range(6)}
    assert crew.results(2, by_epochs, size, **loading) == [expected] * 2


@pytest.mark.parametrize("loading", [{}, FORKING])
def test_a_replacements_passes_end_with_the_others(crew, loading):
    crew.file(1000, '[network]\ntimeout = "1s"', workers=3)
    survivors = [crew.start(by_epochs, rank, 100, **loading) for rank in (0, 1)]
    crew.start(by_epochs, 2, 100, 15, **loading).ends(-signal.SIGKILL)
    later = crew.start(by_epochs, 2, 100, **loading).result()
    first, second = (job.result() for job in survivors)
    assert first == second
    assert 1 <= min(later) < 5
    assert later.items() <= first.items()


def whole_batches(rank):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0)
    seen = []
    with attach(rank, model, optimizer=optimizer) as worker:
        sampler = worker.sampler(range(16), shuffle=False)
        for indices in worker.batches(DataLoader(range(16), 3, sampler=sampler, drop_last=True)):
            model(torch.ones(1)).backward()
            optimizer.step()
            seen += indices.tolist()
    return seen


def test_drop_last_drops_what_it_does_under_ddp(crew):
    crew.file(8)
    assert crew.results(2, whole_batches) == [list(range(rank, 12, 2)) * 4 for rank in range(2)]
