"""A rule, an attack and a model of your own, in the simulator.

python study.py
starling sweep ../liars.toml --over aggregation.rule=median,sign_vote \
    --over fault.0.attack=reverse,drift --seeds 3 -- python study.py
"""

from pathlib import Path

import fashion
import torch
from torch import nn

import starling


def sign_vote(gradients: torch.Tensor, f: int, size: float = 0.01) -> torch.Tensor:
    return size * gradients.sign().sum(dim=0).sign()


def drift(honest: torch.Tensor, own: torch.Tensor, f: int, by: float = 2.0) -> torch.Tensor:
    return honest.mean(dim=0) - by * honest.std(dim=0, correction=0)


def net() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Dropout(0.1), nn.Linear(784, 10))


starling.register_rule("sign_vote", sign_vote)
starling.register_attack("drift", drift)
result = starling.simulate(
    Path(__file__).parents[1] / "liars.toml",
    model=net,
    dataset=fashion.dataset("train"),
    test_dataset=fashion.dataset("t10k"),
)
print(result.summary["test_accuracy"])
