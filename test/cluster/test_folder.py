"""What Starling does to the files in a folder, and who may write there."""

import os
import shutil

import pytest
from conftest import ENDLESS, ROOT, always, free_port, sets, wait_until
from safetensors import safe_open

SMALL = ROOT / "test/fixtures/checkpoint_format_1/cluster.toml"
BESIDE_THE_RESULTS = [
    "model.safetensors.partial",
    "summary.json.partial",
    "pushes.jsonl",
    "previous/1",
    "checkpoints/step-0000000000001.safetensors",
    "nodes/mine/model.safetensors",
    "nodes/mine/summary.json",
    "nodes/mine/checkpoints/step-0000000000001.safetensors",
    "nodes/all/model.safetensors",
    "nodes/all/checkpoints/notes.partial",
    "nodes/all/checkpoints/step-1.safetensors",
    "nodes/all/checkpoints/loop/step-1.pt",
]
IN_THE_WAY = [
    "report.html",
    "model.safetensors",
    "summary.json",
    "metrics.jsonl",
    "nodes/all/node.log",
    "nodes/all/checkpoints/step-0000000000020.safetensors",
]
MINE = '{"step":1,"status":"finished"}\nno newline'
# Root may write anywhere, unless it gives that up.
AS_A_USER = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []


def put(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(MINE)


def are_whole(folder, *names):
    return all((folder / name).read_text() == MINE for name in names)


def run_ids(folder):
    files = folder.glob("nodes/*/checkpoints/**/step-*.safetensors")
    return {safe_open(file, "np").metadata()["run_id"] for file in files}


def test_files_beside_the_results_are_left_alone(lab):
    put(lab.out, *BESIDE_THE_RESULTS)
    often = sets(run={"checkpoint_every": 2})
    lab.launch("run", SMALL, *often).ends()
    lab.launch("simulate", SMALL, "--resume", *often, *sets(run={"steps": 30})).ends()
    (lab.out / "summary.json").unlink()  # As after a kill.
    lab.launch("simulate", SMALL).ends()
    assert (lab.out / "previous/2/model.safetensors").exists()
    lab.train(SMALL)
    assert not (lab.out / "previous/3").exists()
    assert are_whole(lab.out, *BESIDE_THE_RESULTS)


@pytest.mark.parametrize("name", always(IN_THE_WAY[:4], IN_THE_WAY))
def test_a_file_in_the_way_is_refused_at_the_start(lab, name):
    put(lab.out, name)
    lab.launch("run", SMALL, "--overwrite").fails(2, f"{name} is yours", "move it")
    assert are_whole(lab.out, name)
    assert not (lab.out / "cluster.toml").exists()


def test_another_runs_model_is_the_users(lab):
    lab.train(SMALL)
    model = shutil.copy(lab.out / "model.safetensors", lab.folder)
    lab.train(SMALL, *sets(run={"seed": 2}))
    shutil.copy(model, lab.out)
    lab.launch("run", SMALL, "--overwrite").fails(2, "model.safetensors is yours")


def test_a_file_that_appears_during_the_run_is_renamed(lab):
    run = lab.launch("run", SMALL, *ENDLESS)
    lab.wait_for_progress()
    put(lab.out, "model.safetensors", "summary.json", "report.html")
    run.popen.terminate()
    run.ends(130)
    assert are_whole(lab.out, "model.yours.safetensors", "summary.yours.json", "report.yours.html")
    assert lab.summary()["steps"] > 0


def test_reports_and_sweeps_replace_only_their_own(lab):
    grid = ["--over", "run.seed=1", "--overwrite"]
    put(lab.out, "table.csv", "cells/mine.draft/notes")
    lab.launch("sweep", SMALL, *grid).fails(2, "table.csv is yours")
    (lab.out / "table.csv").rename(lab.out / "page.html")
    lab.launch("sweep", SMALL, *grid).ends()
    (cell,) = (record.parent for record in lab.out.glob("cells/*/cell.json"))
    put(cell, "plot.png")
    lab.launch("sweep", SMALL, *grid).ends()
    lab.start("report", cell).ends()
    lab.start("report", cell, "--out", lab.out / "page.html").fails(2, "would be lost")
    assert are_whole(lab.out, "page.html", "cells/mine.draft/notes", cell / "plot.png")


def test_a_folder_has_one_live_run_whatever_its_nodes_names(lab):
    other = lab.folder / "other.toml"
    other.write_text(lab.small_cluster().read_text().replace("hub", "top").replace("edge", "rim"))
    file = lab.small_cluster()
    lab.node(file, "hub")
    wait_until((lab.out / "cluster.toml").exists, "the hub")
    lab.launch("run", other, "--overwrite").fails(2, "another process is running", "cluster.toml")
    lab.node(other, "rim-0").fails(2, "another process is running")
    assert [node.name for node in (lab.out / "nodes").iterdir()] == ["hub"]


@pytest.mark.parametrize("place", ["", "nodes/all/checkpoints"])
def test_no_write_permission_is_found_before_anything_is_replaced(lab, place):
    finished = lab.train(SMALL)
    (lab.out / place).chmod(0o555)
    run = lab.launch("run", SMALL, "--overwrite", prefix=AS_A_USER)
    run.fails(2, f"{lab.out / place}: Permission denied", "write permission")
    assert lab.summary() == finished


def test_an_id_outlasts_a_resume_and_not_an_overwrite(lab):
    first = lab.train(SMALL)
    lab.launch("run", SMALL, "--resume", *sets(run={"steps": 30})).ends()
    assert run_ids(lab.out) == {first["run_id"]} == {lab.summary()["run_id"]}
    second = lab.train(SMALL)
    assert second["run_id"] != first["run_id"]
    assert second["model_sha256"] == first["model_sha256"]
    assert lab.train(SMALL, command="simulate") == lab.train(SMALL, command="simulate")


def hubs(lab, tables, role, count):
    nodes = (
        f'{{ name = "n{rank}", {role}, address = "127.0.0.1:{free_port()}" }}'
        for rank in range(count)
    )
    return lab.file(f"""
        run = {{ steps = 20, threads = 1 }}
        model.kind = "linear"
        data = {{ kind = "regression", batch = 8 }}
        optimizer.lr = 0.001
        node = [{", ".join(nodes)}]
        {tables}
    """)


def apart(lab, file, folders, *arguments):
    """Node n0 in the first folder, and so on."""
    return [
        lab.start("node", file, "--name", f"n{rank}", "--out", folder, *arguments)
        for rank, folder in enumerate(folders)
    ]


@pytest.mark.parametrize(
    ("tables", "role", "folders"),
    [
        ('gossip = { algorithm = "dpsgd", topology = "ring" }', "peers = 1", "abcd"),
        ('protocol.kind = "sync"\ncompression.kind = "sign"', "servers = 1, workers = 1", "ab"),
    ],
    ids=["gossip", "failover"],
)
def test_machines_agree_on_the_id(lab, tables, role, folders):
    for node in apart(lab, hubs(lab, tables, role, len(folders)), folders):
        node.ends()
    ids = [run_ids(lab.folder / folder) for folder in folders]
    assert len(ids[0]) == 1
    assert ids == [ids[0]] * len(folders)


def test_overwriting_removes_every_peers_own_model(lab):
    file = hubs(lab, 'gossip.algorithm = "dpsgd"', "peers = 1", 2)
    lab.train(file, "--processes")
    assert list(lab.out.glob("nodes/*/model.safetensors"))
    lab.train(file)
    assert not list(lab.out.glob("nodes/*/model.safetensors"))


def test_a_peer_with_another_experiments_checkpoint_is_refused(lab):
    file = hubs(lab, 'gossip.algorithm = "dpsgd"', "peers = 1", 2)
    for folder in "ab":
        lab.start("run", file, "--out", folder).ends()
    nodes = apart(lab, file, "ab", "--resume", *ENDLESS)
    wait_until(lambda: any("--overwrite in place of" in node.stderr for node in nodes), "a refusal")
    assert all("started" not in node.stderr for node in nodes)
