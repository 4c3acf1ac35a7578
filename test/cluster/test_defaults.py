"""Files that say little train well, and a run that has gone wrong says so.

`pytest -s` prints the figures.
"""

import re

import pytest
from conftest import always, free_port, full, sets

SMALL_MLP = """
model.hidden = [32]
data.batch = 32
"""
AS_FOR_DDP = f"""{SMALL_MLP}
run.steps = 500
optimizer = {{ lr = 0.05, momentum = 0.9 }}
node = [{{ name = "hub", servers = 1 }}, {{ name = "w", count = 4, workers = 1 }}]
"""
THREE_LIARS = f"""{SMALL_MLP}
run.steps = 300
optimizer.lr = 0.1
aggregation.byzantine = 3
node = [{{ name = "hub", servers = 1 }}, {{ name = "w", count = 15, workers = 1 }}]
fault = [{{ kind = "attack", targets = ["w-12", "w-13", "w-14"], attack = "alie" }}]
"""
SOARING = """
run.steps = 300
model.kind = "linear"
data = { kind = "regression", batch = 8 }
optimizer.lr = 0.05
node = [{ name = "hub", servers = 1, workers = 4 }]
"""

CALM_MEAN = ["fault=", "aggregation="]
MOMENTUM = ["worker.momentum=0.9", "worker.dampening=0.9"]
REVERSE = "fault.0.attack=reverse"


def simulate(lab, text, *assignments):
    words = [f"--set={each}" for each in ("run.eval_every=100000", *assignments)]
    return lab.launch("simulate", lab.file(text), "--overwrite", *words)


def percent(lab, text, *assignments):
    simulate(lab, text, *assignments).ends()
    print(f"{100 * lab.summary()['test_accuracy']:.1f}%", *assignments)
    return 100 * lab.summary()["test_accuracy"]


def test_a_file_without_a_protocol_trains_as_ddp_does(lab):
    assert percent(lab, AS_FOR_DDP) == pytest.approx(84.1, abs=1.5)


OTHER_FILES = {
    "two workers": [80, "node.1.count=2"],
    "adamw": [81, "optimizer={kind='adamw', lr=0.003}", "node.1.count=8", "run.steps=200"],
    "diloco": [
        81.5,
        "worker={local_steps=10, optimizer.lr=0.05}",
        "optimizer={lr=0.7, momentum=0.9, nesterov=true}",
        "run.steps=40",
    ],
}


@pytest.mark.parametrize("name", always([], OTHER_FILES))
def test_other_files_without_a_protocol_do_too(lab, name):
    least, *assignments = OTHER_FILES[name]
    found = percent(lab, AS_FOR_DDP, *assignments)
    assert found == percent(lab, AS_FOR_DDP, *assignments, "protocol.kind=sync") > least


@pytest.mark.parametrize("workers", always([4], [2, 4, 16]))
def test_momentum_does_as_well_under_async_from_the_same_gradients(lab, workers):
    same = [f"node.1.count={workers}", "optimizer.schedule=cosine"]
    late = [*same, "protocol.kind=async", f"run.steps={500 * workers}"]
    assert percent(lab, AS_FOR_DDP, *late) > percent(lab, AS_FOR_DDP, *same) - 1.5


def test_saying_how_many_may_lie_is_enough(lab):
    assert percent(lab, THREE_LIARS) == pytest.approx(83.0, abs=1.5)


ATTACKED = {
    "sgd with momentum": ["optimizer={lr=0.05, momentum=0.9}"],
    "adamw": ["optimizer={kind='adamw', lr=0.001}"],
    "async": ["protocol.kind=async", REVERSE],
    "local steps": [
        "worker={local_steps=5, optimizer.lr=0.1}",
        "optimizer=",
        "run.steps=60",
        REVERSE,
    ],
    "top-k": ["compression={kind='local_topk', k=0.05}", REVERSE],
    "peers": ["node=[{name='w', count=15, peers=1}]", "run.steps=100", REVERSE],
    "learn alone": [
        "node=[{name='w', count=15, peers=1}]",
        "aggregation={}",
        "gossip.algorithm=learn",
        "run.steps=100",
        REVERSE,
    ],
}


@pytest.mark.parametrize("name", always(["sgd with momentum"], ATTACKED))
def test_the_defence_fits_the_rest_of_the_file(lab, name):
    calm = percent(lab, THREE_LIARS, *ATTACKED[name], *CALM_MEAN)
    assert percent(lab, THREE_LIARS, *ATTACKED[name]) > calm - 1.5


@pytest.mark.parametrize("rule", always([], ["trimmed_mean", "meamed", "mda"]))
def test_a_rule_without_a_number_of_liars_does_as_well_as_with_one(lab, rule):
    told = percent(lab, THREE_LIARS, f"aggregation.rule={rule}", REVERSE)
    assert percent(lab, THREE_LIARS, f"aggregation={{rule='{rule}'}}", REVERSE) > told - 1.5 > 75


@full
def test_the_default_defence_holds_against_every_attack(lab):
    refusal = simulate(lab, THREE_LIARS, "fault.0.attack=unknown").fails(2, "expected")
    attacks = set(re.findall(r'"(\w+)"', refusal.stderr)) - {"unknown", "stale", "equivocate"}
    assert len(attacks) >= 14
    calm = percent(lab, THREE_LIARS, *CALM_MEAN)
    for attack in sorted(attacks):
        assert percent(lab, THREE_LIARS, f"fault.0.attack={attack}") > calm - 5


def test_such_a_run_resumes_with_more_workers_and_so_more_liars(lab):
    keys = sets(optimizer={"lr": 0.001}, aggregation={"rule": "median"})
    lab.launch("simulate", lab.file(SOARING), *keys).ends()
    more = sets(node={"0.workers": 7}, run={"steps": 310})
    lab.launch("simulate", lab.file(SOARING), *keys, *more, "--resume").ends()
    assert lab.summary()["actors"]["worker-6"]["steps"] == 10


def test_centered_clipping_needs_no_radius(lab):
    found = percent(lab, THREE_LIARS, "aggregation.rule=centered_clipping", *MOMENTUM, REVERSE)
    assert found == pytest.approx(80.8, abs=1.5)


SMALL_CHANGES = ["worker={local_steps=2, optimizer.lr=0.01}", "optimizer.lr=5", REVERSE]
RADII = {
    "small changes": (["aggregation.rule=centered_clipping", *SMALL_CHANGES], "tau=0.02"),
    "ipm": (
        ["aggregation.rule=centered_clipping", *MOMENTUM, "fault.0.attack=ipm", "fault.0.tau=5"],
        "tau=0.3",
    ),
    "clipping": (
        ["aggregation.rule=mean", "aggregation.pre=['clipping']", *SMALL_CHANGES],
        "max_norm=0.03",
    ),
    "geometric median": (["aggregation.rule=geometric_median", *SMALL_CHANGES], "nu=0.001"),
}


@pytest.mark.parametrize("name", always([], RADII))
def test_a_radius_that_adapts_does_as_well_as_a_tuned_one(lab, name):
    assignments, radius = RADII[name]
    tuned = percent(lab, THREE_LIARS, *assignments, f"aggregation.{radius}")
    assert percent(lab, THREE_LIARS, *assignments) > tuned - 1.5 > 70


SOARS = {
    "to 10^28": (SOARING,),
    "within thirty steps": (SOARING, "run.steps=30"),
    "among peers": (SOARING, "node=[{name='p', peers=4}]", "run.steps=30"),
    "at once, to a plateau": (AS_FOR_DDP, "model={kind='linear'}", "optimizer={lr=100}"),
}


@pytest.mark.parametrize("name", SOARS)
def test_a_loss_that_soars_fails_the_run(lab, name):
    text, *assignments = SOARS[name]
    run = simulate(lab, text, *assignments).fails(1, "the loss rose", "lower optimizer.lr")
    assert "lost" not in run.stdout + run.stderr
    assert lab.summary()["status"] == "failed"
    assert (lab.out / "model.safetensors").exists()


def test_workers_hear_of_it_and_resuming_does_not_hide_it(lab):
    file, soaring = lab.small_cluster(), sets(optimizer={"lr": 0.05}, run={"steps": 30})
    for node in [lab.node(file, name, *soaring) for name in ("hub", "edge-0", "edge-1")]:
        node.fails(1, "the loss rose")
    lab.launch("run", file, "--resume", *soaring).fails(1, "the loss rose")


def test_every_peer_hears_of_it(lab):
    nodes = ", ".join(
        f"{{name='{name}', peers=1, address='127.0.0.1:{free_port()}'}}" for name in "ab"
    )
    file, keys = lab.file(SOARING), [f"--set=node=[{nodes}]", "--set=run.steps=30"]
    keys.append("--set=gossip.algorithm=dpsgd")
    for node in [lab.node(file, name, *keys) for name in "ab"]:
        node.fails(1, "the loss rose")
    assert (lab.summary()["status"], lab.summary()["merged_peers"]) == ("failed", 2)
    assert lab.step() == 30


def test_the_closing_summary_names_those_lost_for_good(lab):
    crashes = "fault=[{kind='crash', targets=['worker-1', 'worker-3'], at_step=5}, "
    crashes += "{kind='crash', targets=['worker-2'], at_step=5, duration='1s'}]"
    run = simulate(lab, SOARING, "optimizer.lr=0.001", crashes).ends()
    assert "  lost for good  worker-1 and worker-3\n" in run.stdout
    assert "lost" not in simulate(lab, SOARING, "optimizer.lr=0.001").ends().stdout
