"""A byte-level transformer, and text that every machine with Python has: its standard library."""

import functools
import sysconfig
from pathlib import Path

import torch
from torch import nn

CONTEXT = 64


@functools.cache
def _texts() -> tuple[torch.Tensor, torch.Tensor]:
    """For training, and held out: every tenth file."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    parts = [own for own in files if own not in files[::10]], files[::10]
    train, held_out = (
        torch.frombuffer(bytearray().join(map(Path.read_bytes, own)), dtype=torch.uint8)
        for own in parts
    )
    return train, held_out


def _windows(text: torch.Tensor, count: int, draws: torch.Generator) -> torch.Tensor:
    starts = torch.randint(len(text) - CONTEXT, (count, 1), generator=draws)
    return text[starts + torch.arange(CONTEXT + 1)].long()


class _Block(nn.Module):  # type: ignore[misc]
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.project = nn.Linear(width, width)
        self.mix = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        heads = self.attend(values).unflatten(-1, (3, -1, 32)).permute(2, 0, 3, 1, 4)
        seen = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        values = values + self.project(seen.transpose(1, 2).flatten(2))
        return values + self.mix(values)


class Transformer(nn.Module):  # type: ignore[misc]
    """It takes windows of text, and returns the loss of predicting each next byte."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.embedding = nn.Parameter(0.05 * torch.randn(256, width))
        self.places = nn.Parameter(0.05 * torch.randn(CONTEXT, width))
        blocks = [_Block(width) for _ in range(depth)]
        self.layers = nn.Sequential(*blocks, nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        scores = self.layers(nn.functional.embedding(windows[:, :-1], self.embedding) + self.places)
        return nn.functional.cross_entropy(scores.flatten(0, 1), windows[:, 1:].flatten())


def batch(count: int, draws: torch.Generator) -> torch.Tensor:
    return _windows(_texts()[0], count, draws)


def held_out_loss(model: Transformer, count: int = 512) -> float:
    with torch.no_grad():
        return float(model(_windows(_texts()[1], count, torch.Generator().manual_seed(0))))
