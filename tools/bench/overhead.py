"""Measures what `attach` costs a lone worker: its speed beside that of the same loop without it."""

import contextlib
import statistics
import tempfile
import time
from pathlib import Path

import torch

import starling

CLUSTER = """
run.steps = 1000
model.kind = "external"
node = [{name = "only", servers = 1, workers = 1}]
"""


def seconds_for_a_step(folder: Path | None) -> float:
    """Of a transformer of 25 million parameters. With a folder, under `attach`."""
    device = starling.device()
    layer = torch.nn.TransformerEncoderLayer(512, 8, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 8).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    batch, steps = (64, 60) if device.type == "cuda" else (1, 6)
    inputs, times = torch.randn(batch, 256, 512, device=device), []
    with contextlib.ExitStack() as run:
        if folder:
            file, out = folder / "cluster.toml", folder / "out"
            worker = starling.attach(
                file, model, optimizer=optimizer, out=out, overwrite=True, quiet=True
            )
            run.enter_context(worker)
        for _ in range(steps):
            began = time.perf_counter()
            loss = model(inputs).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            loss.item()  # Waits for the GPU.
            times.append(time.perf_counter() - began)
    return statistics.median(times)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        (Path(scratch) / "cluster.toml").write_text(CLUSTER)
        ratios = [seconds_for_a_step(None) / seconds_for_a_step(Path(scratch)) for _ in range(3)]
    print(
        f"on {starling.device()}, attach has {statistics.median(ratios):.2f} of one process's speed"
    )
