"""Pesters the port of a node while it trains, and reports what that costs the node."""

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

SPELL_SECONDS = 4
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


def spell(pid: int, port: int, calls: list[bytes]) -> str:
    before, began = cpu_seconds(pid), time.monotonic()
    with contextlib.ExitStack() as lines:
        for words in calls:
            line = lines.enter_context(socket.create_connection(("127.0.0.1", port), 10))
            with contextlib.suppress(ConnectionError):
                line.sendall(words)
        time.sleep(SPELL_SECONDS)
    share = (cpu_seconds(pid) - before) / (time.monotonic() - began)
    peak = int(re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0])
    return f"{share:.0%} of a core, peak {peak / 1024:.0f} MiB"


def pester(starling: Path, folder: Path, has_tls: bool) -> None:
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
        for when, calls in (("before", []), ("meanwhile", openings()), ("after", [])):
            print(f"{'TLS' if has_tls else 'plain':<7}{when:<11}{spell(hub.pid, port, calls)}")
        hub.wait(300)
        print("the run has", json.loads((folder / "summary.json").read_text())["status"])
    finally:
        for node in nodes:
            node.kill()
            node.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("starling", type=Path, help="the starling command")
    starling = parser.parse_args().starling
    for has_tls in (False, True):
        with tempfile.TemporaryDirectory() as folder:
            pester(starling, Path(folder), has_tls)


if __name__ == "__main__":
    main()
