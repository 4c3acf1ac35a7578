"""Network namespaces on a switch, whose links can be shaped and cut. It takes root."""

import contextlib
import itertools
import os
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass

NOBODYS_CARD = "02:00:00:00:00:00"


@dataclass(frozen=True)
class Host:
    address: str = "127.0.0.1"
    interface: str = "lo"
    space: str | None = None

    @property
    def prefix(self) -> list[str]:
        """For a command that is to run there."""
        return ["ip", "netns", "exec", self.space] if self.space else []

    def limit_upload(self, megabits: float) -> None:
        _limit(str(self.space), self.interface, megabits)

    def limit_download(self, megabits: float) -> None:
        switch, _, index = str(self.space).rpartition("-")
        _limit(switch, f"port{index}", megabits)


def run_words(words: str) -> None:
    subprocess.run(words.split(), check=True)


def _limit(space: str, interface: str, megabits: float) -> None:
    bucket = f"tbf rate {megabits}mbit burst {16 if megabits <= 100 else 256}kb latency 200ms"
    run_words(f"ip netns exec {space} tc qdisc replace dev {interface} root {bucket}")


@contextlib.contextmanager
def switched_hosts(count: int) -> Iterator[list[Host]]:
    switch = f"starling-{os.getpid()}"
    hosts = [Host(f"10.78.0.{index + 1}", "eth0", f"{switch}-{index}") for index in range(count)]
    with contextlib.ExitStack() as undo:
        for space in [switch, *(host.space for host in hosts)]:
            run_words(f"ip netns add {space}")
            undo.callback(run_words, f"ip netns delete {space}")
        run_words(f"ip -n {switch} link add switch type bridge")
        run_words(f"ip -n {switch} link set switch up")
        for index, host in enumerate(hosts):
            run_words(f"ip -n {switch} link add port{index} type veth peer eth0 netns {host.space}")
            run_words(f"ip -n {switch} link set port{index} master switch up")
            run_words(f"ip -n {host.space} address add {host.address}/24 dev eth0")
            run_words(f"ip -n {host.space} link set eth0 up")
            run_words(f"ip -n {host.space} link set lo up")
        yield hosts


@contextlib.contextmanager
def shaped_hosts(count: int, megabits: int = 100) -> Iterator[list[Host]]:
    """Each has that rate both ways."""
    with switched_hosts(count) as hosts:
        for host in hosts:
            host.limit_upload(megabits)
            host.limit_download(megabits)
        yield hosts


@contextlib.contextmanager
def own_loopback() -> Iterator[Host]:
    """A namespace with no other link. Its `limit_upload` is shared by all that is sent in it."""
    host = Host(space=f"starling-{os.getpid()}-alone")
    run_words(f"ip netns add {host.space}")
    try:
        run_words(f"ip -n {host.space} link set lo up mtu 1500")
        yield host
    finally:
        run_words(f"ip netns delete {host.space}")


@contextlib.contextmanager
def partition(island: list[Host], mainland: list[Host]) -> Iterator[None]:
    """Packets between the two are misaddressed, so they vanish and the sender is not told."""
    with contextlib.ExitStack() as undo:
        for near, far in ((island, mainland), (mainland, island)):
            for sender, receiver in itertools.product(near, far):
                entry = f"{receiver.address} dev {sender.interface}"
                run_words(f"ip -n {sender.space} neighbour replace {entry} lladdr {NOBODYS_CARD}")
                undo.callback(run_words, f"ip -n {sender.space} neighbour delete {entry}")
        yield
