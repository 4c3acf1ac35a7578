"""The command needs PyTorch only for built-in models, and says so if that does not fit."""

import subprocess

import pytest
from conftest import STARLING, sets

SYNTHETIC = """
run.steps = 20
model = {kind = "synthetic", parameters = 100}
node = [{name = "hub", servers = 1, address = "127.0.0.1:1"}, {name = "w", workers = 2}]
"""


def test_the_command_does_not_link_libtorch():
    linked = subprocess.run(["ldd", STARLING], capture_output=True, text=True, check=True).stdout
    assert "libstarling_core" in linked
    assert "libtorch" not in linked


@pytest.mark.parametrize("mode", [[], ["--processes"]])
def test_a_run_without_a_built_in_model_needs_no_pytorch(lab, mode):
    file = lab.file(SYNTHETIC)
    lab.launch("run", file, *mode, *sets(run={"threads": 1}), env={"STARLING_TORCH": ""}).ends()
    assert [own["device"] for own in lab.summary()["actors"].values()] == ["cpu"] * 3


def test_a_built_in_model_names_the_pytorch_that_it_needs(lab):
    (other := lab.folder / "torch").mkdir()
    (other / "version.py").write_text(
        "from typing import Optional\n__version__ = '2.6.0.dev1+cu124'\n"
    )
    for folder, found in ((other, f"{other} is 2.6.0;"), ("", "there is none here")):
        run = lab.launch("run", lab.small_cluster(), env={"STARLING_TORCH": str(folder)})
        run.fails(2, "need PyTorch 2.", found, "pip install torch==")
    assert not lab.out.exists()
