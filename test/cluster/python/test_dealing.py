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
