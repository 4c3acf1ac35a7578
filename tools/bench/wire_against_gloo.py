"""Sends 100 MB there and back on loopback, over Starling's wire and over Gloo, turn by turn."""

import argparse
import json
import multiprocessing
import os
import statistics
import subprocess
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

VALUES = 25_000_000
GIGABYTES = 2 * VALUES * 4 / 1e9
TURNS = 5
# The same as in `starling bench`.
WARM_UP_ROUNDS = 4
TIMED_ROUNDS = 15


def gloo_end(rank: int, rendezvous: Path) -> float:
    """Returns the median time of a round trip."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group(
        "gloo", rendezvous.as_uri(), timedelta(minutes=1), world_size=2, rank=rank
    )
    payload = torch.ones(VALUES)
    seconds = []
    for _ in range(WARM_UP_ROUNDS + TIMED_ROUNDS):
        start = time.perf_counter()
        for move in (dist.send, dist.recv) if rank == 0 else (dist.recv, dist.send):
            move(payload, 1 - rank)
        seconds.append(time.perf_counter() - start)
    dist.barrier()
    dist.destroy_process_group()
    return statistics.median(seconds[WARM_UP_ROUNDS:])


def gloo_rate() -> float:
    with tempfile.TemporaryDirectory() as folder, multiprocessing.Pool(2) as pool:
        ends = [(rank, Path(folder, "rendezvous")) for rank in (0, 1)]
        return GIGABYTES / pool.starmap(gloo_end, ends, chunksize=1)[0]


def starling_rate(starling: Path) -> float:
    command = [str(starling), "bench", "wire", "--json", f"--parameters={VALUES}"]
    return float(json.loads(subprocess.check_output(command, timeout=300))[0]["GB/s"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("starling", type=Path, help="the starling command")
    starling = parser.parse_args().starling
    turns = [(starling_rate(starling), gloo_rate()) for _ in range(TURNS)]
    print(f"100 MB there and back; the median and range of {TURNS} turns")
    for name, unit, values in (
        ("Starling's wire", "GB/s", [ours for ours, _ in turns]),
        ("Gloo send/recv", "GB/s", [theirs for _, theirs in turns]),
        ("ratio", "", [ours / theirs for ours, theirs in turns]),
    ):
        spread = f"({min(values):.2f} to {max(values):.2f})"
        print(f"{name:<32}{statistics.median(values):>9.2f} {unit:<5}{spread}")


if __name__ == "__main__":
    main()
