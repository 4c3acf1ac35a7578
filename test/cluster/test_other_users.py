"""Without TLS, a run on loopback is closed to the other users of its machine."""

import os
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest
from conftest import ENDLESS, free_port, sets, wait_until

pytestmark = pytest.mark.skipif(
    os.geteuid() != 0 or not shutil.which("setpriv"), reason="acting as other users takes root"
)

OWNER, OTHER = 54301, 54302
HAS_IPV6 = Path("/proc/net/if_inet6").exists()
HOSTS = ["127.0.0.1", pytest.param("[::1]", marks=pytest.mark.skipif(not HAS_IPV6, reason="IPv6"))]


def as_user(uid):
    """The user may open any file, so that only the sockets are on trial."""
    ids = [f"--reuid={uid}", f"--regid={uid}", "--clear-groups"]
    return ["setpriv", *ids, "--inh-caps=+dac_override", "--ambient-caps=+dac_override"]


def script(lab, uid, text, *arguments):
    return lab.start("-c", text, *arguments, program=sys.executable, prefix=as_user(uid))


def test_the_owner_gets_in_and_another_user_is_told_why_not(lab):
    file = lab.small_cluster()
    keys = ENDLESS + sets(protocol={"kind": "sync", "min_workers": 1})
    nodes = [lab.node(file, name, *keys, prefix=as_user(OWNER)) for name in ("hub", "edge-0")]
    lab.wait_for_progress()
    join = ["node", file, "--name", "edge-1", "--out", "theirs", *keys]
    lab.start(*join, prefix=as_user(OTHER)).fails(1, f"port belongs to user {OWNER}")
    # With `insecure`, their own process makes no objection, so it is the server's that counts.
    willing = sets(network={"insecure": True})
    refusal = f"the run belongs to user {OWNER}, and the caller to user {OTHER}"
    for command in (join, ["status", file], ["control", file, "--stop"]):
        lab.start(*command, *willing, prefix=as_user(OTHER)).fails(1, refusal, "[network.tls]")
    lab.launch("control", file, "--stop", *willing, prefix=as_user(OTHER)).fails(1, "no node")
    nodes[0].says(refusal)
    assert ("joined", "worker-1") not in lab.events()
    lab.launch("status", file).ends()
    lab.start("control", file, "--stop", prefix=as_user(OWNER)).ends()
    for node in nodes:
        node.ends(130)


@pytest.mark.parametrize("host", HOSTS)
def test_insecure_lets_everyone_in(lab, host):
    file = lab.small_cluster(f"{host}:{free_port()}", "[network]\ninsecure = true")
    users = {"hub": OWNER, "edge-0": OTHER, "edge-1": 0}
    for node in [lab.node(file, name, prefix=as_user(uid)) for name, uid in users.items()]:
        node.ends()


@pytest.mark.parametrize("host", HOSTS)
def test_a_server_that_waits_for_a_model_refuses_another_user(lab, host):
    file = lab.file(f"""
        run.steps = 10
        model.kind = "external"
        node = [
          {{ name = "hub", servers = 1, address = "{host}:{free_port()}" }},
          {{ name = "edge", workers = 1 }},
        ]
    """)
    lab.node(file, "hub", prefix=as_user(OWNER)).says("for the workers' model")
    ask = ["status", file, *sets(network={"insecure": True})]
    lab.start(*ask, prefix=as_user(OTHER)).fails(1, f"the caller to user {OTHER}")
    assert "waiting" in lab.start("status", file, prefix=as_user(OWNER)).ends().stdout


STOP_AND_HANG_UP = """
import socket, struct, sys
order = b'{"stop": true}'
with socket.create_connection(("127.0.0.1", int(sys.argv[1]))) as line:
    line.sendall(struct.pack("<IB", len(order), 7) + order)
"""


def test_an_order_from_a_socket_that_is_closed_already_is_refused(lab):
    """Linux lists such a socket as root's."""
    port = free_port()
    hub = lab.node(lab.small_cluster(f"127.0.0.1:{port}"), "hub")
    hub.says("listens")
    hub.popen.send_signal(signal.SIGSTOP)
    script(lab, OTHER, STOP_AND_HANG_UP, port).ends()
    hub.popen.send_signal(signal.SIGCONT)
    hub.says("refused a caller")
    assert ("ordered", "server-0") not in lab.events()


def test_the_ports_of_processes_are_closed_too(lab):
    file = lab.small_cluster()
    run = lab.launch("run", file, "--processes", *ENDLESS, prefix=as_user(OWNER))
    lab.wait_for_progress()
    words = run.group()[run.child("hub")]
    address = f"127.0.0.1:{words[words.index('--supervised') + 1]}"
    aim = sets(node={"0.address": address}, network={"insecure": True})
    lab.start("control", file, "--stop", *aim, prefix=as_user(OTHER)).fails(1, "the run belongs")


LISTEN = """
import socket, sys, time
host, port = sys.argv[1].strip("[]"), int(sys.argv[2])
family = socket.AF_INET6 if ":" in host else socket.AF_INET
with socket.create_server((host, port), family=family) as door:
    print("listening", file=sys.stderr, flush=True)
    door.settimeout(60)
    time.sleep(0.5)  # Until it is accepted, a connection may be listed as root's.
    print(len(door.accept()[0].recv(4096)))
"""


@pytest.mark.parametrize("host", HOSTS)
def test_another_user_who_has_the_port_is_sent_nothing(lab, host):
    port = free_port()
    listener = script(lab, OTHER, LISTEN, host, port)
    listener.says("listening")
    worker = lab.node(lab.small_cluster(f"{host}:{port}"), "edge-0")
    worker.fails(1, f"port belongs to user {OTHER}", "choose another port")
    assert listener.ends().stdout == "0\n"


TAKE_NAME = """
import socket, sys, time
door = socket.socket(socket.AF_UNIX)
door.bind("\\0" + sys.argv[1])
door.listen()
print("listening", file=sys.stderr, flush=True)
time.sleep(60)
"""


def socket_name_of(process):
    own = {os.readlink(path) for path in Path(f"/proc/{process.pid}/fd").iterdir()}
    listed = re.findall(r"(\d+) @(starling/\S+)", Path("/proc/net/unix").read_text())
    return next(name for inode, name in listed if f"socket:[{inode}]" in own)


def test_another_user_who_takes_the_sockets_name_is_passed_over(lab):
    file = lab.small_cluster()
    first = lab.node(file, "hub")
    first.says("listens")
    name = socket_name_of(first)
    first.kill()
    script(lab, OTHER, TAKE_NAME, name).says("listening")
    run = lab.launch("run", file, *ENDLESS)
    wait_until(lab.step, "a step")
    lab.launch("control", file, "--stop").ends()
    run.ends(130)
