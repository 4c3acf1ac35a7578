"""The partitioned exchange between real processes, with built-in models."""

import signal

from conftest import free_port, paced

KEYS = """
run = { steps = 300, threads = 1 }
model.kind = "linear"
data = { kind = "regression", batch = 8, features = 2000 }
optimizer = { kind = "adamw", lr = 1e-4 }
"""


def addressed(lab, more=""):
    """Node c only dials."""
    return lab.file(f"""{KEYS}{more}
        network = {{ timeout = "2s", tls = {{}} }}
        node = [
          {{ name = "hub", servers = 1, address = "127.0.0.1:{free_port()}" }},
          {{ name = "a", workers = 1, address = "127.0.0.1:{free_port()}" }},
          {{ name = "b", workers = 2, address = "127.0.0.1:{free_port()}" }},
          {{ name = "c", workers = 1 }},
        ]""")


def test_nodes_with_addresses_sum_and_the_model_is_the_stars(lab):
    file = addressed(lab)
    lab.start("certs", file).ends()
    assert "each of the 3 workers that sum" in lab.start("check", file).ends().stdout
    star = lab.train(file, "--set", "exchange.kind=star")
    for node in [lab.node(file, name, "--overwrite") for name in ("hub", "a", "b", "c")]:
        node.ends()
    assert lab.summary()["model_sha256"] == star["model_sha256"]
    assert lab.summary()["bytes_down"] < star["bytes_down"] / 5
    assert lab.train(file, "--processes", "--overwrite")["model_sha256"] == star["model_sha256"]


def test_an_owner_is_killed_and_comes_back(lab):
    file = addressed(lab, f"fault = [{paced('c')}]")
    lab.start("certs", file).ends()
    endless = ("--set", "run.steps=1000000", "--set", "run.eval_every=10")
    hub, owner, *_ = [lab.node(file, name, *endless) for name in ("hub", "a", "b", "c")]
    lab.wait_for_progress()
    owner.kill()
    hub.says("worker-0 is lost: its connection has closed")
    lab.wait_for_progress()
    lab.node(file, "a", *endless).says("has answered")
    for _ in range(3):
        lab.wait_for_progress()
    hub.popen.send_signal(signal.SIGINT)
    hub.ends(130)
    assert "cannot reach" not in hub.stderr
    assert lab.summary()["actors"]["worker-0"]["state"] == "finished"
