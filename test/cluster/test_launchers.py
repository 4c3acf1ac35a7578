"""Nodes that torchrun, mpirun or Slurm start, and addresses from the environment."""

import getpass
import os
import socket
import subprocess
import sys

import pytest
from conftest import PATIENCE, ROOT, STARLING, free_port, full, needs, wait_until

ADDRESS = "${HUB_HOST:-localhost}:${HUB_PORT}"


def launch_three(lab, program, *words):
    file = lab.small_cluster(ADDRESS)
    command = [*words, STARLING, "node", file, "--out", lab.out]
    lab.start(*command, program=program, env={"HUB_PORT": str(free_port())}).ends()
    assert lab.summary()["steps"] == 300
    assert {path.name for path in (lab.out / "nodes").iterdir()} == {"hub", "edge-0", "edge-1"}


def test_a_variable_is_needed_only_where_its_address_is(lab):
    file = lab.small_cluster(ADDRESS)
    lab.node(file, "edge-0").fails(2, "node.0.address", "no HUB_PORT")
    lab.node(file, "hub", env={"HUB_PORT": "$(id)"}).fails(2, 'comes to "localhost:$(id)"')
    assert lab.train(file)["steps"] == 300


def test_a_launcher_that_starts_too_few_is_warned_of(lab):
    hub = lab.launch("node", lab.small_cluster(), env={"RANK": "0", "WORLD_SIZE": "2"})
    hub.says("starts 2 of the 3 nodes")


def test_kubernetes_gives_an_index_and_a_bare_ipv6_address(lab):
    file = lab.small_cluster(ADDRESS)
    pod = {"HUB_HOST": "::1", "HUB_PORT": str(free_port())}
    pods = [lab.launch("node", file, env=pod | {"JOB_COMPLETION_INDEX": index}) for index in "012"]
    hub, *_ = [own.ends() for own in pods]
    assert "listens on [::1]:" in hub.stderr
    assert lab.summary()["steps"] == 300


def test_torchrun_may_give_its_machines_any_ranks(lab, hosts):
    file = lab.small_cluster("10.77.0.1:7400", "[network]\ninsecure = true")
    job = {"TORCHELASTIC_RUN_ID": "job", "GROUP_WORLD_SIZE": "3", "LOCAL_RANK": "0"}
    places = zip(hosts, "201", strict=True)
    nodes = [
        lab.launch("node", file, prefix=host, env=job | {"RANK": rank}) for host, rank in places
    ]
    hub, *_ = [own.ends() for own in nodes]
    assert "node hub listens" in hub.stderr
    assert lab.summary()["steps"] == 300


def test_torchrun(lab):
    words = ["--standalone", "--nproc-per-node", 3, "--no-python"]
    launch_three(lab, sys.executable, "-m", "torch.distributed.run", *words)


@needs("mpirun")
def test_mpirun(lab):
    launch_three(lab, "mpirun", "--allow-run-as-root", "--oversubscribe", "-np", 3)


@pytest.fixture
def slurm(lab, hosts):
    """A cluster of this one machine. Returns a function that starts a command of Slurm's in it.

    It runs anyone's jobs as root, so it lives in a network namespace that nobody else can reach.
    """
    host, home = socket.gethostname().partition(".")[0], lab.folder / "slurm"
    (home / "state").mkdir(parents=True)
    # The namespace hides the control groups, and slurmd would stop after searching for them.
    (home / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (home / "slurm.conf").write_text(f"""
        ClusterName=test
        SlurmctldHost={host}(127.0.0.1)
        SlurmctldPort={free_port()}
        SlurmdPort={free_port()}
        SlurmUser={getpass.getuser()}
        AuthType=auth/none
        CredType=cred/none
        SlurmdParameters=config_overrides
        ProctrackType=proctrack/linuxproc
        MpiDefault=none
        StateSaveLocation={home}/state
        SlurmdSpoolDir={home}/spool
        SlurmctldPidFile={home}/controller.pid
        SlurmdPidFile={home}/node.pid
        NodeName=localhost NodeHostname={host} NodeAddr=127.0.0.1 CPUs=8
        PartitionName=all Nodes=ALL Default=YES State=UP
    """)

    def start(program, *words, **env):
        env["SLURM_CONF"] = str(home / "slurm.conf")
        return lab.start(*words, program=program, prefix=hosts[0], env=env)

    start("slurmctld", "-D")
    start("slurmd", "-D", "-N", "localhost")
    wait_until(lambda: "idle" in start("sinfo").ends().stdout, "Slurm")
    return start


@full
@needs("sbatch")
def test_the_slurm_script(lab, slurm):
    file = lab.small_cluster(ADDRESS, "[network.tls]")
    env = {"PATH": f"{STARLING.parent}:{os.environ['PATH']}", "HUB_PORT": str(free_port())}
    script = ROOT / "examples/deploy/slurm.sbatch"
    slurm("sbatch", "--wait", "--nodes=1", script, file, **env).ends()
    lab.out = lab.folder / "runs/cluster"
    assert lab.summary()["steps"] == 300


@needs("systemd-analyze")
def test_the_systemd_unit_is_sound(lab):
    unit = (ROOT / "examples/deploy/starling@.service").read_text()
    copy = lab.folder / "starling@hub.service"
    copy.write_text(unit.replace("/usr/local/bin/starling", str(STARLING)))
    verdict = subprocess.run(
        ["systemd-analyze", "verify", copy], capture_output=True, text=True, timeout=PATIENCE
    )
    assert (verdict.returncode, verdict.stderr) == (0, "")
