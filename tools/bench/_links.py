"""Network namespaces on a switch, each with a link of 100 Mbit/s both ways. It takes root."""

import contextlib
import os
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Host:
    address: str = "127.0.0.1"
    interface: str = "lo"
    space: str | None = None

    @property
    def prefix(self) -> list[str]:
        """For a command that is to run there."""
        return ["ip", "netns", "exec", self.space] if self.space else []


def _run(words: str) -> None:
    subprocess.run(words.split(), check=True)


@contextlib.contextmanager
def shaped_hosts(count: int) -> Iterator[list[Host]]:
    switch = f"starling-{os.getpid()}"
    hosts = [Host(f"10.78.0.{index + 1}", "eth0", f"{switch}-{index}") for index in range(count)]
    with contextlib.ExitStack() as undo:
        for space in [switch, *(host.space for host in hosts)]:
            _run(f"ip netns add {space}")
            undo.callback(_run, f"ip netns delete {space}")
        _run(f"ip -n {switch} link add switch up type bridge")
        for index, host in enumerate(hosts):
            cable = f"type veth peer eth0 netns {host.space}"
            _run(f"ip -n {switch} link add port{index} up master switch {cable}")
            _run(f"ip -n {host.space} address add {host.address}/24 dev eth0")
            _run(f"ip -n {host.space} link set eth0 up")
            _run(f"ip -n {host.space} link set lo up")
            for end in (f"{switch} qdisc add dev port{index}", f"{host.space} qdisc add dev eth0"):
                _run(f"tc -n {end} root tbf rate 100mbit burst 16kb latency 200ms")
        yield hosts
