"""What the command does with GPUs that work and GPUs that do not, on the mock."""

import pytest
from conftest import STARLING

MOCK = STARLING.parents[1] / "mock"
pytestmark = pytest.mark.skipif(not any(MOCK.glob("*.so")), reason="the mock GPU is not built")

SYNTHETIC = """
run.steps = 10
model = {kind = "synthetic", parameters = 300}
node = [{name = "hub", servers = 1, address = "127.0.0.1:1"}, {name = "w", workers = 1}]
"""


def run_on(gpus, lab, file, *arguments):
    environment = {"LD_LIBRARY_PATH": str(MOCK), "STARLING_MOCK_GPUS": gpus}
    return lab.launch("run", file, "--overwrite", *arguments, env=environment)


def devices(lab):
    return [(own["device"], own.get("device_reason")) for own in lab.summary()["actors"].values()]


def test_the_summary_has_the_device_of_another_process(lab):
    file = lab.file(SYNTHETIC)
    run_on("", lab, file).ends()
    on_the_cpu = lab.summary()["model_sha256"]
    run_on("ok,ok", lab, file, "--processes", "--set", "node.1.device=cuda:1").ends()
    assert devices(lab) == [("cuda:0", None), ("cuda:1", None)]
    assert lab.summary()["model_sha256"] == on_the_cpu


@pytest.mark.parametrize("state", ["no_image", "no_memory", "wrong_results"])
def test_a_gpu_that_fails_its_trial_is_passed_over_unless_it_is_asked_for(lab, state):
    file = lab.file(SYNTHETIC)
    log = run_on(state, lab, file).ends().stderr
    for device, reason in devices(lab):
        assert device == "cpu"
        assert reason.startswith("Starling's kernels cannot use cuda:0: ")
        assert f"on the CPU, since {reason}" in log
    run_on(state, lab, file, "--set", "node.1.device=cuda").fails(2, "node.1.device", reason)


def test_a_built_in_model_trains_where_only_the_kernels_see_a_gpu(lab):
    environment = {"LD_LIBRARY_PATH": str(MOCK), "CUDA_VISIBLE_DEVICES": ""}
    lab.launch("run", lab.small_cluster(), "--set", "run.steps=10", env=environment).ends()
    assert {(device, reason[:19]) for device, reason in devices(lab)} == {
        ("cpu", "PyTorch cannot use ")
    }
