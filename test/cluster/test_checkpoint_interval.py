"""Without run.checkpoint_every, the interval between checkpoints follows their cost."""

import pytest
from conftest import sets


def crashes(target, every, count):
    faults = [
        f'{{ kind = "crash", targets = ["{target}"], at = "{every * turn}s", duration = "5s" }}'
        for turn in range(1, count + 1)
    ]
    return f"fault = [{', '.join(faults)}]"


SERVER = 'node = [{ name = "hub", servers = 1 }, { name = "w", count = 2, workers = 1 }]'
SMALL = """
    run.steps = 600
    model = { kind = "synthetic", parameters = 100 }
    simulation.step_time = "1s"
"""


def test_a_server_that_dies_every_nine_minutes(lab):
    file = lab.file(f"""
        run.steps = 1000
        model.hidden = [32]
        data.batch = 32
        optimizer.lr = 0.1
        protocol.kind = "sync"
        simulation.step_time = "1s"
        {SERVER}
        {crashes("hub", 540, 6)}
    """)
    assert lab.train(file, command="simulate")["seconds"] == pytest.approx(1062, rel=0.015)


CASES = {
    "async, every two minutes": f"""
        protocol.kind = "async"
        {SERVER}
        {crashes("hub", 115, 8)}
    """,
    "workers with a residual": f"""
        protocol.kind = "sync"
        compression = {{ kind = "local_topk", k = 5 }}
        {SERVER}
        {crashes("hub", 250, 6)}
    """,
    "all peers at once": f"""
        gossip.algorithm = "dpsgd"
        node = [{{ name = "site", count = 3, peers = 1 }}]
        {crashes("site", 200, 6)}
    """,
}


@pytest.mark.parametrize("case", CASES)
def test_frequent_crashes_cost_as_little_as_with_a_checkpoint_every_30_s(lab, case):
    file = lab.file(SMALL + CASES[case])
    often, seldom = [
        lab.train(file, *sets(run={"checkpoint_every": every}), command="simulate")["seconds"]
        for every in ("30s", "10min")
    ]
    summary = lab.train(file, command="simulate")
    assert summary["seconds"] == pytest.approx(often, rel=0.015)
    assert summary["seconds"] < 0.6 * seldom
    written = (lab.out / "cluster.toml").rename(lab.folder / "written.toml")
    assert lab.train(written, command="simulate")["trace_sha256"] == summary["trace_sha256"]
