"""100 MB there and back at a round trip of 100 ms, beside one TCP connection. It takes root."""

import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from functools import partial

from _delay import distant_hosts
from _launch import Job, running
from _links import Host
from _race import Bench, Figures, Row

VALUES = 25_000_000
MEGABITS = 2 * VALUES * 32 / 1e6
ROUNDS = 5  # The first two only open the windows.
PORT = 7400  # Each host has a namespace of its own.


def _answer(address: str) -> None:
    room = bytearray(4 * VALUES)
    with socket.create_server((address, PORT)) as listener:
        print("listening", flush=True)
        with listener.accept()[0] as caller:
            while caller.recv_into(room, len(room), socket.MSG_WAITALL):
                caller.sendall(room)


def _call(address: str) -> None:
    """Prints the seconds of each round."""
    room = bytearray(4 * VALUES)
    with socket.create_connection((address, PORT)) as call:
        for _ in range(ROUNDS):
            began = time.monotonic()
            call.sendall(room)
            call.recv_into(room, len(room), socket.MSG_WAITALL)
            print(time.monotonic() - began)


def _one_connection(hosts: Sequence[Host]) -> Figures:
    answer, call = (
        [*host.prefix, sys.executable, __file__, part, hosts[0].address]
        for host, part in zip(hosts, ("answer", "call"), strict=True)
    )
    with subprocess.Popen(answer, stdout=subprocess.PIPE) as far_end:
        assert far_end.stdout
        far_end.stdout.readline()
        seconds = subprocess.check_output(call, timeout=300).split()[2:]
    return {"Mbit/s": MEGABITS / statistics.median(map(float, seconds))}


def _steps(bench: Bench, hosts: Sequence[Host], *, has_tls: bool) -> Figures:
    """A server, and a worker that computes nothing."""
    with running(Job(2), hosts) as run:
        file = run.folder / "cluster.toml"
        file.write_text(f"""
            run = {{steps = {ROUNDS}, eval_every = 1, threads = 1, out = "{run.folder}"}}
            model = {{kind = "synthetic", parameters = {VALUES}}}
            network.{"tls = {}" if has_tls else "insecure = true"}
            node = [
                {{name = "hub", servers = 1, address = "{hosts[0].address}:{PORT}"}},
                {{name = "edge", workers = 1}},
            ]
        """)
        if has_tls:
            subprocess.run([bench.starling, "certs", file], check=True, capture_output=True)
        for rank, name in enumerate(("hub", "edge")):
            run.start(rank, bench.starling, "node", file, "--name", name)
        run.await_line(lambda line: line["step"] == ROUNDS)
        times = {line["step"]: line["seconds"] for line in run.lines() if "event" not in line}
        return {"Mbit/s": MEGABITS * (ROUNDS - 2) / (times[ROUNDS] - times[2])}


def compare(bench: Bench) -> list[Row]:
    peer, work = "one TCP connection", "100 MB there and back, a round trip of 100 ms"
    with distant_hosts(2, 0.1) as hosts:
        found = bench.race(
            {
                peer: partial(_one_connection, hosts),
                work: partial(_steps, bench, hosts, has_tls=False),
                f"{work}, under TLS": partial(_steps, bench, hosts, has_tls=True),
            }
        )
    theirs = found.pop(peer)["Mbit/s"]
    return [Row(name, "Mbit/s", own["Mbit/s"], peer, theirs, 3) for name, own in found.items()]


if __name__ == "__main__":
    {"answer": _answer, "call": _call}[sys.argv[1]](sys.argv[2])
