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

    def shape(self, megabits: int) -> None:
        switch, port = self._port()
        for end in (f"{switch} qdisc replace dev {port}", f"{self.space} qdisc replace dev eth0"):
            _run(f"tc -n {end} root tbf rate {megabits}mbit burst 16kb latency 200ms")

    def cut_off(self, is_cut_off: bool) -> None:
        """Those that are cut off reach only each other."""
        switch, port = self._port()
        _run(f"ip -n {switch} link set {port} master {'island' if is_cut_off else 'switch'}")

    def _port(self) -> tuple[str, str]:
        switch, _, index = str(self.space).rpartition("-")
        return switch, f"port{index}"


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
        for bridge in ("switch", "island"):
            _run(f"ip -n {switch} link add {bridge} up type bridge")
        for index, host in enumerate(hosts):
            cable = f"type veth peer eth0 netns {host.space}"
            _run(f"ip -n {switch} link add port{index} up master switch {cable}")
            _run(f"ip -n {host.space} address add {host.address}/24 dev eth0")
            _run(f"ip -n {host.space} link set eth0 up")
            _run(f"ip -n {host.space} link set lo up")
            host.shape(100)
        yield hosts
