"""`starling certs`, who is let in under TLS, and what strangers can do to a port."""

import contextlib
import os
import random
import shutil
import socket
import ssl
import struct
import subprocess

import pytest
from conftest import ENDLESS, PATIENCE, free_port, sets, wait_until

TLS = "[network.tls]"
NEW_KEY = "-newkey rsa:2048 -nodes"


def certified(lab, *arguments, address=None):
    file = lab.small_cluster(address, TLS)
    lab.start("certs", file, *arguments).ends()
    return file


def keys_in(folder):
    return sets(network={"tls.dir": str(folder)})


def openssl(folder, words):
    subprocess.run(["openssl", *words.split()], cwd=folder, check=True, capture_output=True)


def issue(folder, name, days=30):
    """As an authority that knows nothing of Starling would."""
    openssl(folder, f"req {NEW_KEY} -subj /O=Works/CN={name} -keyout {name}.key -out request")
    openssl(folder, f"x509 -req -in request -CA ca.pem -CAkey ca.key -days {days} -out {name}.pem")


def test_certs_are_private_never_replaced_and_can_be_added_to(lab):
    file = certified(lab)
    folder = lab.folder / "certs"
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    holders = ["ca", "operator", "hub", "edge-0", "edge-1"]
    assert set(before) == {f"{name}.{kind}" for name in holders for kind in ("pem", "key")}
    assert not any(path.stat().st_mode & 0o077 for path in [folder, *folder.iterdir()])
    lab.start("certs", file, *sets(node={"1.count": 3})).ends()
    assert all((folder / name).read_bytes() == text for name, text in before.items())
    openssl(folder, "verify -x509_strict -CAfile ca.pem edge-2.pem")
    (folder / "hub.key").unlink()
    assert "hub.pem has no key" in lab.start("certs", file).ends().stderr
    (folder / "ca.key").unlink()
    lab.start("certs", file, *sets(node={"1.count": 4})).fails(2, "ca.key", "edge-3")


def test_a_groups_certificate_is_renewed_like_a_nodes(lab):
    file = certified(lab, "--group", "edge")
    (lab.folder / "certs/edge.group.pem").unlink()
    lab.start("certs", file).ends()
    assert [path.name for path in lab.folder.glob("certs/edge*.pem")] == ["edge.group.pem"]


def test_hosts_train_under_tls_to_the_same_bits(lab, hosts):
    file = certified(lab, address="10.77.0.1:7400")
    arguments = sets(protocol={"kind": "sync"}, run={"threads": 1})
    names = ("hub", "edge-0", "edge-1")
    for node in [lab.node(file, names[i], *arguments, prefix=hosts[i]) for i in range(3)]:
        assert "warning" not in node.ends().stderr
    assert lab.summary()["model_sha256"] == lab.train(file, *arguments)["model_sha256"]


def test_an_authority_of_ones_own(lab):
    """It is an intermediate one, whose root the nodes do not have."""
    folder = lab.folder / "certs"
    folder.mkdir()
    openssl(folder, f"req -x509 {NEW_KEY} -subj /CN=Root -keyout root.key -out root.pem")
    signed = "-CA root.pem -CAkey root.key"
    openssl(folder, f"req -x509 {NEW_KEY} {signed} -subj /CN=Works -keyout ca.key -out ca.pem")
    for name in ("hub", "edge-0", "edge-1"):
        issue(folder, name)
    assert lab.train(lab.small_cluster(tables=TLS), "--processes")["steps"] == 300


def test_a_missing_certificate_is_named(lab):
    lab.node(lab.small_cluster(tables=TLS), "edge-0").fails(2, "ca.pem", "starling certs")


def test_both_sides_say_why_a_node_is_refused_and_the_run_goes_on(lab):
    file = certified(lab)
    hub = lab.node(file, "hub")
    foreign, expired, borrowed = (lab.folder / name for name in ("foreign", "expired", "borrowed"))
    lab.start("certs", file, *keys_in(foreign)).ends()
    lab.node(file, "edge-0", *keys_in(foreign)).fails(1, "not from the authority")
    hub.says("another authority")
    shutil.copy(lab.folder / "certs/ca.pem", foreign)
    lab.node(file, "edge-0", *keys_in(foreign)).fails(1, "from another authority")
    hub.says("not from the authority")

    shutil.copytree(lab.folder / "certs", expired)
    issue(expired, "edge-0", days=-1)
    lab.node(file, "edge-0", *keys_in(expired)).fails(1, "our certificate has expired")
    hub.says("its certificate has expired")

    lab.node(file, "edge-0", *sets(network={"tls": None})).fails(1, "only one end uses TLS")
    hub.says("does not use TLS")

    shutil.copytree(lab.folder / "certs", borrowed)
    for kind in ("pem", "key"):
        shutil.copy(borrowed / f"edge-1.{kind}", borrowed / f"edge-0.{kind}")
    lab.node(file, "edge-0", *keys_in(borrowed)).fails(1, 'that of "edge-1", not of edge-0')
    hub.says('that of "edge-1", not of edge-0')

    for node in [lab.node(file, "edge-0"), lab.node(file, "edge-1"), hub]:
        node.ends()


def test_a_node_that_is_taken_out_of_the_file_is_shut_out(lab):
    as_it_was = sets(node={"1.count": 3})
    file = certified(lab, *as_it_was)
    hub = lab.node(file, "hub")
    lab.node(file, "edge-2", *as_it_was).fails(1, "no node edge-2 is expected")
    hub.says("no node edge-2 is expected")


@pytest.mark.parametrize("shared", [[], ["--group", "edge"]], ids=["its own", "its group's"])
def test_a_node_restarts_with_the_same_certificate(lab, shared):
    file = certified(lab, *shared)
    assert (lab.folder / "certs/edge-1.pem").exists() != bool(shared)
    arguments = ENDLESS + sets(protocol={"kind": "sync", "min_workers": 2})
    *_, last = [lab.node(file, name, *arguments) for name in ("hub", "edge-0", "edge-1")]
    lab.wait_for_progress()
    last.kill()
    lab.node(file, "edge" if shared else "edge-1", *arguments)
    lab.wait_for_event("joined", "worker-1", times=2)
    lab.wait_for_progress()


def half_a_handshake():
    incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
    session = ssl.create_default_context().wrap_bio(incoming, outgoing, server_hostname="hub")
    with pytest.raises(ssl.SSLWantReadError):
        session.do_handshake()
    return outgoing.read()


def call(port, words):
    line = socket.create_connection(("127.0.0.1", port), PATIENCE)
    with contextlib.suppress(ConnectionError):
        line.sendall(words)
    return line


def wait_for_hang_up(line):
    with line, contextlib.suppress(ConnectionError):
        while line.recv(65536):
            pass


@pytest.mark.parametrize("tables", ["", TLS], ids=["plain", "tls"])
def test_strangers_at_the_port_leave_nothing_behind(lab, tables):
    port = free_port()
    file = lab.small_cluster(f"127.0.0.1:{port}", tables)
    lab.start("certs", file).ends()
    arguments = sets(
        run={"steps": 10**9, "eval_every": 200},
        network={"timeout": "3s"},
        protocol={"kind": "sync"},
    )
    hub, *edges = [lab.node(file, name, *arguments) for name in ("hub", "edge-0", "edge-1")]
    lab.wait_for_progress()
    descriptors = len(os.listdir(f"/proc/{hub.pid}/fd"))
    openings = [
        b"GET / HTTP/1.1\r\nHost: hub\r\n\r\n",
        random.Random(1).randbytes(1 << 20),
        struct.pack("<IB", 2**32 - 1, 1) + bytes(1 << 20),
        half_a_handshake(),
        *[b""] * 200,
    ]
    for line in [call(port, words) for words in openings]:
        wait_for_hang_up(line)
    wait_until(lambda: len(os.listdir(f"/proc/{hub.pid}/fd")) <= descriptors + 1, "descriptors")
    lab.wait_for_progress()
    assert 0 < hub.stderr.count("warning") < 10
    lab.start("control", file, "--stop").ends()
    for node in (hub, *edges):
        node.ends(130)
    summary = lab.summary()
    assert [summary["actors"][f"worker-{i}"]["steps"] for i in "01"] == [summary["steps"]] * 2
