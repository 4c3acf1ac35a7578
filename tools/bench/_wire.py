"""100 MB there and back on loopback: Starling's wire, Gloo's send and recv, and torch RPC."""

import functools
import json
import multiprocessing
import os
import subprocess
import tempfile
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from _race import Bench, Figures, Row, median_seconds
from torch.distributed import rpc

VALUES = 25_000_000
GIGABYTES = 2 * VALUES * 4 / 1e9


def _timed(round_trip: Callable[[], object]) -> float:
    median_seconds(round_trip, 2)
    return median_seconds(round_trip, 7)


def _gloo_end(rank: int, rendezvous: str) -> float:
    dist.init_process_group("gloo", rendezvous, timedelta(minutes=1), world_size=2, rank=rank)
    payload = torch.ones(VALUES)
    moves = (dist.send, dist.recv) if rank == 0 else (dist.recv, dist.send)
    seconds = _timed(lambda: [move(payload, 1 - rank) for move in moves])
    dist.barrier()
    dist.destroy_process_group()
    return seconds


def _echo(payload: torch.Tensor) -> torch.Tensor:
    return payload


def _rpc_end(rank: int, rendezvous: str) -> float:
    # Over TCP like the others, as between machines. It would otherwise share memory.
    options = rpc.TensorPipeRpcBackendOptions(
        init_method=rendezvous, _transports=["uv"], _channels=["basic"]
    )
    rpc.init_rpc(f"end-{rank}", rank=rank, world_size=2, rpc_backend_options=options)
    payload = torch.ones(VALUES)
    seconds = _timed(lambda: rpc.rpc_sync("end-1", _echo, (payload,))) if rank == 0 else 0
    rpc.shutdown()
    return seconds


def _between_two(end: Callable[[int, str], float]) -> Figures:
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["TP_SOCKET_IFNAME"] = "lo"
    with (
        tempfile.TemporaryDirectory() as folder,
        multiprocessing.get_context("spawn").Pool(2) as pool,
    ):
        ends = [(rank, Path(folder, "rendezvous").as_uri()) for rank in (0, 1)]
        return {"GB/s": GIGABYTES / pool.starmap_async(end, ends, chunksize=1).get(300)[0]}


def compare(bench: Bench) -> list[Row]:
    def starling() -> Figures:
        command = [str(bench.starling), "bench", "wire", "--json", f"--parameters={VALUES}"]
        plain, secured, shared = json.loads(subprocess.check_output(command, timeout=300))
        return {"GB/s": plain["GB/s"], "TLS": secured["GB/s"], "memory": shared["GB/s"]}

    peers = {"Gloo": (_gloo_end, 0.6), "torch RPC": (_rpc_end, 2)}
    sides = {name: functools.partial(_between_two, end) for name, (end, _) in peers.items()}
    found = bench.race({"Starling": starling, **sides})
    work, ours = "100 MB there and back", found["Starling"]
    return [
        *(
            Row(work, "GB/s", ours["GB/s"], name, found[name]["GB/s"], aim)
            for name, (_, aim) in peers.items()
        ),
        Row(f"{work}, under TLS", "GB/s", ours["TLS"], "without TLS", ours["GB/s"], 0.4),
        Row(f"{work}, in shared memory", "GB/s", ours["memory"], "TCP", ours["GB/s"]),
    ]
