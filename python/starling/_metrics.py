"""What a loop measures, in the form that metrics.jsonl takes."""

from collections.abc import Callable, Mapping
from typing import SupportsFloat, TypeAlias

import torch

from starling._errors import SetupError

Evaluator: TypeAlias = Callable[[torch.nn.Module], Mapping[str, SupportsFloat] | SupportsFloat]


def number_of(value: SupportsFloat) -> float:
    return float(value.detach() if isinstance(value, torch.Tensor) else value)


def numbers_of(metrics: Mapping[str, SupportsFloat]) -> list[tuple[str, float]]:
    numbers = []
    for name, value in metrics.items():
        try:
            numbers.append((name, number_of(value)))
        except (TypeError, ValueError, RuntimeError):
            raise SetupError(f"the metric {name} is not one number; reduce it to one") from None
    return numbers


def score(model: torch.nn.Module, evaluate: Evaluator) -> list[tuple[str, float]]:
    """Calls `evaluate`, and then restores the modules' modes and the CPU's random generator."""
    modes = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            result = evaluate(model.eval())
    finally:
        for module, mode in modes.items():
            module.training = mode
    named = result if isinstance(result, Mapping) else {"score": result}
    return numbers_of({f"test_{name.removeprefix('test_')}": named[name] for name in named})
