"""Pesters the port of a node while it trains, and fails if that costs the node much."""

import argparse
import contextlib
import json
import os
import random
import re
import socket
import ssl
import struct
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

SPELL_SECONDS = 4
CORE_SHARE_GROWTH_MAX = 0.1
MEMORY_GROWTH_MAX = 1.1
CLUSTER = """
run = {{ steps = 3000, eval_every = 100 }}
model.hidden = [64]
protocol.kind = "sync"
network = {{ timeout = "3s"{tls} }}
fault = [{{ kind = "delay", delay = "10ms", targets = ["edge"], duration = "20s" }}]
node = [
  {{ name = "hub", servers = 1, address = "127.0.0.1:{port}" }},
  {{ name = "edge", workers = 1 }},
]
"""


class Cost(NamedTuple):
    core_share: float
    peak_mebibytes: float


def openings() -> list[bytes]:
    client_hello = ssl.MemoryBIO()
    context = ssl.create_default_context()
    with contextlib.suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), client_hello, server_hostname="hub").do_handshake()
    return [
        b"GET / HTTP/1.1\r\nHost: hub\r\n\r\n",
        random.Random(1).randbytes(1 << 20),
        struct.pack("<IB", 2**32 - 1, 1) + bytes(1 << 20),
        client_hello.read(),
        *[b""] * 200,
    ]


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def spell(pid: int, port: int, calls: list[bytes]) -> Cost:
    before, began = cpu_seconds(pid), time.monotonic()
    with contextlib.ExitStack() as lines:
        for words in calls:
            line = lines.enter_context(socket.create_connection(("127.0.0.1", port), 10))
            with contextlib.suppress(ConnectionError):
                line.sendall(words)
        time.sleep(SPELL_SECONDS)
    share = (cpu_seconds(pid) - before) / (time.monotonic() - began)
    peak = int(re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0])
    return Cost(share, peak / 1024)


def pester(starling: Path, folder: Path, has_tls: bool) -> bool:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    file = folder / "strangers.toml"
    file.write_text(CLUSTER.format(port=port, tls=", tls = {}" if has_tls else ""))
    subprocess.run([starling, "certs", file], check=True, capture_output=True)
    command = [str(starling), "node", str(file), "--out", str(folder), "--name"]
    hub, _ = nodes = [
        subprocess.Popen([*command, name], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        for name in ("hub", "edge")
    ]
    try:
        time.sleep(1.5 * SPELL_SECONDS)
        spells = {"before": [], "meanwhile": openings(), "after": []}
        costs = {when: spell(hub.pid, port, calls) for when, calls in spells.items()}
        hub.wait(300)
    finally:
        for node in nodes:
            node.kill()
            node.wait()
    status = json.loads((folder / "summary.json").read_text())["status"]
    print(f"{'TLS' if has_tls else 'plain'}: the run has {status}")
    for when, cost in costs.items():
        print(f"  {when:<11}{cost.core_share:.0%} of a core, peak {cost.peak_mebibytes:.0f} MiB")
    return status == "finished" and all(
        cost.core_share <= costs["before"].core_share + CORE_SHARE_GROWTH_MAX
        and cost.peak_mebibytes <= MEMORY_GROWTH_MAX * costs["before"].peak_mebibytes
        for cost in costs.values()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("starling", type=Path, help="the starling command")
    starling = parser.parse_args().starling
    for has_tls in (False, True):
        with tempfile.TemporaryDirectory() as folder:
            if not pester(starling, Path(folder), has_tls):
                raise SystemExit("the strangers have disturbed the node")


if __name__ == "__main__":
    main()
