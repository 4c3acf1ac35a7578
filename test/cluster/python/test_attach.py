"""Under `sync`, a loop that was written for DistributedDataParallel gives what it gave there."""

import copy
import itertools
import math
import signal

import pytest
import torch
import torch.distributed as dist
from crew import assert_same, attach, batch, die, largest_difference, mlp
from safetensors.torch import load_file
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

STEPS = 50
DATA = TensorDataset(*batch(0, 0, 128))
BOTH = "[protocol]\nmin_workers = 2\n"
mse = nn.functional.mse_loss


class Recipe:
    """`nets` are called through DDP where there is one. `pulse` marks where a worker may die."""

    schedulers = ()
    tolerance = 1e-5

    def __init__(self):
        self.shared = {}

    def begin(self):
        """Is called within the `with` block."""

    def results(self):
        shared = {
            f"{name}.{key}": torch.as_tensor(value)
            for name, own in self.shared.items()
            for key, value in own.state_dict().items()
        }
        return self.model.state_dict() | shared


class Nano(Recipe):
    """A hand-set rate, accumulation, clipping, a clamp and an average of the weights."""

    def __init__(self):
        self.model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 1))
        self.model[0].bias = None  # Its gradient would be mere rounding, which Adam blows up.
        self.model[1].bias.requires_grad_(False)
        self.nets = [self.model]
        self.optimizers = [torch.optim.AdamW(self.model.parameters(), weight_decay=0.1)]
        self.shared = {"average": copy.deepcopy(self.model[2]).requires_grad_(False)}

    def train(self, step, x, y, no_sync, pulse):
        (optimizer,), (net,) = self.optimizers, self.nets
        optimizer.param_groups[0]["lr"] = 0.01 * (1 + math.cos(math.pi * step / STEPS))
        with no_sync():
            (mse(net(x[:4]), y[:4]) / 2).backward()
        pulse()
        (mse(net(x[4:]), y[4:]) / 2).backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        self.model[2].weight.data.clamp_(-0.3, 0.3)
        self.shared["average"].weight.lerp_(self.model[2].weight.detach(), 0.1)


class Muon(Recipe):
    tolerance = 2e-3  # It orthogonalises in bfloat16.

    def __init__(self):
        self.model = mlp(torch.initial_seed())
        self.nets = [self.model]
        matrices, rest = [self.model[0].weight], list(self.model.parameters())[1:]
        self.optimizers = [torch.optim.Muon(matrices, 0.02), torch.optim.AdamW(rest, 0.01)]
        self.schedulers = [
            torch.optim.lr_scheduler.MultiStepLR(self.optimizers[0], [10, 30]),
            torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizers[1], STEPS),
        ]

    def train(self, step, x, y, no_sync, pulse):
        self.schedulers[1].step() if step else None  # Before the exchange, as old scripts have it.
        pulse()
        mse(self.nets[0](x), y).backward()
        for optimizer in self.optimizers:
            optimizer.step()
        self.schedulers[0].step()
        self.model.zero_grad()


class Gan(Recipe):
    def __init__(self):
        maker = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 8))
        self.model = nn.ModuleDict({"maker": maker, "critic": mlp(torch.initial_seed())})
        self.nets = [maker, self.model["critic"]]
        self.optimizers = [
            torch.optim.Adam(net.parameters(), 0.003, (0.5, 0.99)) for net in self.nets[::-1]
        ]

    def train(self, step, x, y, no_sync, pulse):
        (maker, critic), (for_critic, for_maker) = self.nets, self.optimizers
        noise = torch.randn(8, 3, generator=torch.Generator().manual_seed(2 * step + self.rank))
        fake = maker(noise)
        for_critic.zero_grad()
        real, made = critic(torch.cat([x, fake.detach()])).chunk(2)
        (nn.functional.softplus(-real) + nn.functional.softplus(made)).mean().backward()
        for_critic.step()
        pulse()
        for_maker.zero_grad()
        nn.functional.softplus(-critic(fake)).mean().backward()
        for_maker.step()


class Half(Recipe):
    """The scale starts too high, and keeps growing until it is again."""

    def __init__(self):
        super().__init__()
        self.model = mlp(torch.initial_seed())
        self.nets = [self.model]
        self.optimizers = [torch.optim.SGD(self.model.parameters(), 0.05, 0.5)]
        self.make_scaler()

    def make_scaler(self):
        self.scaler = torch.amp.GradScaler("cpu", 2.0**28, growth_interval=4)

    def train(self, step, x, y, no_sync, pulse):
        with torch.autocast("cpu", torch.float16):
            loss = mse(self.nets[0](x), y)
        pulse()
        self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimizers[0])
        nn.utils.clip_grad_norm_(self.model.parameters(), 1)
        self.scaler.step(self.optimizers[0])
        self.scaler.update()
        self.model.zero_grad()

    def results(self):
        return super().results() | {"scale": torch.tensor(self.scaler.get_scale())}


class LateHalf(Half):
    def make_scaler(self):
        pass

    def begin(self):
        super().make_scaler()


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.sometimes, self.never = (nn.Linear(8, 8) for _ in range(3))
        self.head = nn.Linear(8, 1)

    def forward(self, x):
        hidden = self.first(x).tanh()
        return self.head(self.sometimes(hidden) if x[0, 0] > 0.5 else hidden)


class Unused(Recipe):
    def __init__(self):
        super().__init__()
        self.model = Branching()
        self.nets = [self.model]
        self.optimizers = [torch.optim.RMSprop(self.model.parameters(), 0.01, weight_decay=0.1)]

    def train(self, step, x, y, no_sync, pulse):
        pulse()
        mse(self.nets[0](x), y).backward()
        self.optimizers[0].step()
        self.model.zero_grad()


def make(kind, rank):
    torch.manual_seed(0)
    recipe = kind()
    recipe.rank, recipe.shared = rank, getattr(recipe, "shared", {})
    return recipe


def with_ddp(rank, kind, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    recipe, steps = make(kind, rank), []
    recipe.nets = [
        nn.parallel.DistributedDataParallel(net, find_unused_parameters=kind is Unused)
        for net in recipe.nets
    ]
    recipe.optimizers[0].register_step_post_hook(lambda *_: steps.append(1))
    sampler = DistributedSampler(DATA)
    recipe.begin()
    for epoch in itertools.count():
        sampler.set_epoch(epoch)
        for x, y in DataLoader(DATA, 8, sampler=sampler):
            recipe.train(len(steps), x, y, recipe.nets[0].no_sync, lambda: None)
            if len(steps) == STEPS:
                dist.destroy_process_group()
                return recipe.results()


def with_starling(rank, kind, dies_at=None, out="out"):
    recipe = make(kind, rank)
    given = {"optimizer": recipe.optimizers, "scheduler": recipe.schedulers}
    with attach(rank, recipe.model, shared=recipe.shared, out=out, **given) as worker:
        recipe.begin()
        for x, y in worker.batches(DataLoader(DATA, 8, sampler=worker.sampler(DATA))):
            step = worker.steps
            recipe.train(step, x, y, worker.no_sync, die if step == dies_at else lambda: None)
    assert worker.steps == STEPS
    return recipe.results()


@pytest.mark.parametrize("kind", [Nano, Muon, Gan, Half, LateHalf, Unused])
def test_two_workers_match_even_if_one_is_replaced(crew, lab, kind):
    crew.file(STEPS, BOTH + '[network]\ntimeout = "2s"')
    expected = crew.results(2, with_ddp, kind, lab.folder / "store")[0]
    first, second = crew.results(2, with_starling, kind)
    print("largest difference:", largest_difference(first, expected))
    assert_same(first, expected, kind.tolerance)
    assert_same(first, second)

    lab.out.rename(lab.folder / "calm")
    survivor = crew.start(with_starling, 0, kind)
    crew.start(with_starling, 1, kind, dies_at=21).ends(-signal.SIGKILL)
    replaced = crew.start(with_starling, 1, kind, out="empty").result()
    assert_same(survivor.result(), replaced)
    assert "drift" not in survivor.log
    print("with a replacement:", largest_difference(replaced, expected))
    assert_same(replaced, expected, kind.tolerance)


def thaw(rank, dies_at=None):
    """With no rank, one process takes both workers' batches."""
    model = nn.Sequential(mlp(), nn.Identity(), nn.Linear(1, 1), nn.Linear(1, 1))
    model[0].requires_grad_(False)
    model[3].requires_grad_(False)
    optimizer = torch.optim.AdamW([*model[0].parameters(), *model[2].parameters()], 0.02)

    def train(step, ranks):
        model[0].requires_grad_(step >= 5)
        if step == 9:
            optimizer.add_param_group({"params": model[3].requires_grad_().parameters(), "lr": 0.1})
        if step == dies_at:
            die()
        losses = [mse(model(batch(own, step)[0]), batch(own, step)[1]) for own in ranks]
        (sum(losses) / len(ranks)).backward()
        optimizer.step()
        optimizer.zero_grad()

    if rank is None:
        for step in range(20):
            train(step, (0, 1))
    else:
        with attach(rank, model, optimizer=optimizer) as worker:
            while worker.running:
                train(worker.steps, [rank])
    return model.state_dict()


@pytest.mark.parametrize("dies_at", [9, 14])
def test_unfreezing_and_new_groups(crew, lab, dies_at):
    crew.file(20, BOTH)
    expected, survivor = crew.start(thaw, None), crew.start(thaw, 0)
    crew.start(thaw, 1, dies_at).ends(-signal.SIGKILL)
    assert_same(crew.start(thaw, 1).result(), survivor.result())
    assert_same(load_file(lab.out / "model.safetensors"), expected.result(), 1e-5)


def plain_loop(rank, habit):
    """It never asks the worker anything."""
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9)

    def predict(x):
        if habit != "checkpoints":
            return model(x)
        hidden = checkpoint(model[:2], x.requires_grad_(), use_reentrant=True)
        return checkpoint(model[2], hidden, use_reentrant=True)

    def train(ranks):
        for step in range(12):
            for part in range(2 if habit == "accumulates" else 1):
                pairs = [batch(own, 2 * step + part) for own in ranks]
                (sum(mse(predict(x), y) for x, y in pairs) / len(ranks)).backward()
            optimizer.step()
            optimizer.zero_grad()

    if rank is None:
        train((0, 1))
    else:
        with attach(rank, model, optimizer=optimizer):
            train([rank])
    return model.state_dict()


@pytest.mark.parametrize(("habit", "steps"), [("checkpoints", 12), ("accumulates", 99)])
def test_a_loop_of_its_own_length(crew, lab, habit, steps):
    crew.file(steps)
    expected = crew.start(plain_loop, None, habit)
    crew.results(2, plain_loop, habit)
    assert_same(load_file(lab.out / "model.safetensors"), expected.result(), 1e-5)
    assert lab.summary()["steps"] == 12
    assert lab.summary()["actors"]["worker-1"]["steps"] == (24 if habit == "accumulates" else 12)


def two_passes(rank, dies_at=None):
    """Each step has two exchanges. Returns the gradients that it has stepped by."""
    model = nn.Linear(1, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    gradients = []
    with attach(rank, model, optimizer=optimizer) as worker:
        while worker.running:
            (8 * model.weight).sum().backward()
            if worker.steps == dies_at:
                die()
            model.weight.sum().backward()
            gradients.append(model.weight.grad.item())
            optimizer.step()
            optimizer.zero_grad()
    return gradients


def test_a_replacement_between_two_exchanges_takes_nothing_from_the_step(crew):
    crew.file(10, BOTH)
    survivor = crew.start(two_passes, 0)
    crew.start(two_passes, 1, 4).ends(-signal.SIGKILL)
    # The slower worker may get the final weights in place of the last aggregate.
    assert crew.start(two_passes, 1).result()[:-1] == [9] * 5
    assert survivor.result()[:-1] == [9] * 9


def own_count(rank, dies_at=None):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with attach(rank, model, optimizer=optimizer) as worker:
        for count in range(20):
            optimizer.param_groups[0]["lr"] = 0.1 / (1 + (worker.steps if rank == 0 else count))
            if count == dies_at:
                die()
            mse(model(batch(rank, count)[0]), batch(rank, count)[1]).backward()
            optimizer.step()
            optimizer.zero_grad()


def test_a_replacement_whose_schedule_begins_again_is_refused(crew):
    crew.file(20, BOTH)
    crew.start(own_count, 0)
    crew.start(own_count, 1, 8).ends(-signal.SIGKILL)
    assert "compute it from worker.steps" in crew.start(own_count, 1).ends(1).log


def past_the_end(rank):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9)
    with attach(rank, model, optimizer=optimizer):
        for step in range(9):
            mse(model(batch(rank, step)[0]), batch(rank, step)[1]).backward()
            optimizer.step()
            optimizer.zero_grad()
        return copy.deepcopy(model.state_dict())


def test_steps_after_the_end_of_the_run_do_nothing(crew, lab):
    crew.file(5)
    assert_same(crew.results(2, past_the_end)[1], load_file(lab.out / "model.safetensors"))
