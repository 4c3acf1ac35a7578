"""Loops on a GPU give what they give on the CPU. Without a GPU, only the CPU's side runs."""

import os

import pytest
import torch
from crew import assert_same, attach, batch, join, mlp

import starling
from starling import _devices, _flat

HAS_GPU = torch.cuda.is_available() or "STARLING_REQUIRE_GPU" in os.environ
TABLES = {
    "dense": "",
    "int8": '[compression]\nkind = "int8"',
    "top-k": '[compression]\nkind = "local_topk"\nk = 0.5',
    "local steps": "[worker]\nlocal_steps = 3",
}


def train(rank, device, is_attached):
    """On a stream of its own, behind slow work, so that a missing wait would show."""
    model = mlp().to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.5)
    stream = torch.cuda.Stream() if device == "cuda" else None
    if stream:
        torch.cuda.synchronize()
    enter = attach if is_attached else join
    with torch.cuda.stream(stream), enter(rank, model, optimizer=optimizer, out=device) as worker:
        while worker.running:
            x, y = (own.to(device) for own in batch(rank, worker.stats["batches"]))
            if stream:
                torch.cuda._sleep(10**7)
            torch.nn.functional.mse_loss(model(x), y).backward()
            if is_attached:
                optimizer.step()
                optimizer.zero_grad()
            else:
                worker.step()
        return model.cpu().state_dict()


@pytest.mark.parametrize("is_attached", [True, False])
@pytest.mark.parametrize("name", TABLES if HAS_GPU else ["dense"])
def test_a_loop_trains_alike_on_each_device(crew, lab, name, is_attached):
    crew.file(10, TABLES[name])
    results = {}
    for device in ("cpu", "cuda") if HAS_GPU else ("cpu",):
        results[device], other = crew.results(2, train, device, is_attached)
        assert_same(results[device], other)
        assert_same(results[device], results["cpu"], 1e-5 if name == "dense" else 1e-2)
        lab.out = lab.folder / device
        assert {own["device"].split(":")[0] for own in lab.summary()["actors"].values()} == {device}


@pytest.mark.parametrize(
    "name", ["LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID"]
)
def test_the_device_follows_the_launchers_local_rank(monkeypatch, name):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(_devices, "_try_once", lambda _: "")
    monkeypatch.setenv("SLURM_LOCALID", "0")  # Slurm may have started the other launcher.
    monkeypatch.setenv(name, "6")
    assert starling.device() == torch.device("cuda", 2)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(_devices, "_try_once", lambda _: "no kernel image")
    assert starling.device() == torch.device("cpu")


@pytest.mark.parametrize("device", ["cpu", "cuda"] if HAS_GPU else ["cpu"])
@pytest.mark.parametrize("gpu", [None, 0] if HAS_GPU else [None])
def test_tensors_of_mixed_types_go_there_and_back(device, gpu):
    types = (torch.float32, torch.bfloat16, torch.float16, torch.float32)
    given = [
        torch.arange(6, device=device).view(2, 3).add(at).to(own) for at, own in enumerate(types)
    ]
    flat = _flat.flatten(given, gpu=gpu, scale=4)
    found = [torch.empty_like(own) for own in given]
    _flat.copy(found, _flat.read(flat, found, 4))
    torch.testing.assert_close(found, given, rtol=0, atol=0)


def test_only_nvidias_gpus_are_shared(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    assert [_devices.gpu_of(torch.device(name)) for name in ("cuda:1", "mps:0")] == [1, None]
    monkeypatch.setattr(torch.version, "cuda", None)  # As in PyTorch for ROCm.
    assert _devices.gpu_of(torch.device("cuda:1")) is None


def test_an_empty_tensor_keeps_its_shape():
    given = [torch.empty(0, 3), torch.ones(2)]
    flat = _flat.flatten(given)
    torch.testing.assert_close(_flat.read(flat, given), given)
    torch.testing.assert_close(_flat.views_of(flat, given), given)
