"""Several servers, of which the primary goes away."""

import os
import re
import signal

import pytest
from conftest import ROOT, Lab, always, free_port, paced, sets

EXAMPLE = ROOT / "examples/failover.toml"


def cluster(lab):
    return lab.file(f"""
        run = {{ steps = 1000, eval_every = 60, checkpoint_every = 120, threads = 1 }}
        model.kind = "linear"
        data = {{ kind = "regression", batch = 8 }}
        optimizer = {{ kind = "adamw", lr = 1e-4 }}
        worker.momentum = 0.9
        protocol.kind = "sync"
        network.timeout = "3s"
        fault = [{paced("edge")}]
        node = [
          {{ name = "a", servers = 1, address = "127.0.0.1:{free_port()}" }},
          {{ name = "b", servers = 1, workers = 1, address = "127.0.0.1:{free_port()}" }},
          {{ name = "edge", workers = 1 }},
        ]
    """)


@pytest.fixture(scope="module")
def unbroken_hash(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("unbroken"))
    return lab.train(cluster(lab), "--set", "fault=", command="simulate")["model_sha256"]


@pytest.mark.parametrize(
    ("blow", "code"), [(signal.SIGKILL, -signal.SIGKILL), (signal.SIGTERM, 130)], ids=str
)
def test_a_backup_takes_over_and_the_old_primary_rejoins(lab, unbroken_hash, blow, code):
    file = cluster(lab)
    first, *others = [lab.node(file, name) for name in ("a", "b", "edge")]
    lab.wait_for_progress()
    os.kill(first.pid, blow)
    first.ends(code)
    lab.wait_for_event("took_over", "server-1")
    # While the only worker elsewhere stands still, the run cannot end before the new process joins.
    os.kill(others[1].pid, signal.SIGSTOP)
    second = lab.node(file, "a")
    second.says("listens")
    os.kill(others[1].pid, signal.SIGCONT)
    for node in (*others, second):
        node.ends()
    summary = lab.summary()
    assert (summary["status"], summary["actors"]["server-1"]["steps"]) == ("finished", 1000)
    assert summary["actors"]["server-0"]["state"] == "finished"
    assert not (lab.out / "previous").exists()
    times = [line["seconds"] for line in lab.metrics() if "lr" in line]
    assert times == sorted(times)
    if ("lost", "worker-1") not in lab.events():
        assert summary["model_sha256"] == unbroken_hash


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP], ids=lambda blow: blow.name)
def test_processes_outlive_their_primary(lab, unbroken_hash, blow):
    file = cluster(lab)
    run = lab.launch("run", file, "--processes")
    lab.wait_for_progress()
    os.kill(run.child("a"), blow)
    run.ends()
    assert (lab.out / "model.safetensors").exists()
    assert lab.summary()["model_sha256"] == unbroken_hash


def test_processes_fail_when_all_servers_are_killed(lab):
    run = lab.launch("run", cluster(lab), "--processes")
    lab.wait_for_progress()
    for pid in [run.child("a"), run.child("b")]:
        os.kill(pid, signal.SIGKILL)
    run.fails(1, "SIGKILL", "without a server")
    assert lab.summary()["status"] == "failed"


@pytest.mark.parametrize("flags", [[], ["--processes"]], ids=["one process", "processes"])
def test_a_run_resumes_from_whichever_server_is_furthest(lab, unbroken_hash, flags):
    file = cluster(lab)
    plan = ["--set", "fault=[{kind='crash', targets=['a'], at_step=170}]"]
    lab.train(file, *flags, *plan, *sets(run={"steps": 500}))
    lab.launch("run", file, "--resume", *flags, "--set", "fault=").ends()
    steps = [line["step"] for line in lab.metrics() if "lr" in line]
    assert steps == sorted(steps)
    assert lab.summary()["model_sha256"] == unbroken_hash


@pytest.mark.parametrize("flags", [[], ["--processes"]], ids=["one process", "processes"])
def test_ctrl_c_stops_every_server(lab, flags):
    run = lab.launch("run", cluster(lab), *flags, *sets(run={"steps": 10**9}))
    lab.wait_for_progress()
    os.kill(run.pid, signal.SIGINT)
    run.ends(130)
    assert lab.summary()["status"] == "interrupted"
    assert (lab.out / "model.safetensors").exists()


def test_a_backup_with_other_settings_is_refused_and_the_run_goes_on(lab):
    file = cluster(lab)
    arguments = sets(protocol={"min_workers": 1})
    nodes = [lab.node(file, name, *arguments) for name in ("a", "edge")]
    lab.wait_for_progress()
    os.kill(nodes[1].pid, signal.SIGSTOP)
    lab.node(file, "b", *arguments, *sets(run={"seed": 2})).fails(1, "run.seed is 1 on a")
    os.kill(nodes[1].pid, signal.SIGCONT)
    for node in nodes:
        node.ends()
    assert lab.summary()["status"] == "finished"


def test_a_requeued_primary_does_not_undo_the_finished_run(lab):
    file = cluster(lab)
    first, *others = [lab.node(file, name, "--resume") for name in ("a", "b", "edge")]
    lab.wait_for_progress()
    first.kill()
    for node in others:
        node.ends()
    finished = lab.summary()
    lab.node(file, "a", "--resume").ends()
    for field in ("status", "steps", "model_sha256"):
        assert lab.summary()[field] == finished[field]


def test_a_primary_that_is_restarted_wrongly_harms_nobody(lab):
    file = cluster(lab)
    endless = sets(run={"steps": 10**9})
    first, second, edge = [lab.node(file, name, *endless) for name in ("a", "b", "edge")]
    lab.wait_for_progress()
    os.kill(first.pid, signal.SIGTERM)
    first.ends(130)
    assert not (lab.out / "summary.json").exists()
    lab.start("node", file, "--name", "a", "--out", "elsewhere")
    for node in (second, edge):
        node.says("cannot join node a")
    lab.wait_for_progress()
    os.kill(second.pid, signal.SIGINT)
    second.ends(130)
    edge.ends(130)
    assert lab.summary()["actors"]["server-1"]["steps"] >= lab.step()


def test_a_server_that_outlives_its_run_hides_no_result(lab):
    file = cluster(lab)
    first, frozen, edge = [lab.node(file, name) for name in ("a", "b", "edge")]
    lab.wait_for_progress()
    os.kill(frozen.pid, signal.SIGSTOP)
    first.ends()
    edge.ends()
    finished = lab.summary()
    lab.node(file, "a", "--overwrite").fails(2, "still running")
    os.kill(frozen.pid, signal.SIGCONT)
    frozen.ends()
    assert lab.summary() == finished


def test_an_interruption_before_the_takeover_leaves_the_backups_model(lab):
    slow = sets(run={"steps": 10**9}, network={"timeout": "1min"})
    run = lab.launch("run", cluster(lab), "--processes", *slow)
    lab.wait_for_progress()
    os.kill(run.child("a"), signal.SIGKILL)
    os.kill(run.pid, signal.SIGINT)
    run.ends(130)
    assert lab.summary()["steps"] > 0
    assert (lab.out / "model.safetensors").exists()


SLOW_BACKUP = """
    run = { steps = 600, checkpoint_every = 50 }
    model = { kind = "synthetic", parameters = 1000 }
    optimizer.kind = "adamw"
    protocol.kind = "sync"
    simulation.step_time = "100ms"
    node = [
      { name = "a", servers = 1 },
      { name = "b", servers = 1 },
      { name = "edge", count = 2, workers = 1 },
    ]
"""


def takeover_step(lab):
    return next(
        int(re.findall(r"at step (\d+)", line["text"])[0])
        for line in lab.metrics()
        if line.get("event") == "took_over"
    )


@pytest.mark.parametrize("kind", always(["crash"], ["crash", "freeze", "partition"]))
def test_a_backup_that_lags_takes_over_from_the_primarys_checkpoint(lab, kind):
    file = lab.file(SLOW_BACKUP)
    slow = "{kind='bandwidth', targets=['b'], rate='1kbit', duration='60s'}"
    blow = f"{{kind='{kind}', targets=['a'], at_step=520}}"
    summary = lab.train(file, "--set", f"fault=[{slow}, {blow}]", command="simulate")
    assert takeover_step(lab) == 500
    assert summary["model_sha256"] == lab.train(file, command="simulate")["model_sha256"]


def test_a_backup_without_a_replica_takes_over_although_a_worker_is_gone(lab):
    faults = [
        "{kind='bandwidth', targets=['b'], rate='10kbit', duration='20s'}",
        "{kind='crash', targets=['a', 'edge-1'], at_step=70}",
    ]
    large = sets(model={"parameters": 100_000}, run={"steps": 80})
    plan = f"fault=[{', '.join(faults)}]"
    lab.train(lab.file(SLOW_BACKUP), *large, "--set", plan, command="simulate")
    assert takeover_step(lab) == 50


def test_a_backup_that_lags_waits_for_the_last_checkpoint_of_a_primary_that_leaves(lab):
    file = cluster(lab)
    slow = "fault=[{kind='bandwidth', targets=['server-1'], rate='100kbit', at_step=1}]"
    keys = ["--set", slow, *sets(network={"timeout": "2s"}, data={"features": 20_000})]
    keys += sets(run={"steps": 10**9, "checkpoint_every": 10**9})
    first, *_ = [lab.node(file, name, *keys) for name in ("a", "b", "edge")]
    first.says("too slow to keep up")
    os.kill(first.pid, signal.SIGTERM)
    first.ends(130)
    lab.wait_for_event("took_over", "server-1")
    (saved,) = (lab.out / "nodes/a/checkpoints").glob("step-*")
    assert takeover_step(lab) == int(re.findall(r"\d+", saved.name)[0])


def test_the_example_survives_its_primary(lab):
    summary = lab.train(EXAMPLE, command="simulate")
    assert ("took_over", "server-1") in lab.events()
    assert summary["test_accuracy"] > 0.835
