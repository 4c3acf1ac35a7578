"""Network namespaces that are far apart. It takes root.

Not every kernel can delay packets, so a thread does: each host has a TUN device, and the thread
passes on what those are given, half a round trip later.
"""

import collections
import contextlib
import fcntl
import os
import select
import struct
import threading
import time
from collections.abc import Iterator, Sequence

from _links import Host, run_words

# From linux/if_tun.h. With the offloads, a packet has up to 64 kB, so that Python keeps up.
_SET_INTERFACE, _SET_OFFLOAD = 0x400454CA, 0x400454D0
_TUN_WITH_OFFLOAD_HEADER, _CHECKSUM_AND_SEGMENTATION = 0x5001, 0x03
_IP = 10  # Where that header begins.


def _pass_on(devices: Sequence[int], seconds: float, is_over: threading.Event) -> None:
    under_way: collections.deque[tuple[float, bytes]] = collections.deque()
    while not is_over.is_set():
        pause = max(0, under_way[0][0] - time.monotonic()) if under_way else 0.1
        for device in select.select(devices, [], [], pause)[0]:
            if (packet := os.read(device, 1 << 17))[_IP] >> 4 == 4:
                under_way.append((time.monotonic() + seconds, packet))
        while under_way and under_way[0][0] <= time.monotonic():
            packet = under_way.popleft()[1]
            os.write(devices[packet[_IP + 19] - 1], packet)  # By the destination's last byte.


@contextlib.contextmanager
def distant_hosts(count: int, round_trip_seconds: float) -> Iterator[list[Host]]:
    name = f"far{os.getpid()}"
    hosts = [
        Host(f"10.79.0.{index + 1}", name, f"starling-{name}-{index}") for index in range(count)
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
        thread = threading.Thread(target=_pass_on, args=(devices, round_trip_seconds / 2, is_over))
        thread.start()
        undo.callback(thread.join)
        undo.callback(is_over.set)
        yield hosts
