"""Scripts that gossip under `starling run` leave one model when the run is stopped."""

import signal
import sys

import torch
from safetensors.torch import load_file

SCRIPT = """
import starling, torch

model = torch.nn.Linear(1, 1, bias=False)
with starling.join("cluster.toml", model) as worker:
    while worker.running:
        loss = (model.weight - worker.rank).square().sum()
        loss.backward()
        worker.step(loss)
"""


def test_ctrl_c_saves_the_mean_of_the_scripts_models(crew, lab):
    apart = "[gossip]\nalgorithm = 'dpsgd'\nenabled = false\n[optimizer]\nlr = 0.25"
    file = crew.file(10**9, apart, peers=2, run="eval_every = 100")
    run = lab.launch("run", file, "--", sys.executable, "-c", SCRIPT)
    lab.wait_for_progress()
    lab.wait_for_progress()
    run.popen.send_signal(signal.SIGINT)
    run.ends(130)
    assert lab.summary()["merged_peers"] == 2
    saved = load_file(lab.out / "model.safetensors")["weight"]
    torch.testing.assert_close(saved, torch.tensor([[0.5]]))
