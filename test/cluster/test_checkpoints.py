"""Runs that are killed, pre-empted and resumed."""

import os
import random
import shutil
import signal
import time

import pytest
from conftest import ROOT, sets, wait_until
from safetensors.numpy import load_file

FIXTURE = ROOT / "test/fixtures/checkpoint_format_1"

STATEFUL = """
run = { steps = 300, threads = 1, checkpoint_every = 1, eval_every = 300 }
model.kind = "cnn"
data.batch = 32
optimizer = { kind = "adamw", schedule = "cosine" }
worker.momentum = 0.9
protocol.kind = "sync"
node = [{ name = "hub", servers = 1, workers = 1 }, { name = "edge", workers = 1 }]
"""


def saved_steps(lab):
    files = lab.out.glob("nodes/*/checkpoints/step-*.safetensors")
    return sorted(int(file.stem.removeprefix("step-")) for file in files)


def test_twenty_kills_change_no_bit(lab, few_images):
    """Every step is saved, so a kill often lands in the middle of a write."""
    file = lab.file(STATEFUL)
    draws = random.Random(1)
    for kill in range(20):
        before = saved_steps(lab)[-1:]
        mode = ["--processes"] if kill % 5 == 4 else []
        run = lab.launch("run", file, "--resume", *mode, *few_images)
        wait_until(lambda before=before: saved_steps(lab)[-1:] > before, "a new checkpoint")
        time.sleep(draws.uniform(0, 0.03))
        run.kill()
        wait_until(lambda run=run: not run.group(), "the processes to die")
    assert 20 <= saved_steps(lab)[-1] < 300
    seldom = few_images + sets(run={"checkpoint_every": 100})
    lab.launch("run", file, "--resume", *seldom).ends()
    resumed = lab.summary()
    assert len(list(lab.out.glob("nodes/hub/checkpoints/*"))) == 3
    unbroken = lab.train(file, *seldom)
    for field in ("model_sha256", "steps", "examples", "staleness"):
        assert resumed[field] == unbroken[field]


@pytest.mark.parametrize("mode", [["run"], ["run", "--processes"], ["simulate"]], ids=" ".join)
def test_sigterm_saves_and_a_resumed_run_goes_on_from_there(lab, mode):
    command, *flags = mode
    file = ROOT / "examples/regression.toml"
    run = lab.launch(command, file, *flags, *sets(run={"steps": 10**9, "eval_every": 200}))
    lab.wait_for_progress()
    os.kill(run.pid, signal.SIGTERM)
    run.ends(130)
    first = lab.summary()
    assert saved_steps(lab) == [first["steps"]]
    further = sets(run={"steps": first["steps"] + 100}, node={"1.count": 3})
    resumed = lab.launch(command, file, *flags, "--resume", *further).ends()
    assert f"resuming from step {first['steps']}" in resumed.stderr
    second = lab.summary()
    assert second["examples"] == first["examples"] + 800
    assert first["seconds"] < second["seconds"]
    assert first["bytes_up"] < second["bytes_up"]
    assert any(line["step"] == 200 for line in lab.metrics())


def test_resume_says_what_it_does(lab):
    file = FIXTURE / "cluster.toml"
    arguments = ["--resume", *sets(run={"checkpoint_every": 5})]
    assert "starts afresh" in lab.launch("simulate", file, *arguments).ends().stderr
    finished = lab.summary()
    other_seed = lab.launch("simulate", file, *arguments, *sets(run={"seed": 2}))
    other_seed.fails(2, "run.seed is 2 here but 1 there")
    assert lab.summary() == finished
    lab.launch("simulate", file, *arguments).ends()
    for field in ("model_sha256", "test_loss", "train_loss", "seconds"):
        assert lab.summary()[field] == finished[field]
    os.truncate(max(lab.out.glob("nodes/all/checkpoints/*")), 500)
    again = lab.launch("simulate", file, *arguments).ends()
    assert "is damaged" in again.stderr
    assert "resuming from step 15" in again.stderr
    assert lab.summary()["model_sha256"] == finished["model_sha256"]


def test_checkpoints_are_not_lost_to_a_slip(lab):
    file = ROOT / "examples/regression.toml"
    run = lab.launch("run", file, *sets(run={"steps": 10**9, "eval_every": 200}))
    lab.wait_for_progress()
    os.kill(run.pid, signal.SIGTERM)
    run.ends(130)
    length = sets(run={"steps": lab.summary()["steps"] + 10})
    with (lab.out / "metrics.jsonl").open("a") as torn:
        torn.write('{"step":')
    renamed = lab.launch("run", file, "--resume", *length, *sets(node={"0.name": "other"}))
    renamed.fails(2, "nodes/hub", "rename")
    lab.launch("run", file).ends()
    lab.out /= "previous/1"
    resumed = lab.launch("run", file, "--resume", *length).ends()
    assert "resuming from" in resumed.stderr
    assert "the run now ends at" in resumed.stderr
    assert lab.step() == lab.summary()["steps"]


def test_stored_fragments_under_way_resume(lab):
    stored = FIXTURE.with_name("streaming_format_1")
    shutil.copytree(stored / "out", lab.out)
    assert "resuming from" in lab.launch("run", stored / "cluster.toml", "--resume").ends().stderr
    resumed = load_file(lab.out / "model.safetensors")
    lab.train(stored / "cluster.toml")
    for name, values in load_file(lab.out / "model.safetensors").items():
        assert resumed[name] == pytest.approx(values, abs=1e-6)


def test_streaming_cannot_be_turned_off_on_resuming(lab):
    stored = FIXTURE.with_name("streaming_format_1")
    shutil.copytree(stored / "out", lab.out)
    run = lab.launch("run", stored / "cluster.toml", "--resume", "--set", "streaming=")
    run.fails(2, "[streaming]")


def test_a_checkpoint_of_format_1_resumes(lab):
    (stored,) = FIXTURE.glob("*.safetensors")
    assert load_file(stored)["step"] == [10]
    (lab.out / "nodes/all/checkpoints").mkdir(parents=True)
    shutil.copy(stored, lab.out / "nodes/all/checkpoints")
    run = lab.launch("run", FIXTURE / "cluster.toml", "--resume").ends()
    assert "resuming from step 10" in run.stderr
    resumed = load_file(lab.out / "model.safetensors")
    lab.train(FIXTURE / "cluster.toml")
    for name, values in load_file(lab.out / "model.safetensors").items():
        assert resumed[name] == pytest.approx(values, abs=1e-6)
