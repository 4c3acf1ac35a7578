"""Peers reach their reference accuracy without a server, and outlive any one of themselves."""

import os
import signal

import pytest
from conftest import ENDLESS, ROOT, always, free_port, full, sets

GOSSIP = ROOT / "examples/gossip.toml"
IID = "data={batch=32}"
RING = "gossip={algorithm='dpsgd', topology='ring'}"
LIAR = "fault=[{kind='attack', targets=['peer-7'], attack='reverse'}]"
CHOCO = ["gossip={algorithm='choco', topology='ring'}", "compression.kind=local_topk"]
CLIPPED = "gossip={algorithm='clipped_gossip', topology='complete', clip_radius=0.03}"
LEARN = [
    "run.steps=500",
    "data={batch=25}",
    "optimizer.schedule=constant",
    "worker={momentum=0.9, dampening=0.9}",
    "gossip.algorithm=learn",
    "aggregation={rule='trimmed_mean', pre=['nnm'], byzantine=1}",
    "node.0.count=7",
    "fault=[{kind='attack', targets=['peer-6'], attack='reverse'}]",
]

SMALL = """
run = { steps = 300, threads = 1, checkpoint_every = 50 }
model.kind = "linear"
data = { kind = "regression", batch = 8 }
optimizer = { lr = 0.001, momentum = 0.5 }
gossip.algorithm = "sgp"
network.timeout = "3s"
node = [{ name = "a", peers = 2 }, { name = "b", peers = 1 }, { name = "c", peers = 1 }]
"""

LAGGARD = """
run.steps = 300
model.hidden = [32]
data.batch = 32
optimizer = { lr = 0.1, schedule = "cosine" }
gossip.algorithm = "sgp"
simulation.step_time = "1s"
node = [{ name = "p", count = 4, peers = 1 }]
fault = [{ kind = "slow", targets = ["p-3"], factor = 1000 }]
"""
THAW = """
run = { steps = 600, eval_every = 100 }
model.hidden = [32, 32]
data.batch = 32
optimizer = { lr = 0.1, schedule = "cosine" }
gossip.algorithm = "sgp"
simulation = { step_time = "1s", jitter = 0 }
node = [{ name = "n", count = 2, peers = 1 }]
fault = [{ kind = "freeze", targets = ["peer-1"], at_step = 1, duration = "560s" }]
"""
SLOW_LINK = """
run.steps = 300
model.hidden = [32]
data = { batch = 32, split = "dirichlet", alpha = 0.05 }
optimizer.lr = 0.05
simulation = { step_time = "1s", bandwidth = "60.6kbit" }
node = [{ name = "p", count = 4, peers = 1 }]
"""


def as_options(assignments):
    return [f"--set={text}" for text in assignments]


def simulate(lab, *assignments):
    return lab.train(GOSSIP, *as_options(assignments), command="simulate")


def worst(summary, *liars):
    peers = [peer for name, peer in summary["actors"].items() if name not in liars]
    return 100 * min(peer["test_accuracy"] for peer in peers if peer["state"] == "finished")


def total(summary, field):
    return sum(peer.get(field) or 0 for peer in summary["actors"].values())


RUNS = {
    "dpsgd": (80, RING),
    "sgp": (80, "gossip.algorithm=sgp"),
    "adpsgd": (79,),
    "choco, 10%": (78.5, *CHOCO, "compression.k=0.1"),
    "choco, 1%": (69, *CHOCO, "compression.k=0.01"),
    "clipped": (73, CLIPPED, LIAR),
    "clipped, iid": (81, CLIPPED, LIAR, IID, "gossip.topology=ring"),
    "clipped, adaptive": (81.5, CLIPPED, LIAR, IID, "gossip.clip_radius=adaptive"),
    "clipped, default": (75.5, CLIPPED, LIAR, "gossip.clip_radius="),
    "learn": (81.5, *LEARN),
}


@pytest.mark.parametrize("name", always(["sgp", "clipped"], RUNS))
def test_the_worst_honest_peer_is_accurate(lab, name):
    percent, *assignments = RUNS[name]
    summary = simulate(lab, *assignments)
    accuracy = worst(summary, "peer-6" if name == "learn" else "peer-7" * (LIAR in assignments))
    print(f"\n{name}: model {100 * summary['test_accuracy']:.1f}%, worst peer {accuracy:.1f}%")
    assert min(accuracy, 100 * summary["test_accuracy"]) >= percent
    assert total(summary, "exchanges") >= 0.2 * total(summary, "steps")


def test_without_mixing_the_peers_fail_and_drift_apart(lab):
    summary = simulate(lab, "gossip.enabled=false")
    assert worst(summary) <= 45
    assert total(summary, "exchanges") == 0
    distances = [line["consensus_distance"] for line in lab.metrics() if "examples" in line]
    assert len(distances) == 10
    assert distances == sorted(distances)
    assert distances[-1] == summary["consensus_distance"]


def test_a_slow_peer_holds_up_nobody(lab):
    slow = "fault=[{kind='slow', targets=['site-7'], factor=10}]"
    gossip = simulate(lab, IID, slow)
    nodes = "node=[{name='hub', servers=1}, {name='site', count=8, workers=1}]"
    sync = simulate(lab, IID, slow, "gossip=", "protocol.kind=sync", nodes)
    print(f"\n{[(run['seconds'], run['test_accuracy']) for run in (gossip, sync)]}")
    assert 4 * gossip["seconds"] <= sync["seconds"]
    assert gossip["test_accuracy"] >= sync["test_accuracy"] - 0.01


def percent_of(lab, text, *assignments):
    keys = as_options(["run.eval_every=1000", *assignments])
    summary = lab.train(lab.file(text), *keys, command="simulate")
    return 100 * summary["test_accuracy"]


@pytest.mark.parametrize(("text", "right"), [(LAGGARD, 81.7), (THAW, 81.9)], ids=["lag", "thaw"])
def test_a_peer_that_is_far_behind_does_not_spoil_the_model(lab, text, right):
    assert percent_of(lab, text) == pytest.approx(right, abs=1.5)


ONE_WAY = "gossip={algorithm='sgp', topology='ring', peers_per_step=1}"
TOP_K = ["gossip.algorithm=choco", "compression={kind='local_topk', k=0.1}"]
MEDIAN = ["gossip.algorithm=learn", "aggregation={rule='median', byzantine=1}"]
LAGGARDS = {
    "one-way ring": [ONE_WAY],
    "the collector of two": ["gossip.algorithm=dpsgd", "node.0.count=2", "fault.0.targets=['p-0']"],
    "overlap, 30 times": ["gossip.overlap=true", "node.0.count=5", "fault.0.factor=30"],
    "adpsgd": ["gossip.algorithm=adpsgd", "fault.0.factor=100"],
    "choco": TOP_K,
    "clipped_gossip": ["gossip.algorithm=clipped_gossip"],
    "learn": [*MEDIAN, "fault.0.targets=['p-0']"],
}


@pytest.mark.parametrize("name", always(list(LAGGARDS)[:3], LAGGARDS))
def test_a_laggard_is_no_worse_than_a_dead_peer(lab, name):
    keys = LAGGARDS[name]
    dead = ["fault.0.kind=crash", "fault.0.factor=", "fault.0.at_step=1"]
    assert percent_of(lab, LAGGARD, *keys) >= percent_of(lab, LAGGARD, *keys, *dead) - 1.5


@pytest.mark.parametrize("step", always([3], [0, 3, 200]))
def test_a_dead_partner_does_not_stop_the_others_from_mixing(lab, step):
    """The run is shorter than the time that it takes to declare that peer lost."""
    keys = ["gossip=", "simulation=", "run.steps=500", "optimizer={lr=0.05, momentum=0.9}"]
    dead = [f"fault=[{{kind='crash', targets=['p-3'], at_step={step}}}]"]
    noticed = percent_of(lab, LAGGARD, *keys, *dead, "network.timeout=200ms")
    assert percent_of(lab, LAGGARD, *keys, *dead) >= noticed - 1.5 > 80


SHORT = ["run.steps=300", "fault.0.duration=280s"]
THAWS = {
    "the collector": [*SHORT, "gossip.algorithm=dpsgd", "fault.0.targets=['peer-0']"],
    "choco": [*SHORT, *TOP_K],
    "three in a row": [*SHORT, ONE_WAY, "node.0.count=5", "fault.0.targets=['n-0', 'n-1', 'n-2']"],
    "a partition": [*SHORT, "node.0.count=3", "fault.0.kind=partition"],
    "adpsgd": ["gossip.algorithm=adpsgd", "fault.0.duration=1150s"],
    "clipped_gossip": ["gossip.algorithm=clipped_gossip", "node.0.count=3"],
    "learn": [*MEDIAN, "node.0.count=4"],
}


@pytest.mark.parametrize("name", always(list(THAWS)[:3], THAWS))
def test_a_peer_that_thaws_is_no_worse_than_one_that_restarts(lab, name):
    control = percent_of(lab, THAW, *THAWS[name], "fault.0.kind=crash")
    assert percent_of(lab, THAW, *THAWS[name]) >= control - 1.5
    assert "copied" in [event for event, _ in lab.events()]


def test_choco_copies_a_model_between_its_push_and_its_mixing(lab):
    nodes = [
        "node=[{name='big', count=4, peers=1}, {name='pair', peers=2}]",
        "node.1.simulation={step_time='600ms'}",
    ]
    cut = "fault=[{kind='partition', targets=['pair'], at_step=10, duration='170s'}]"
    assert percent_of(lab, LAGGARD, *TOP_K, *nodes, cut) >= 80
    assert "copied" in [event for event, _ in lab.events()]


@pytest.mark.parametrize(("lr", "best_radius"), [(0.01, 0.01), pytest.param(0.3, 0.09, marks=full)])
def test_the_default_radius_is_as_good_as_a_tuned_one(lab, lr, best_radius):
    keys = [
        "gossip={algorithm='clipped_gossip', topology='complete'}",
        "data={batch=32, split='dirichlet', alpha=0.3}",
        "fault=[{kind='attack', targets=['peer-4'], attack='reverse'}]",
        "node.0.count=5",
        f"optimizer.lr={lr}",
    ]
    tuned = percent_of(lab, LAGGARD, *keys, f"gossip.clip_radius={best_radius}")
    assert percent_of(lab, LAGGARD, *keys) >= tuned - 1.5


def test_peers_that_never_mix_fail_and_save_a_model(lab):
    keys = as_options(["run.steps=40", "simulation.bandwidth=8kbit", "run.eval_every=1000"])
    cut_off = "--set=fault=[{kind='partition', targets=['peer-1'], at_step=0}]"
    run = lab.launch("simulate", lab.file(SLOW_LINK), *keys, "--set=node.0.count=2", cut_off)
    run.fails(1, "never mixed", "reach each other")
    assert lab.summary()["status"] == "failed"
    assert (lab.out / "model.safetensors").exists()


@pytest.mark.parametrize("algorithm", always(["adpsgd"], ["adpsgd", "sgp", "dpsgd"]))
def test_peers_mix_though_a_model_takes_longer_than_the_timeout_to_send(lab, algorithm):
    summary = lab.train(
        lab.file(SLOW_LINK), f"--set=gossip.algorithm={algorithm}", command="simulate"
    )
    assert summary["merged_peers"] == 4
    assert all(peer["exchanges"] > 0 for peer in summary["actors"].values())
    assert 100 * summary["test_accuracy"] > 57


def test_a_liar_is_outvoted_on_a_slow_link_as_on_a_fast_one(lab):
    liar = "fault=[{kind='attack', targets=['peer-3'], attack='random'}]"
    keys = ["run={steps=60, eval_every=60, seed=2}", IID, "optimizer.lr=0.1", *MEDIAN, liar]
    fast = percent_of(lab, SLOW_LINK, *keys, "simulation.bandwidth=1Gbit")
    assert percent_of(lab, SLOW_LINK, *keys) > max(60, fast - 5)
    assert lab.summary()["merged_peers"] == 4


@pytest.mark.parametrize("algorithm", always(["dpsgd"], ["adpsgd", "dpsgd"]))
def test_a_ring_of_processes_goes_on_after_peer_0_is_killed(lab, algorithm):
    keys = [IID, f"gossip={{algorithm='{algorithm}', topology='ring'}}", "network.timeout=2s"]
    calm = simulate(lab, *keys)
    # It waits for nobody, and must not be over before the blow has been noticed.
    slow = ["fault=[{kind='slow', factor=4}]"] if algorithm == "adpsgd" else []
    run = lab.launch("run", GOSSIP, "--processes", "--overwrite", *as_options(keys + slow))
    run.says("step 71/")
    os.kill(run.child("site-0"), signal.SIGKILL)
    assert "7 of 8 in the model" in run.ends().stdout
    summary = lab.summary()
    print(f"\n{algorithm}: {calm['test_accuracy']} calm, {summary['test_accuracy']} after the kill")
    assert summary["actors"]["peer-0"]["state"] == "lost"
    assert worst(summary) > 100 * calm["test_accuracy"] - 1
    assert summary["consensus_distance"] < 1e-3


@full
def test_real_processes_learn_from_skewed_data_with_the_simulators_bits(lab):
    keys = as_options([RING, "run.threads=1"])
    summary = lab.train(GOSSIP, "--processes", *keys)
    assert worst(summary) >= 80
    assert summary["model_sha256"] == lab.train(GOSSIP, *keys, command="simulate")["model_sha256"]


def addresses():
    return sets(node={f"{index}.address": f"127.0.0.1:{free_port()}" for index in range(3)})


def test_nodes_by_hand_give_the_same_bits_and_resume_to_them(lab):
    file = lab.file(SMALL)
    whole = lab.train(file)["model_sha256"]
    saved = sorted((lab.out / "nodes/b/checkpoints").iterdir())
    assert all(int(path.stem.removeprefix("step-")) % 50 == 0 for path in saved)
    lab.out = lab.folder / "by_hand"
    where = addresses()
    for arguments in (sets(run={"steps": 120}), ["--resume"]):
        for node in [lab.node(file, name, *where, *arguments) for name in "cba"]:
            node.ends()
    assert lab.summary()["model_sha256"] == whole
    assert lab.summary()["actors"]["peer-3"]["steps"] == 300
    lab.node(file, "b", *where, "--resume").ends().says("finished already")
    assert lab.summary()["model_sha256"] == whole
    assert (lab.out / "nodes/c/model.safetensors").exists()


def test_a_node_that_is_killed_comes_back_with_its_neighbours_model(lab):
    file = lab.file(SMALL)
    arguments = [*addresses(), *sets(run={"steps": 10**9, "eval_every": 200})]
    nodes = {name: lab.node(file, name, *arguments) for name in "abc"}
    lab.wait_for_progress()
    nodes["a"].kill()
    lab.wait_for_event("lost", "peer-0")
    lab.wait_for_progress()
    nodes["a"] = lab.node(file, "a", *arguments)
    nodes["a"].says("peer-0 has copied")
    nodes["a"].says("loss")
    assert all(line["seconds"] > 3 for line in lab.metrics() if line.get("event") == "copied")
    for node in nodes.values():
        node.popen.send_signal(signal.SIGINT)
    for node in nodes.values():
        node.ends(130)
    assert lab.summary()["status"] == "interrupted"
    assert (lab.out / "model.safetensors").exists()


STOPS = ["Ctrl-C", "Ctrl-C of processes", "--stop of processes", "--stop of nodes"]


@pytest.mark.parametrize("how", always(STOPS[1::2], STOPS))
def test_a_stop_saves_the_merged_model(lab, how):
    file = lab.file(SMALL)
    where = addresses() if how.endswith("nodes") else []
    if where:
        runs = [lab.node(file, name, *where, *ENDLESS) for name in "abc"]
    else:
        runs = [lab.launch("run", file, *ENDLESS, *["--processes"] * how.endswith("processes"))]
    lab.wait_for_progress()
    if how.startswith("--stop"):
        lab.launch("control", file, "--stop", *where).ends()
    else:
        runs[0].popen.send_signal(signal.SIGINT)
    for run in runs:
        run.ends(130)
    assert (lab.summary()["status"], lab.summary()["merged_peers"]) == ("interrupted", 4)
    assert (lab.out / "model.safetensors").exists()


def test_a_peer_that_nobody_joins_says_whom_it_waited_for(lab):
    arguments = [*addresses(), *sets(network={"join_timeout": "1s"})]
    lab.node(lab.file(SMALL), "c", *arguments).fails(1, "waited 1s for peer-0, peer-1", "refused")


def test_check_prints_the_gap_and_refuses_a_split_graph(lab):
    assert "spectral gap 0.195" in lab.start("check", GOSSIP, "--set", RING).ends().stdout
    split = "gossip={topology='edges', edges=[[0, 1]]}"
    lab.start("check", GOSSIP, "--set", split).fails(2, "not connected")
