"""What a server is told of a loop's optimizer."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from starling._errors import SetupError

_KINDS = {torch.optim.SGD: "sgd", torch.optim.AdamW: "adamw", torch.optim.Adam: "adamw"}


def describe(optimizer: torch.optim.Optimizer) -> dict[str, object]:
    """As runtime/node/plan/model_description.cpp reads it."""
    if isinstance(optimizer, torch.optim.LBFGS):
        raise SetupError("LBFGS computes gradients of its own; use another optimizer")
    groups = optimizer.param_groups
    extras = [key for key in ("amsgrad", "maximize") if any(group.get(key) for group in groups)]
    if type(optimizer) is torch.optim.Adam and any(
        group["weight_decay"] and not group.get("decoupled_weight_decay") for group in groups
    ):
        extras.append("weight_decay")
    kind = None if extras else _KINDS.get(type(optimizer))
    return {
        "name": " with ".join([type(optimizer).__name__, *extras]),
        "kind": kind,
        "groups": len(groups),
        "momenta": sorted({float(group["momentum"]) for group in groups}) if kind == "sgd" else [],
    }


def describe_attached(optimizers: Sequence[torch.optim.Optimizer]) -> dict[str, object]:
    """What a model's description has, or has otherwise, under `attach`."""
    all_described = [describe(optimizer) for optimizer in optimizers]
    first = all_described[0]
    if len(optimizers) > 1:
        first |= {"name": " beside ".join(str(own["name"]) for own in all_described), "kind": None}
    has_momentum = any(
        group.get("momentum") or group.get("betas", [0])[0]
        for optimizer in optimizers
        for group in optimizer.param_groups
    )
    return {"optimizer": first, "attached": {"has_momentum": bool(has_momentum)}}


def group_settings(group: dict[str, Any]) -> list[float]:
    """In the order of `group_settings`, in actors/algorithms/optimizers/step_settings.hpp."""
    if "betas" in group:
        rest = [group["betas"][0], 0, 0, group["betas"][1], group["eps"]]
    else:
        rest = [group["momentum"], group["dampening"], group["nesterov"], 0, 0]
    settings = [float(value) for value in (group["lr"], group["weight_decay"], *rest)]
    # A schedule that ends at 0 can round to just below it.
    settings[0] = 0 if -1e-12 < settings[0] < 0 else settings[0]
    if not all(0 <= value < math.inf for value in settings):
        given = {key: value for key, value in group.items() if key != "params"}
        raise SetupError(f"the optimizer has a negative or non-finite setting in {given}; mend it")
    return settings
