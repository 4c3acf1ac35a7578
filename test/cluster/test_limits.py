"""A machine's limits: descriptors, threads and cores."""

import contextlib
import os
import re
import resource
import shutil
import socket
import subprocess
import time
from pathlib import Path

import pytest
from conftest import ENDLESS, PATIENCE, always, free_port, sets, wait_until

CORES = len(os.sched_getaffinity(0))
is_root = pytest.mark.skipif(os.geteuid() != 0, reason="it takes root")
LARGE = """
    run.steps = 2
    model = { kind = "synthetic", parameters = 2_000_000 }
    protocol.kind = "sync"
    node = [{ name = "hub", servers = 1, workers = 1 }]
"""


def finishes_or_names(process, limit):
    """Returns whether it has finished."""
    code = process.popen.wait(PATIENCE)
    assert code == 0 or (code == 1 and limit in process.stderr), process.stderr
    return code == 0


@pytest.mark.parametrize("flags", always(["--quiet"], ["--quiet", "--processes"]))
def test_any_limit_on_descriptors_is_enough_or_is_named(lab, flags):
    file = lab.small_cluster()
    for limit in range(6, 40, 3):
        prefix = ["prlimit", f"--nofile={limit}"]
        run = lab.launch("run", file, "--overwrite", flags, prefix=prefix)
        if finishes_or_names(run, f"`ulimit -n` allows this process {limit}"):
            break
    assert 6 < limit < 39


@is_root
@pytest.mark.parametrize("flags", always(["--quiet"], ["--quiet", "--processes"]))
def test_any_limit_on_threads_is_enough_or_is_named(lab, flags):
    """Root has no such limit. The last to be started are OpenMP's."""
    file = lab.file(LARGE)
    user = ["setpriv", "--reuid=54303", "--inh-caps=+dac_override", "--ambient-caps=+dac_override"]
    for limit in range(1, 60, 3):
        options = {
            "prefix": [*user, "prlimit", f"--nproc={limit}"],
            "env": {"OMP_NUM_THREADS": "4"},
        }
        run = lab.launch("run", file, "--overwrite", flags, **options)
        if finishes_or_names(run, f"`ulimit -u` is {limit}, and the container's pids.max"):
            break
    assert 10 < limit < 58


def test_a_server_with_too_few_descriptors_for_its_workers_says_so_at_once(lab):
    crowd = sets(node={"1.count": 100}, data={"rows": 1000})
    hub = lab.node(lab.small_cluster(), "hub", *crowd, prefix=["prlimit", "--nofile=64"])
    hub.fails(1, "100 other nodes", "`ulimit -n` allows this process 64")


def busy_share(process):
    """In how many of 20 looks one of its threads was running, or waiting for a core."""
    busy = 0
    for _ in range(20):
        stats = [path.read_text() for path in Path(f"/proc/{process.pid}/task").glob("*/stat")]
        busy += any(stat.rpartition(") ")[2].startswith("R") for stat in stats)
        time.sleep(0.02)
    return busy / 20


def test_a_server_out_of_descriptors_rests_and_recovers(lab):
    ports = free_port(), free_port()
    tables = f'[metrics]\nlisten = "127.0.0.1:{ports[1]}"\n[network]\ntimeout = "5s"'
    file = lab.small_cluster(f"127.0.0.1:{ports[0]}", tables)
    hub = lab.node(file, "hub")
    wait_until(lambda: lab.launch("status", file).popen.wait(PATIENCE) == 0, "the server")
    _, most = usual = resource.prlimit(hub.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(hub.pid, resource.RLIMIT_NOFILE, (3, most))
    with contextlib.ExitStack() as lines:
        for port in ports:
            lines.enter_context(socket.create_connection(("127.0.0.1", port)))
        hub.says("cannot accept connections: too many open files: `ulimit -n`")
        hub.says("cannot serve the metrics: too many open files: `ulimit -n`")
        wait_until(lambda: busy_share(hub) < 0.5, "it to rest")
    resource.prlimit(hub.pid, resource.RLIMIT_NOFILE, usual)
    for node in [hub, lab.node(file, "edge-0"), lab.node(file, "edge-1")]:
        node.ends()


def test_a_server_that_waits_for_a_model_fails_without_descriptors(lab):
    external = [*sets(model={"kind": "external"}), "--set", "data="]
    hub = lab.node(lab.small_cluster(), "hub", *external)
    hub.says("for the workers' model")
    resource.prlimit(hub.pid, resource.RLIMIT_NOFILE, (3, 3))
    hub.fails(1, "`ulimit -n` allows this process 3")


def test_silent_callers_leave_descriptors_for_the_checkpoints(lab):
    port = free_port()
    file = lab.small_cluster(f"127.0.0.1:{port}")
    keys = ENDLESS + sets(run={"checkpoint_every": 100})
    hub, *_ = [lab.node(file, name, *keys) for name in ("hub", "edge-0", "edge-1")]
    lab.wait_for_progress()
    limit = len(os.listdir(f"/proc/{hub.pid}/fd")) + 5
    resource.prlimit(hub.pid, resource.RLIMIT_NOFILE, (limit, limit))
    with contextlib.ExitStack() as lines:
        for _ in range(30):
            lines.enter_context(socket.create_connection(("127.0.0.1", port)))
        hub.says("cut off a caller that has yet to say who it is: too many open files")
        lab.launch("control", file, "--checkpoint").ends()


def recorded_threads(lab):
    return int(re.findall(r"threads = (\d+)", (lab.out / "cluster.toml").read_text())[0])


def threads_of(lab, *arguments, command="run", **options):
    lab.launch(command, lab.small_cluster(), "--overwrite", *arguments, **options).ends()
    return recorded_threads(lab)


def test_omp_num_threads_is_followed_unless_the_file_or_the_simulator_decides(lab):
    brief = sets(run={"steps": 2})
    alone = brief + sets(node={"1.count": 1})
    many = {"env": {"OMP_NUM_THREADS": f"{2 * CORES + 2},1"}}
    assert threads_of(lab, *alone, env={"OMP_NUM_THREADS": "1"}) == 1
    assert threads_of(lab, *alone, **many) == 2 * CORES + 2
    assert threads_of(lab, *brief, **many) == CORES + 1
    assert threads_of(lab, *alone, *sets(run={"threads": 3}), **many) == 3
    assert threads_of(lab, *alone, command="simulate", **many) == 1


@pytest.fixture
def one_core_quota(lab):
    """A command prefix, under which the cgroup files say that a container has one core's time."""
    mounts = re.findall(
        r"(?m)^(?:\S+ ){4}(\S+) .* - cgroup2 ", Path("/proc/self/mountinfo").read_text()
    )
    can_mount = shutil.which("unshare") and subprocess.call(["unshare", "-m", "true"]) == 0
    if not mounts or not can_mount or CORES < 2:
        pytest.skip("it takes cgroup v2, a mount namespace and two cores")
    (lab.folder / "cgroup").mkdir()
    (lab.folder / "cgroup/cpu.max").write_text("100000 100000\n")
    hide = f'unset OMP_NUM_THREADS; mount --bind cgroup {mounts[0]} && exec "$0" "$@"'
    return ["unshare", "-m", "sh", "-c", hide]


@is_root
def test_a_cpu_quota_limits_libtorch_and_the_kernels(lab, one_core_quota):
    def count(**options):
        run = lab.launch("run", lab.file(LARGE), "--overwrite", *endless, **options)
        wait_until(lambda: (lab.out / "metrics.jsonl").exists() and lab.step() > 10, "steps")
        threads = len(os.listdir(f"/proc/{run.pid}/task"))
        run.kill()
        assert recorded_threads(lab) == 1
        shutil.rmtree(lab.out)
        return threads

    endless = sets(run={"steps": 10**9, "eval_every": 5})
    one_core = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
    assert count(prefix=one_core_quota) == count(prefix=one_core, env={"OMP_NUM_THREADS": "1"})
