"""`starling invite`, `join` and `control --evict`, with built-in models."""

import base64
import hashlib
import json
import shutil
import signal
import socket
import ssl
import struct
import subprocess
import threading
import time
from pathlib import Path

import pytest
from conftest import Lab, free_port, wait_until
from invited import BUILT_IN, OpenRun

PREFIX = "starling1_"


def altered(token, change):
    """With a checksum that fits."""
    raw = change(base64.urlsafe_b64decode(token.removeprefix(PREFIX) + "==")[:-4])
    return PREFIX + base64.urlsafe_b64encode(raw + hashlib.sha256(raw).digest()[:4]).decode()


def test_a_run_grows_pauses_and_goes_on_and_no_token_is_left_lying_about(lab):
    run = OpenRun(lab)
    token = run.invite("--uses", 2)
    first = run.join("a", token)
    run.wait_for_work_of("spot-0")
    second = run.join("b", f' "{token}"\r\n')
    run.wait_for_work_of("spot-0", "spot-1")
    run.join("c", token).fails(2, "spent: it was for 2 machines", "starling invite")
    for process in (first, second):
        for name in ("cmdline", "environ"):
            assert token.encode() not in Path(f"/proc/{process.pid}/{name}").read_bytes()
        process.kill()
    run.servers[0].says("waiting without limit for workers to join")
    step = run.status()["step"]
    again = run.join("b")
    run.wait_for_work_of("spot-1")
    assert run.status()["step"] > step
    run.control("--stop").ends()
    again.ends(130)
    run.servers[0].ends(130)
    assert lab.summary()["actors"]["worker-1"]["node"] == "spot-1"
    assert lab.summary()["actors"]["worker-1"]["seconds_computing"] > 0
    secret = base64.urlsafe_b64decode(token.removeprefix(PREFIX) + "==")[:16]
    files = [path for path in lab.folder.rglob("*") if path.is_file()]
    for form in (token.encode(), secret, secret.hex().encode()):
        holders = [path for path in files if form in path.read_bytes()]
        assert holders == ([lab.processes[2].logs[0]] if form == token.encode() else [])


def test_an_open_run_keeps_to_a_limit_that_its_file_sets(lab):
    run = OpenRun(lab, timeout='1s"\njoin_timeout = "1s')
    run.servers[0].fails(1, "waited 1s for workers to join")


def test_uses_and_evictions_hold_across_a_restart_and_a_failover(lab):
    run = OpenRun(lab, servers=2)
    once, shared, twice = run.invite(), run.invite("--uses", 5), run.invite("--uses", 2)
    workers = []
    for number, token in enumerate((once, shared, twice)):
        workers.append(run.join(f"m{number}", token))
        run.wait_for_work_of(f"spot-{number}")
    run.control("--evict", "spot-7").fails(1, "no such node has joined")
    run.control("--evict", "edge").fails(2, "no such node")
    run.control("--evict", "SPOT-1").ends()
    workers[1].fails(1, "evicted")

    def check_refusals():
        run.join("m1").fails(2, "has evicted node spot-1")
        run.join("new", shared).fails(2, "void")
        run.join("new", once).fails(2, "spent")

    check_refusals()
    run.servers[0].kill()
    run.servers[1].says("takes over")
    check_refusals()
    run.join("m3", twice).says("this is node spot-3")
    run.servers[1].kill()
    run.start_server(1, "--resume")
    run.join("new", twice).fails(2, "spent")
    check_refusals()
    run.wait_for_work_of("spot-0", "spot-2", "spot-3")


def test_an_evicted_key_is_refused_when_it_dials_without_asking(lab):
    run = OpenRun(lab)
    worker = run.join("a", run.invite())
    run.wait_for_work_of("spot-0")
    worker.popen.send_signal(signal.SIGSTOP)  # So that it misses the server's word.
    run.servers[0].says("is lost")
    run.control("--evict", "spot-0").ends()
    time.sleep(1.5)
    worker.popen.send_signal(signal.SIGCONT)
    worker.fails(1, "evicted")


def test_evicting_a_dead_primary_frees_a_backup_that_lacks_the_votes(lab):
    run = OpenRun(lab, servers=2)
    token = run.invite("--uses", 2)
    worker = run.join("a", token)
    run.wait_for_work_of("spot-0")
    worker.kill()
    run.servers[0].kill()
    run.servers[1].says("cannot take over without the vote of server-0")
    assert "admitted" not in run.servers[1].stderr
    run.control("--evict", "hub0").ends()
    run.join("b", token)
    run.wait_for_work_of("spot-1")
    assert "evicted" in run.start_server(0, "--resume").ends(1).stderr


def test_a_machine_uses_whichever_of_its_identities_still_holds(lab):
    run = OpenRun(lab)
    workers = []
    for number in (0, 1):
        workers.append(run.join("a", run.invite()))
        run.wait_for_work_of(f"spot-{number}")
    run.control("--evict", "spot-0").ends()
    workers[0].ends(1)
    workers[1].kill()
    run.join("a").says("this is node spot-1")


def test_bad_tokens_get_a_clear_refusal(lab, tmp_path_factory):
    run = OpenRun(lab)
    token, brief = run.invite(), run.invite("--expires", "1s")
    elsewhere = Lab(tmp_path_factory.mktemp("elsewhere"))
    try:
        other = OpenRun(elsewhere)
        foreign = altered(
            other.invite(), lambda raw: raw[:56] + b"hub0 127.0.0.1:%d" % run.ports[0]
        )
    finally:
        for process in elsewhere.processes:
            process.kill()
    time.sleep(1)
    for text, mention in {
        "": "STARLING_INVITE is not set",
        "hello": "not a token",
        token[:-9]: "damaged",
        brief: "expired",
        foreign: "another run",
        altered(token, lambda raw: bytes(16) + raw[16:]): "not one of this run's",
    }.items():
        said = run.join("a", text).fails(2, mention).stderr
        assert not text.startswith(PREFIX) or text not in said
    assert token not in lab.start("join", token).ends(2).stderr
    run.join("a", token).says("this is node spot-0")


def test_a_flood_of_wrong_tokens_spends_nothing_and_keeps_nobody_out(lab):
    run = OpenRun(lab)
    token, answers, is_over = run.invite(), [], threading.Event()
    context = ssl.create_default_context(cafile=lab.folder / "certs/ca.pem")
    context.check_hostname = False

    def flood():
        while not is_over.is_set():
            request = json.dumps({"secret": f"{len(answers):032x}", "key": ""}).encode()
            with context.wrap_socket(socket.create_connection(("127.0.0.1", run.ports[0]))) as call:
                call.sendall(struct.pack("<IB", len(request), 7) + request)
                answers.append(call.recv(4096) + call.recv(4096))

    admissions = lab.out / "nodes/hub0/admissions.json"
    written = admissions.stat().st_mtime_ns
    callers = [threading.Thread(target=flood) for _ in range(4)]
    for caller in callers:
        caller.start()
    try:
        wait_until(lambda: len(answers) > 300, "refusals")
        assert admissions.stat().st_mtime_ns == written
        for line in run.servers[0].stderr.splitlines():
            assert "listens on" in line or "is waiting for workers to join" in line
        run.join("a", token)
        run.wait_for_work_of("spot-0")
    finally:
        is_over.set()
        for caller in callers:
            caller.join()
    assert all(b"not one of this run's" in answer for answer in answers)


def test_a_group_keeps_to_its_count_and_liars_to_one_use_each(lab):
    tables = BUILT_IN + "aggregation.byzantine = 1"
    run = OpenRun(lab, tables, group="workers = 1\ncount = 4")
    lab.start("invite", run.file, "--uses", 2).fails(2, "aggregation.byzantine", "one use")
    workers = [run.join(f"m{number}", run.invite()) for number in range(4)]
    run.wait_for_work_of(*(f"spot-{number}" for number in range(4)))
    run.join("spare", run.invite()).fails(1, "the group spot is full")
    workers[0].kill()
    run.join("spare")
    run.wait_for_work_of("spot-4")


def test_a_newcomer_takes_no_path_from_the_run(lab, few_images):
    folder = json.loads(few_images[-1].partition("=")[2])
    tables = f'run.steps = 100_000\ndata = {{ kind = "idx", path = "{folder}" }}'
    run = OpenRun(lab, tables + '\nmodel.kind = "linear"')
    run.join("a", run.invite()).fails(2, "data.path", "is missing")
    own = lab.folder / "a/identities/0"
    assert folder not in (own / "settings.toml").read_text()
    run.join("a", "", "--set", f"data.path={folder}")
    run.wait_for_work_of("spot-0")


def test_without_tls_a_node_takes_a_free_name_and_status_names_the_slowest(lab):
    slow = "fault = [{ kind = 'slow', targets = ['spot-1'], factor = 300 }]"
    file = lab.file(f"""{BUILT_IN}\n{slow}
        node = [{{ name = "spot", workers = 1, open = true, count = 3 }},
                {{ name = "hub", servers = 1, address = "127.0.0.1:{free_port()}" }}]""")
    for name in ("hub", "spot", "spot", "spot"):
        lab.node(file, name)
    lab.start("invite", file).fails(2, "network.tls")
    wait_until(lambda: sum(kind == "joined" for kind, _ in lab.events()) == 3, "three workers")
    lab.wait_for_progress()
    lab.wait_for_progress()
    status = lambda *more: lab.start("status", file, "--out", lab.out, *more).ends().stdout  # noqa: E731
    wait_until(lambda: "slowest: worker-1 on node spot-1" in status(), "the slowest")
    rows = json.loads(status("--json"))["actors"]
    assert rows["worker-1"]["seconds_per_step"] > rows["worker-2"]["seconds_per_step"]
    assert rows["worker-2"]["seconds_waiting"] > rows["worker-2"]["seconds_computing"]


@pytest.mark.parametrize("how", [[], ["--processes"]])
def test_starling_run_starts_an_open_group_itself(lab, how):
    file = lab.small_cluster(tables="open = true\n[network.tls]")
    lab.start("certs", file).ends()
    summary = lab.train(file, *how)
    assert [summary["actors"][f"worker-{rank}"]["steps"] for rank in (0, 1)] == [300, 300]
    lab.node(file, "edge").fails(2, "starling join")


# -- Peers -----------------------------------------------------------------------------------------


def test_open_peers_mix_through_the_listed_one_or_directly_and_can_be_evicted(lab):
    tables = BUILT_IN + 'log.level = "debug"\nfault = [{ kind = "slow", factor = 20 }]'
    run = OpenRun(lab, tables, group="peers = 1\ncount = 4")
    token, peers = run.invite("--uses", 3), []
    debug = ("--set", "log.level=debug")
    for number, more in enumerate(([], [], ["--address", f"127.0.0.1:{free_port()}"])):
        peers.append(run.join(f"m{number}", token, *debug, *more))
        peers[-1].says("has copied its neighbours' model")
    peers[0].says("node spot-1 is connected through a relay")
    peers[0].says("node spot-2 is connected directly")
    run.control("--evict", "spot-1").ends()
    peers[1].fails(1, "evicted")
    peers[0].says("peer-2 (spot-1) is evicted")
    # The next run gives the same names again.
    for process in lab.processes:
        process.kill()
    shutil.rmtree(lab.out)
    run.start_server(0)
    token = run.invite("--uses", 2)
    for machine in ("m0", "m1"):
        run.join(machine, token).says("has copied its neighbours' model")


def put_behind_nat(hosts):
    """The second and third reach only the first, as two machines behind their routers do."""
    for host, other in ((hosts[1], 3), (hosts[2], 2)):
        subprocess.run([*host, "ip", "route", "add", "prohibit", f"10.77.0.{other}"], check=True)


@pytest.mark.parametrize(
    "address", ["", 'address = "10.77.0.{index}:7400"'], ids=["none", "barred"]
)
def test_two_peers_that_only_dial_train_through_a_relay(lab, hosts, address):
    """SGP's sums have a fixed order, so any byte that went astray would change the model."""
    file = lab.file(f"""
        run.steps = 200
        model = {{ kind = "synthetic", parameters = 100_000 }}
        gossip.algorithm = "sgp"
        log.level = "debug"
        [network]
        timeout = "5s"
        [network.tls]
        [[node]]
        name = "relay"
        peers = 1
        address = "10.77.0.1:7400"
        [[node]]
        name = "a"
        peers = 1
        {address.format(index=2)}
        [[node]]
        name = "b"
        peers = 1
        {address.format(index=3)}
        [[node]]
        name = "c"
        peers = 1
    """)
    lab.start("certs", file).ends()
    expected = lab.train(file, command="simulate")["model_sha256"]
    put_behind_nat(hosts)
    places = zip(("relay", "a", "b", "c"), [*hosts, hosts[0]], strict=True)
    nodes = [lab.node(file, name, "--overwrite", prefix=host) for name, host in places]
    for node in nodes:
        node.ends()
    assert "node b is connected through a relay" in nodes[1].stderr
    assert lab.summary()["model_sha256"] == expected


def test_a_file_with_only_dialling_peers_is_refused(lab):
    file = lab.file(BUILT_IN + 'node = [{ name = "p", peers = 1, count = 2 }]')
    lab.node(file, "p-0", "--quiet").fails(2, "node.0.address")


def test_workers_that_join_with_an_address_sum_for_all(lab):
    tables = BUILT_IN.replace("batch = 8", "batch = 8, features = 4000")
    run = OpenRun(lab, tables + 'exchange.kind = "partitioned"', timeout="3s")
    token = run.invite("--uses", 3)
    owners = [run.join(name, token, "--address", f"127.0.0.1:{free_port()}") for name in "ab"]
    run.wait_for_work_of("spot-0", "spot-1")
    run.join("c", token, "--address", f"127.0.0.1:{run.ports[0]}").says("without a port")
    run.wait_for_work_of("spot-0", "spot-1", "spot-2")

    def jobs_bytes():
        lines = [line for line in lab.metrics() if "bytes_down" in line]
        return lines[-1]["step"], lines[-1]["bytes_down"]

    step, sent = jobs_bytes()
    wait_until(lambda: jobs_bytes()[0] >= step + 200, "200 steps")
    later_step, later_sent = jobs_bytes()
    assert (later_sent - sent) / (later_step - step) < 4 * 4000
    assert "cannot reach" not in run.servers[0].stderr
    assert "has partitioned the exchange among 2 workers" in run.servers[0].stderr
    for owner in owners:
        owner.kill()
        run.wait_for_work_of("spot-2")
    run.servers[0].says("has a star from now on")
