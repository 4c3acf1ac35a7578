"""Network namespaces that are far apart. It takes root.

Not every kernel can delay packets, so a thread does: each host has a TUN device, and the thread
passes on what those are given, half a round trip later.
"""

import collections
import contextlib
import fcntl
import math
import os
import select
import struct
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from _links import Host, run_words

# From linux/if_tun.h. With the offloads, a packet has up to 64 kB, so that Python keeps up.
_SET_INTERFACE, _SET_OFFLOAD = 0x400454CA, 0x400454D0
_TUN_WITH_OFFLOAD_HEADER, _CHECKSUM_AND_SEGMENTATION = 0x5001, 0x03
_IP = 10  # Where that header begins.


@dataclass(frozen=True)
class DistantHost(Host):
    inbox: collections.deque[tuple[float, bytes]] = field(default_factory=collections.deque)
    download: list[float] = field(default_factory=lambda: [math.inf])  # Bytes per second.

    def limit_download(self, megabits: float) -> None:
        self.download[0] = megabits * 1e6 / 8

    def send(self, packet: bytes, due: float) -> None:
        """It waits behind the others, or is dropped if that would take over 0.2 s."""
        start = max(due, self.inbox[-1][0]) if self.inbox else due
        if start - due < 0.2:
            self.inbox.append((start + len(packet) / self.download[0], packet))


def _pass_on(
    hosts: Sequence[DistantHost], devices: Sequence[int], seconds: float, is_over: threading.Event
) -> None:
    while not is_over.is_set():
        due = min((host.inbox[0][0] for host in hosts if host.inbox), default=math.inf)
        for device in select.select(devices, [], [], min(max(0, due - time.monotonic()), 0.1))[0]:
            if (packet := os.read(device, 1 << 17))[_IP] >> 4 == 4:
                # By the destination's last byte.
                hosts[packet[_IP + 19] - 1].send(packet, time.monotonic() + seconds)
        for host, device in zip(hosts, devices, strict=True):
            while host.inbox and host.inbox[0][0] <= time.monotonic():
                os.write(device, host.inbox.popleft()[1])


@contextlib.contextmanager
def distant_hosts(count: int, round_trip_seconds: float) -> Iterator[list[DistantHost]]:
    name = f"far{os.getpid()}"
    hosts = [
        DistantHost(f"10.79.0.{index + 1}", name, f"starling-{name}-{index}")
        for index in range(count)
    ]
    devices = []
    with contextlib.ExitStack() as undo:
        for host in hosts:
            run_words(f"ip netns add {host.space}")
            undo.callback(run_words, f"ip netns delete {host.space}")
            devices.append(device := os.open("/dev/net/tun", os.O_RDWR))
            undo.callback(os.close, device)
            request = struct.pack("16sH22x", name.encode(), _TUN_WITH_OFFLOAD_HEADER)
            fcntl.ioctl(device, _SET_INTERFACE, request)
            fcntl.ioctl(device, _SET_OFFLOAD, _CHECKSUM_AND_SEGMENTATION)
            run_words(f"ip link set {name} netns {host.space}")
            run_words(f"ip -n {host.space} address add {host.address}/24 dev {name}")
            run_words(f"ip -n {host.space} link set {name} up txqueuelen 10000")
            run_words(f"ip -n {host.space} link set lo up")
        is_over = threading.Event()
        thread = threading.Thread(
            target=_pass_on, args=(hosts, devices, round_trip_seconds / 2, is_over)
        )
        thread.start()
        undo.callback(thread.join)
        undo.callback(is_over.set)
        yield hosts
