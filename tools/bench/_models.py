"""What _loop.py trains. Each comes with a function that gives its loss for a step's batch."""

import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any

import fashion
import torch
from torch import nn

Loss = Callable[[nn.Module, int], torch.Tensor]


def mlp(hidden: Sequence[int], rank: int, workers: int) -> tuple[nn.Module, Loss]:
    shapes = itertools.pairwise([784, *hidden, 10])
    layers = [part for shape in shapes for part in (nn.Linear(*shape), nn.ReLU())]
    images, labels = (part[rank::workers] for part in fashion.dataset("train").tensors)

    def loss(module: nn.Module, step: int) -> torch.Tensor:
        rows = slice(first := step * 64 % (len(labels) - 63), first + 64)
        return nn.functional.cross_entropy(module(images[rows]), labels[rows])

    return nn.Sequential(nn.Flatten(), *layers[:-1]), loss


def transformer(rank: int) -> tuple[nn.Module, Loss]:
    """25 million parameters, on one sequence of 64 random bytes."""
    blocks = [nn.TransformerEncoderLayer(512, 8, 2048, 0, batch_first=True) for _ in range(8)]
    draws = torch.Generator().manual_seed(rank)

    def loss(module: nn.Module, _: int) -> torch.Tensor:
        text = torch.randint(256, (1, 65), generator=draws)
        return nn.functional.cross_entropy(module(text[:, :-1])[0], text[0, 1:])

    return nn.Sequential(nn.Embedding(256, 512), *blocks, nn.Linear(512, 256)), loss


class _Sleep(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, value: torch.Tensor, _: torch.Tensor, layer: Any) -> torch.Tensor:  # noqa: ANN401
        context.layer = layer
        time.sleep(layer.seconds / 3)
        return value.clone()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None]:  # noqa: ANN401
        time.sleep(context.layer.seconds * 2 / 3)
        return gradient, context.layer.noise.clone(), None


class _Sleeper(nn.Module):  # type: ignore[misc]
    def __init__(self, noise: torch.Tensor, seconds: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros_like(noise))
        self.noise, self.seconds = noise, seconds

    def forward(self, value: torch.Tensor) -> torch.Tensor:
        return _Sleep.apply(value, self.weight, self)


def sleeper(rank: int, seconds: float, parameters: int = 1 << 23) -> tuple[nn.Module, Loss]:
    """16 layers, which sleep as a host does while its GPU computes."""
    noise = torch.randn(parameters // 16, generator=torch.Generator().manual_seed(rank))
    layers = [_Sleeper(noise, seconds / 16) for _ in range(16)]
    return nn.Sequential(*layers), lambda module, _: module(torch.zeros(()))
