"""100 MB there and back at a round trip of 100 ms, beside one TCP connection. It takes root.

Not every kernel can delay packets, so this program does: it sends those that a TUN device gets back
into it, half a round trip later and with their addresses swapped. One namespace is thus both ends.
"""

import collections
import fcntl
import os
import select
import socket
import statistics
import struct
import subprocess
import sys
import threading
import time
from functools import partial

from _launch import Job, running
from _links import Host, switched_hosts
from _race import Bench, Figures, Row

NEAR, FAR = "10.79.0.1", "10.79.0.2"
ROUND_TRIP_SECONDS = 0.1
VALUES = 25_000_000
MEGABITS = 2 * VALUES * 32 / 1e6
ROUNDS = 5  # The first two only open the windows.

# From linux/if_tun.h. With the offloads, a packet has up to 64 kB, so that Python keeps up.
_SET_INTERFACE, _SET_OFFLOAD = 0x400454CA, 0x400454D0
_TUN_WITH_OFFLOAD_HEADER, _CHECKSUM_AND_SEGMENTATION = 0x5001, 0x03
_SOURCE = 10 + 12  # Where that address is: after the offload header, within IPv4's.


def _reflect() -> None:
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, _SET_INTERFACE, struct.pack("16sH", b"far", _TUN_WITH_OFFLOAD_HEADER))
    fcntl.ioctl(device, _SET_OFFLOAD, _CHECKSUM_AND_SEGMENTATION)
    for words in (f"address add {NEAR}/24 dev far", "link set far up txqueuelen 10000"):
        subprocess.run(["ip", *words.split()], check=True)
    print("ready", flush=True)
    swapped = socket.inet_aton(FAR) + socket.inet_aton(NEAR)
    under_way: collections.deque[tuple[float, memoryview]] = collections.deque()
    while True:
        pause = max(0, under_way[0][0] - time.monotonic()) if under_way else None
        readable = select.select([device, sys.stdin], [], [], pause)[0]
        if sys.stdin in readable:
            return
        if readable and (packet := os.read(device, 1 << 17))[10] >> 4 == 4:
            under_way.append((time.monotonic() + ROUND_TRIP_SECONDS / 2, memoryview(packet)))
        while under_way and under_way[0][0] <= time.monotonic():
            due = under_way.popleft()[1]
            os.writev(device, [due[:_SOURCE], swapped, due[_SOURCE + 8 :]])


def _echo() -> None:
    """Prints the seconds of each round."""
    payload, room = bytes(4 * VALUES), bytearray(4 * VALUES)

    def answer() -> None:
        with listener.accept()[0] as caller:
            while caller.recv_into(room, len(room), socket.MSG_WAITALL):
                caller.sendall(payload)

    with socket.create_server((NEAR, 0)) as listener:
        threading.Thread(target=answer).start()
        with socket.create_connection((FAR, listener.getsockname()[1])) as call:
            for _ in range(ROUNDS):
                began = time.monotonic()
                call.sendall(payload)
                call.recv_into(room, len(room), socket.MSG_WAITALL)
                print(time.monotonic() - began)


def _one_connection(host: Host) -> Figures:
    printed = subprocess.check_output([*host.prefix, sys.executable, __file__, "echo"], timeout=300)
    return {"Mbit/s": MEGABITS / statistics.median(map(float, printed.split()[2:]))}


def _steps(bench: Bench, host: Host, has_tls: bool) -> Figures:
    """A server and a worker that computes nothing."""
    with running(Job(2), [host] * 2) as run:
        file = run.folder / "cluster.toml"
        file.write_text(f"""
            run = {{steps = {ROUNDS}, eval_every = 1, threads = 1, out = "{run.folder}"}}
            model = {{kind = "synthetic", parameters = {VALUES}}}
            network.{"tls = {}" if has_tls else "insecure = true"}
            node = [
                {{name = "hub", servers = 1, address = "{FAR}:7400", listen = "{NEAR}:7400"}},
                {{name = "edge", workers = 1}},
            ]
        """)
        if has_tls:
            subprocess.run([bench.starling, "certs", file], check=True, capture_output=True)
        for rank, name in enumerate(("hub", "edge")):
            run.start(rank, bench.starling, "node", file, "--name", name)
        last, second = (
            run.await_line(lambda line, step=step: line["step"] == step and "event" not in line)  # type: ignore[misc]
            for step in (ROUNDS, 2)
        )
        return {"Mbit/s": MEGABITS * (ROUNDS - 2) / (last["seconds"] - second["seconds"])}


def compare(bench: Bench) -> list[Row]:
    with switched_hosts(1) as (host,):
        command = [*host.prefix, sys.executable, __file__, "reflect"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as link:
            assert link.stdout
            link.stdout.readline()
            found = bench.race(
                {
                    "one TCP connection": partial(_one_connection, host),
                    "": partial(_steps, bench, host, has_tls=False),
                    ", under TLS": partial(_steps, bench, host, has_tls=True),
                }
            )
    peer, theirs = "one TCP connection", found.pop("one TCP connection")["Mbit/s"]
    work = "100 MB there and back, a round trip of 100 ms"
    return [Row(work + how, "Mbit/s", own["Mbit/s"], peer, theirs, 3) for how, own in found.items()]


if __name__ == "__main__":
    {"reflect": _reflect, "echo": _echo}[sys.argv[1]]()
