"""A checkpoint from before a default changed resumes, by the step that CHANGELOG.md gives."""

import shutil

import pytest
from conftest import ROOT

FIXTURE = ROOT / "test/fixtures/old_defaults"

# The keys of the old run, the upgrade step, and the test loss at which the old release
# ends when it resumes that checkpoint.
CASES = {
    "protocol": ([], ["protocol.kind=async", "staleness.compensate_momentum=false"], 2.8415003),
    "rule": (["aggregation.byzantine=1"], ["aggregation.rule=mean"], 0.7647547),
    "byzantine": (
        ["aggregation.rule=centered_clipping"],
        ["aggregation.byzantine=0", "aggregation.tau=100"],
        1.0011640,
    ),
}


@pytest.mark.parametrize("key", CASES)
def test_an_old_checkpoint_resumes_with_the_old_default(lab, key):
    old, step, loss = CASES[key]
    shutil.copytree(FIXTURE / key, lab.out / "nodes/all/checkpoints")

    def resume(assignments):
        words = [f"--set={text}" for text in assignments]
        return lab.launch("simulate", FIXTURE / "cluster.toml", "--resume", *words)

    resume(old).fails(2, "cannot resume", "make it as it is there")
    assert "resuming from step 10" in resume(old + step).ends().stderr
    assert lab.summary()["steps"] == 20
    assert lab.summary()["test_loss"] == pytest.approx(loss)
