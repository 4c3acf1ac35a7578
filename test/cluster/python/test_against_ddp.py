"""Under `sync`, workers compute what DistributedDataParallel does."""

import pytest
import torch
import torch.distributed as dist
from crew import assert_same, join, loss_of, mlp
from safetensors.torch import load_file
from torch import nn

STEPS = 50
CLIP = 0.5


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(8, 16).requires_grad_(False)
        self.first, self.tied = nn.Linear(16, 16), nn.Linear(16, 16)
        self.tied.weight = self.first.weight
        self.unused = nn.Linear(16, 16)
        self.sometimes = nn.Linear(16, 16)
        self.head = nn.Linear(16, 1)

    def forward(self, x):
        hidden = self.tied(self.first(self.frozen(x)).tanh()).tanh()
        return self.head(self.sometimes(hidden) if x[0, 0] > 0.5 else hidden)


def plain(seed):
    model = mlp(seed)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9, weight_decay=0.01, nesterov=True)
    return model, optimizer, None


def awkward(seed):
    torch.manual_seed(0)
    model = Awkward()
    torch.manual_seed(seed)
    model.head.reset_parameters()
    groups = [
        {"params": [own for own in model.parameters() if own.dim() == 2], "weight_decay": 0.1},
        {"params": [own for own in model.parameters() if own.dim() == 1], "betas": (0.8, 0.99)},
    ]
    optimizer = torch.optim.AdamW(groups, weight_decay=0)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.01, 0.03], STEPS + 1)
    return model, optimizer, scheduler


def with_ddp(rank, build, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    model, optimizer, scheduler = build(rank)
    wrapped = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    for index in range(STEPS):
        loss_of(wrapped, rank, index).backward()
        if scheduler:
            nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()
        if scheduler:
            scheduler.step()
    dist.destroy_process_group()
    return model.state_dict()


def with_starling(rank, build):
    model, optimizer, scheduler = build(rank)
    with join(rank, model, optimizer=optimizer, scheduler=scheduler) as worker:
        for index in range(STEPS):
            assert (worker.steps, worker.running) == (index, True)
            loss_of(model, rank, index).backward()
            worker.step()
        assert not worker.running
    return model.state_dict()


@pytest.mark.parametrize(
    ("build", "tables"), [(plain, ""), (awkward, f"[optimizer]\nclip = {CLIP}")]
)
def test_two_workers_match(crew, lab, build, tables):
    crew.file(STEPS, f'[protocol]\nkind = "sync"\n{tables}')
    expected = crew.results(2, with_ddp, build, lab.folder / "store")[0]
    first, second = crew.results(2, with_starling, build)
    print("largest difference:", max((first[name] - expected[name]).abs().max() for name in first))
    assert_same(first, expected, 1e-5)
    assert_same(first, second)
    shared = {
        name: value for name, value in first.items() if not name.startswith(("frozen", "tied.w"))
    }
    assert_same(load_file(lab.out / "model.safetensors"), shared)
    start = build(0)[0].state_dict()
    unchanged = {name.split(".")[0] for name in start if torch.equal(start[name], first[name])}
    assert unchanged == ({"frozen", "unused"} if build is awkward else set())


def alone(rank, kind):
    model = mlp()
    optimizer = getattr(torch.optim, kind)(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 7, 0.5)
    if rank is None:
        for index in range(20):
            loss_of(model, 0, index).backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
        return model.state_dict()
    with join(rank, model, optimizer=optimizer, scheduler=scheduler) as worker:
        for index in range(20):
            loss_of(model, 0, index).backward()
            worker.step()
        assert not worker.running
    return model.state_dict()


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        ("RMSprop", {"steps": 5, "tables": "[worker]\nlocal_steps = 4", "workers": 1}),
        ("Adagrad", {"steps": 20, "peers": 1}),
        ("Adam", {"steps": 20, "workers": 1}),
    ],
)
def test_a_lone_loop_trains_as_its_optimizer_would(crew, kind, layout):
    crew.file(**layout)
    assert_same(crew.start(alone, 0, kind).result(), crew.start(alone, None, kind).result(), 1e-5)
