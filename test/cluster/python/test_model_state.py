"""What real models hold beside plain float32 parameters."""

import pytest
import torch
from crew import assert_same, backward, batch, held_out_loss, join, loss_of, mlp, train
from safetensors.torch import load_file, load_model
from torch import nn

import starling

SYNC = '[protocol]\nkind = "sync"\n'
HUGE = 2**60 + 1  # No float holds it.


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(8)
        self.first, self.tied, self.unused = (nn.Linear(8, 8) for _ in range(3))
        self.tied.weight = self.first.weight
        self.head = nn.Linear(8, 1)
        self.register_buffer("identity", torch.tensor([HUGE, -HUGE]))
        self.register_buffer("mask", torch.tensor([True, False, True]))
        self.register_buffer("small", torch.tensor([255, 0], dtype=torch.uint8))
        self.register_buffer("table", torch.tensor([0.1, 1e-30, -7.3]))

    def forward(self, x):
        return self.head(self.tied(self.first(self.norm(3 * x + 5))))


def stateful():
    torch.manual_seed(0)
    return Stateful()


def train_stateful(rank):
    model = stateful()
    optimizer = torch.optim.SGD(model.parameters(), 0.02, weight_decay=0.01)
    with join(rank, model, optimizer=optimizer) as worker:
        train(model, worker)
    assert model.tied.weight is model.first.weight


@pytest.mark.parametrize(
    ("tables", "layout"),
    [
        ('[staleness]\n[compression]\nkind = "local_topk"\nk = 0.3', {}),
        (SYNC + '[worker]\nlocal_steps = 2\n[compression]\nkind = "int8"', {}),
        (SYNC, {"workers": 3}),
        ('[gossip]\nalgorithm = "adpsgd"', {"peers": 2}),
        ('[gossip]\nalgorithm = "sgp"', {"peers": 3}),
    ],
    ids=["async", "rounds", "sync", "adpsgd", "sgp"],
)
def test_buffers_and_idle_parameters(crew, lab, tables, layout):
    crew.file(120, tables, **layout)
    crew.results(max(layout.values(), default=2), train_stateful)
    saved, start, model = (
        load_file(lab.out / "model.safetensors"),
        stateful().state_dict(),
        stateful(),
    )
    load_model(model, lab.out / "model.safetensors")
    kept = ["identity", "mask", "small", "table", "unused.weight", "unused.bias"]
    assert_same({name: saved[name] for name in kept}, {name: start[name] for name in kept})
    assert saved["norm.running_mean"].mean() == pytest.approx(5, abs=0.3)
    assert saved["norm.running_var"].mean() == pytest.approx(9, abs=1.5)
    assert saved["norm.num_batches_tracked"] >= 60
    assert held_out_loss(model.eval()) < 0.3


def adapted(rank, is_frozen):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 990), nn.Linear(990, 1000), nn.Linear(1000, 10))
    model[:2].requires_grad_(not is_frozen)
    with join(rank, model, overwrite=True) as worker:
        while worker.running:
            model(batch(rank, 0)[0]).square().mean().backward()
            worker.step()


def test_frozen_parameters_are_never_sent(crew, lab):
    crew.file(10, SYNC)
    traffic = []
    for is_frozen in (False, True):
        crew.results(2, adapted, is_frozen)
        traffic.append(lab.summary()["bytes_up"] + lab.summary()["bytes_down"])
    print("share of the bytes:", traffic[1] / traffic[0])
    assert traffic[1] / traffic[0] == pytest.approx(0.01, rel=0.05)
    assert load_file(lab.out / "model.safetensors").keys() == {"2.weight", "2.bias"}


def creep(rank, dtype):
    """Each step is too small to change a 1 of that type."""
    model = nn.Linear(1, 1, bias=False, dtype=dtype)
    nn.init.ones_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), 2**-13)
    with join(rank, model, optimizer=optimizer) as worker:
        while worker.running:
            model.weight.sum().backward()
            worker.step()
    assert optimizer.param_groups[0]["params"][0] is model.weight
    return model.state_dict()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("local_steps", [1, 16])
def test_narrow_parameters_have_a_float32_master(crew, lab, dtype, local_steps):
    crew.file(256 // local_steps, f"[worker]\nlocal_steps = {local_steps}", workers=1)
    expected = {"weight": torch.tensor([[1 - 2**-5]], dtype=dtype)}
    assert_same(crew.results(1, creep, dtype)[0], expected)
    assert_same(load_file(lab.out / "model.safetensors"), expected)


def accumulate(rank, parts):
    model = mlp()
    with join(rank, model, overwrite=True) as worker:
        while worker.running:
            for x, y in zip(*(whole.chunk(parts) for whole in batch(0, worker.steps)), strict=True):
                (nn.functional.mse_loss(model(x), y) / parts).backward()
            worker.step()
    return model.state_dict()


def test_gradients_accumulate(crew):
    crew.file(20, workers=1)
    assert_same(*(crew.results(1, accumulate, parts)[0] for parts in (1, 4)), 1e-6)


def mixed(rank):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**18)  # The first gradients overflow.
    with join(rank, model, optimizer=optimizer) as worker, torch.autocast("cpu", torch.float16):
        while worker.running:
            scaler.scale(loss_of(model, rank, worker.stats["batches"])).backward()
            scaler.unscale_(optimizer)
            worker.step()
            scaler.update()
    return held_out_loss(model), scaler.get_scale()


@pytest.mark.parametrize("local_steps", [1, 2])
def test_autocast_with_a_scaler(crew, local_steps):
    crew.file(60, SYNC + f"[worker]\nlocal_steps = {local_steps}")
    for loss, scale in crew.results(2, mixed):
        assert loss < 0.3
        assert scale < 2**18


def odd(change):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    change(model)
    return model


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (odd(lambda own: own[1].double()), "1.weight is float64"),
        (odd(lambda own: own[0].to("meta")), "0.weight is on the meta device"),
        (odd(lambda own: own.append(nn.LazyLinear(2))), "2.weight has no shape"),
        (odd(lambda own: own.register_buffer("z", torch.ones(1) * 1j)), "z is complex64"),
        (odd(lambda own: own.register_buffer("z", torch.eye(2).to_sparse())), "z is sparse"),
        (odd(lambda own: own[1].bias.data.fill_(torch.nan)), "1.bias has values that are not"),
        (odd(lambda own: setattr(own[1].bias, "data", own[0].bias.data)), "1.bias shares its"),
        (odd(lambda own: own.requires_grad_(False)), "nothing to train"),
    ],
)
def test_what_is_unsupported_is_refused_by_name(model, message):
    with pytest.raises(starling.SetupError, match=message):
        starling.join("absent.toml", model)


def differ(rank, how):
    model = mlp()
    model[0].requires_grad_(False)
    if rank == 1 and how == "shape":
        model[2] = nn.Linear(32, 2)
    if rank == 1 and how == "frozen":
        model[0].bias.data += 1
    with join(rank, model) as worker:
        while worker.running:
            worker.step(backward(model, worker))


@pytest.mark.parametrize(("how", "name"), [("shape", "2.weight"), ("frozen", "0.bias")])
def test_a_worker_with_another_model_is_refused(crew, how, name):
    crew.file(5)
    crew.start(differ, 0, how)
    last_line = crew.start(differ, 1, how).ends(1).log.splitlines()[-1]
    assert last_line.startswith("starling.RunFailed")
    assert name in last_line
