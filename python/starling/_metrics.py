"""What a loop measures, in the form that metrics.jsonl takes."""

from collections.abc import Callable, Mapping
from typing import SupportsFloat, TypeAlias

import torch

from starling import _core
from starling._errors import SetupError

Evaluator: TypeAlias = Callable[[torch.nn.Module], Mapping[str, SupportsFloat] | SupportsFloat]

_RESERVED = ("step", "seconds", "actor", "event")


def number_of(value: SupportsFloat) -> float:
    return float(value.detach() if isinstance(value, torch.Tensor) else value)


def checked(metrics: Mapping[str, SupportsFloat]) -> list[tuple[str, float]]:
    if len(metrics) > _core.METRICS_MAX:
        raise SetupError(f"a line of metrics takes at most {_core.METRICS_MAX}; log fewer at once")
    numbers = []
    for name, value in metrics.items():
        if name in _RESERVED or len(name.encode()) > _core.METRIC_NAME_BYTES_MAX:
            raise SetupError(
                f"a metric cannot be named {name!r}; use up to {_core.METRIC_NAME_BYTES_MAX} "
                f"bytes, and none of {', '.join(_RESERVED)}"
            )
        try:
            numbers.append((name, number_of(value)))
        except (TypeError, ValueError, RuntimeError):
            raise SetupError(f"the metric {name} is not one number; reduce it to one") from None
    return numbers


def score(model: torch.nn.Module, evaluate: Evaluator) -> list[tuple[str, float]]:
    """Leaves the modules' modes and the CPU's random numbers as they were."""
    modes = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            result = evaluate(model.eval())
    finally:
        for module, mode in modes.items():
            module.training = mode
    named = result if isinstance(result, Mapping) else {"score": result}
    return checked({f"test_{name.removeprefix('test_')}": named[name] for name in named})
