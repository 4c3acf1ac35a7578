"""`starling simulate`, and fault plans in every mode."""

import json
import os

import pytest
from conftest import ROOT, free_port, sets

FLAKY = ROOT / "examples/flaky.toml"
THIRTY = ROOT / "examples/thirty_workers.toml"

EVERY_FAULT = """
run = { steps = 300, threads = 1, checkpoint_every = 20 }
model.kind = "linear"
data = { kind = "regression", batch = 8 }
optimizer.lr = 0.001
protocol.kind = "sync"
network.timeout = "3s"
node = [{ name = "hub", servers = 1 }, { name = "edge", count = 2, workers = 1 }]
fault = [
  { kind = "crash", targets = ["worker-0"], at_step = 20, duration = "100ms" },
  { kind = "freeze", targets = ["edge-1"], at_step = 40, duration = "100ms" },
  { kind = "slow", targets = ["worker-1"], factor = 2 },
  { kind = "drop", at_step = 60, duration = "10ms", probability = 0.2 },
  { kind = "duplicate", probability = 0.1 },
  { kind = "delay", targets = ["hub"], at_step = 80, duration = "50ms", delay = "2ms" },
  { kind = "bandwidth", targets = ["edge"], at_step = 100, duration = "50ms", rate = "1Mbit" },
  { kind = "partition", targets = ["worker-0"], at_step = 120, duration = "100ms" },
  { kind = "crash", targets = ["server-0"], at_step = 150, duration = "100ms" },
]
"""
KINDS = {"crash", "freeze", "slow", "drop", "duplicate", "delay", "bandwidth", "partition"}


def test_one_plan_works_in_every_mode_and_changes_no_bit(lab):
    file = lab.file(EVERY_FAULT)
    calm = lab.train(file, "--set", "fault=")["model_sha256"]
    assert lab.train(file, "--set", "fault=", command="simulate")["model_sha256"] == calm
    for command, *flags in (["simulate"], ["run"], ["run", "--processes"]):
        summary = lab.train(file, *flags, command=command)
        assert summary["model_sha256"] == calm
        assert summary["rejected"]["duplicate"] > 0
        assert {kind for kind, _ in lab.events()} >= KINDS
    arguments = ["--overwrite", *sets(node={"0.address": f"127.0.0.1:{free_port()}"})]
    for node in [lab.node(file, name, *arguments) for name in ("hub", "edge-0", "edge-1")]:
        node.ends()
    assert lab.summary()["model_sha256"] == calm
    assert '"partition"' in (lab.out / "nodes/edge-0/metrics.jsonl").read_text()


def test_a_delay_does_not_swallow_the_farewells(lab):
    plan = ["--set", "fault=[{kind='delay', targets=['edge'], delay='50ms'}]"]
    summary = lab.train(lab.file(EVERY_FAULT), "--processes", *plan, *sets(run={"steps": 3}))
    assert {actor["state"] for actor in summary["actors"].values()} == {"finished"}


def test_a_planned_crash_for_good_is_no_failure(lab):
    file = lab.file(EVERY_FAULT)
    plan = ["--set", "fault=[{kind='crash', targets=['edge-0'], at_step=10}]"]
    summary = lab.train(file, "--processes", *plan)
    assert (summary["steps"], summary["actors"]["worker-0"]["state"]) == (300, "lost")


def test_a_simulation_replays_on_any_number_of_cores(lab):
    def hashes(*arguments, **options):
        lab.launch("simulate", FLAKY, "--overwrite", *arguments, **options).ends()
        return lab.summary()["trace_sha256"], lab.summary()["model_sha256"]

    first = hashes()
    metrics = lab.metrics()
    assert hashes(prefix=["taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))]) == first
    assert lab.metrics() == metrics
    assert not set(hashes(*sets(run={"seed": 2}))) & set(first)


def test_with_thirty_workers_a_fixed_step_fails_and_sa_asgd_does_not(lab):
    damped = lab.train(THIRTY, command="simulate")
    assert damped["steps"] == 4650
    assert damped["staleness"]["mean"] == pytest.approx(29, abs=1)
    assert damped["test_accuracy"] >= 0.78
    lab.launch("simulate", THIRTY, "--overwrite", *sets(staleness={"rule": "none"})).popen.wait()
    fixed = lab.summary()
    assert "diverged" in fixed.get("error", "") or fixed["test_accuracy"] <= 0.6


def test_the_push_log_agrees_with_the_summary(lab):
    summary = lab.train(
        lab.file(EVERY_FAULT),
        *sets(
            simulation={"log_pushes": True}, protocol={"kind": "async"}, fault={"8.kind": "freeze"}
        ),
        command="simulate",
    )
    pushes = [json.loads(line) for line in (lab.out / "pushes.jsonl").read_text().splitlines()]
    accepted = [push["staleness"] for push in pushes if push["verdict"] == "accepted"]
    assert len(accepted) == 300
    assert sum(accepted) / 300 == pytest.approx(summary["staleness"]["mean"])
    assert len(pushes) - 300 == sum(summary["rejected"].values())


def test_a_fault_that_never_begins_is_reported(lab):
    file = lab.file(EVERY_FAULT)
    assert "was over before" not in lab.launch("simulate", file).ends().stderr
    late = sets(fault={"1.at_step": None, "1.at": "1h"})
    run = lab.launch("simulate", file, "--overwrite", *late).ends()
    assert "was over before the planned freeze of worker-1" in run.stderr


def test_check_warns_of_a_plan_that_is_not_tolerated(lab):
    file = lab.file(EVERY_FAULT)
    assert not lab.start("check", file).ends().stderr
    check = lab.start("check", file, *sets(fault={"8.duration": None})).ends()
    assert "more than the cluster tolerates" in check.stderr


@pytest.mark.parametrize("command", ["simulate", "run"])
def test_a_server_that_crashes_for_good_fails_the_run(lab, command):
    run = lab.launch(command, lab.file(EVERY_FAULT), *sets(fault={"8.duration": None}))
    run.fails(1, "server-0 is gone for good")
    assert lab.summary()["status"] == "failed"
