"""A model and data from Python, on nodes that run none."""

import pytest
import torch
from conftest import sets
from safetensors.torch import load_file, save_file
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")

FILE = """
run = {steps = 120, threads = 1}
model = {kind = "torchscript", path = "model.pt"}
data = {kind = "safetensors", train = "train.safetensors", test = "test.safetensors", batch = 32}
optimizer = {lr = 0.05, momentum = 0.9}
protocol.kind = "sync"
node = [{name = "hub", servers = 1}, {name = "trainer", count = 2, workers = 1}]
"""


def cnn(momentum=0.1):
    return nn.Sequential(
        nn.Conv2d(1, 8, 3),
        nn.BatchNorm2d(8, momentum=momentum),
        nn.ReLU(),
        nn.Flatten(),
        nn.Dropout(0.3),
        nn.Linear(8 * 6 * 6, 4),
    )


def stripes(count):
    """The class says which two rows of an image are brighter."""
    y = torch.arange(count) % 4
    x = 3 + torch.randn(count, 1, 8, 8) + (torch.arange(8) // 2 == y[:, None])[:, None, :, None]
    return {"x": x, "y": y}


@pytest.fixture
def exported(lab):
    torch.manual_seed(0)
    torch.jit.script(cnn()).save(lab.folder / "model.pt")
    save_file(stripes(1024), lab.folder / "train.safetensors")
    save_file(stripes(300), lab.folder / "test.safetensors")
    return lab.file(FILE)


def test_a_cnn_trains_in_processes_loads_back_and_replays(lab, exported):
    summary = lab.train(exported, "--processes")
    model = cnn().eval()
    model.load_state_dict(load_file(lab.out / "model.safetensors"), strict=True)
    test = load_file(lab.folder / "test.safetensors")
    accuracy = (model(test["x"]).argmax(1) == test["y"]).double().mean().item()
    assert summary["test_accuracy"] == pytest.approx(accuracy)
    assert accuracy > 0.95
    assert model[1].num_batches_tracked == 120
    for command in ("run", "simulate"):
        assert lab.train(exported, command=command)["model_sha256"] == summary["model_sha256"]


def test_dropout_is_on_and_follows_the_seed(lab, exported):
    whole_set = sets(
        run={"steps": 2, "eval_every": 1}, data={"batch": 1024}, optimizer={"lr": 1e-30}
    )
    losses = []
    for seed in (1, 2):
        lab.train(exported, *whole_set, f"--set=run.seed={seed}", "--set=node.1.count=1")
        losses += [round(line["train_loss"], 4) for line in lab.metrics() if "train_loss" in line]
    assert len(set(losses)) == 4


@pytest.mark.parametrize("momentum", [0.01, 0.5, None])
def test_batchnorm_keeps_its_momentum(lab, exported, momentum):
    model = cnn(momentum)
    torch.jit.script(model).save(lab.folder / "model.pt")
    lab.train(exported, *sets(run={"steps": 1}, data={"batch": 1024}), "--set=node.1.count=1")
    model(load_file(lab.folder / "train.safetensors")["x"])
    saved = load_file(lab.out / "model.safetensors")
    torch.testing.assert_close(saved["1.running_mean"], model[1].running_mean)
    torch.testing.assert_close(saved["1.running_var"], model[1].running_var)


def test_a_sweep_repeats_a_cell_whose_data_has_changed(lab, exported):
    def table():
        return (
            lab.launch("sweep", exported, "--set=run.steps=2", "--metric=test_loss").ends().stdout
        )

    before = table()
    save_file(stripes(300), lab.folder / "test.safetensors")
    assert table() != before


def test_tokens_reach_an_embedding_as_integers(lab, exported):
    model = nn.Sequential(nn.Embedding(4, 4), nn.Flatten())
    torch.jit.script(model).save(lab.folder / "model.pt")
    for name in ("train", "test"):
        y = torch.arange(256) % 4
        save_file({"x": (3 - y[:, None]).int(), "y": y}, lab.folder / f"{name}.safetensors")
    assert lab.train(exported)["test_accuracy"] == 1


@pytest.mark.parametrize(
    ("change", "mention"),
    [
        (lambda x, y: {"x": x.flatten(1), "y": y}, "fails on real inputs of shape [32, 64]"),
        (lambda x, y: {"x": x, "y": y[1:]}, "y has the shape [1023]"),
        (lambda x, y: {"x": x, "y": y + 1}, "the labels go up to 4"),
        (lambda x, y: {"x": x, "y": y - 1}, "y has -1 in row 0"),
        (lambda x, y: {"x": x, "y": y.float()}, "save classes as int64"),
        (lambda x, y: {"x": x.to(torch.complex64), "y": y}, "x is C64"),
        (lambda x, y: {"x": x / (y != 2).view(-1, 1, 1, 1), "y": y}, "inf in row 2"),
        (lambda x, y: {"images": x, "y": y}, "no tensor x, only [images and y]"),
    ],
)
def test_data_that_does_not_fit_is_refused(lab, exported, change, mention):
    save_file(change(**stripes(1024)), lab.folder / "train.safetensors")
    lab.start("check", exported, "--set=data.test=").fails(2, mention)


@pytest.mark.parametrize(
    ("name", "key"), [("model.pt", "model.path"), ("test.safetensors", "data.test")]
)
@pytest.mark.parametrize("kept", [3, 100, -1])
def test_a_file_that_is_cut_off_is_refused(lab, exported, name, key, kept):
    (lab.folder / name).write_bytes((lab.folder / name).read_bytes()[:kept])
    lab.start("check", exported).fails(2, key, "cut off")


def test_a_traced_model_is_refused_since_its_dropout_is_stuck(lab, exported):
    torch.jit.trace(cnn().eval(), stripes(2)["x"]).save(str(lab.folder / "model.pt"))
    lab.start("check", exported).fails(2, "use torch.jit.script")
