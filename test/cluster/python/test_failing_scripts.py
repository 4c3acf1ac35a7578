"""How a script's end decides that of its run."""

import sys

import pytest
from conftest import always
from crew import join, mlp

SCRIPT = """
import os, signal, sys
import torch
import starling

def slip(moment):
    if (os.environ["STARLING_NODE"], moment) == (sys.argv[1], sys.argv[2]):
        exec(sys.argv[3])

model = torch.nn.Linear(2, 1)
with starling.join(None, model) as worker:
    while worker.running:
        slip(str(worker.steps))
        model(torch.ones(2)).square().backward()
        worker.step()
slip("afterwards")
"""

SLIPS = {
    "raises": ("n1", "5", "raise KeyError", "n1 exited with status 1"),
    "afterwards": ("n0", "afterwards", "sys.exit(7)", "n0 exited with status 7"),
    "crashes": ("n1", "5", "os.abort()", "n1 was killed by SIGABRT"),
    "beside the server": ("n0", "5", "raise KeyError", "KeyError"),
}


def run(lab, file, *slip):
    (lab.folder / "train.py").write_text(SCRIPT)
    return lab.start("run", file, "--", sys.executable, "train.py", *slip)


@pytest.mark.parametrize("name", always(["raises", "afterwards"], SLIPS))
def test_a_script_that_fails_fails_the_run(crew, lab, name):
    node, moment, statement, cause = SLIPS[name]
    steps = 20 if moment == "afterwards" else 10**9
    run(lab, crew.file(steps), node, moment, statement).fails(1, cause)
    assert lab.summary()["status"] == "failed"
    assert cause in lab.summary()["error"]
    assert (lab.out / "model.safetensors").exists()


@pytest.mark.parametrize("name", always(["SIGKILL"], ["SIGKILL", "SIGTERM"]))
def test_a_script_that_is_killed_is_a_loss_that_the_run_survives(crew, lab, name):
    ended = run(lab, crew.file(20), "n1", "5", f"signal.raise_signal(signal.{name})").ends()
    assert (lab.summary()["status"], lab.summary()["steps"]) == ("finished", 20)
    assert "worker-1" in ended.stdout


BARE = """
import signal, starling, torch
model = torch.nn.Linear(2, 1)
worker = starling.join("cluster.toml", model, node="n0")
while worker.steps < 5:
    model(torch.ones(2)).square().backward()
    worker.step()
signal.raise_signal(signal.SIGTERM)
"""


def test_sigterm_is_no_finish_for_a_script_without_a_with_block(crew, lab):
    crew.file(1000, workers=1)
    lab.start("-c", BARE, program=sys.executable).ends(143)
    assert lab.summary()["status"] == "interrupted"


def idles(rank):
    with join(rank, mlp()):
        pass


@pytest.mark.parametrize("layout", [{}, {"peers": 2}], ids=["server", "peers"])
def test_a_run_that_took_no_step_has_failed(crew, lab, layout):
    crew.file(20, **layout)
    jobs = [crew.start(idles, rank) for rank in range(2)]
    assert "took no step" in jobs[0].ends(1).log
    assert lab.summary()["status"] == "failed"
