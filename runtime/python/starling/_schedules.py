"""Keeps a learning-rate scheduler in step with the run."""

import copy
import gc
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from starling._errors import SetupError, log


def settings_of(optimizer: torch.optim.Optimizer) -> list[dict[str, Any]]:
    return [
        {key: copy.deepcopy(value) for key, value in group.items() if key != "params"}
        for group in optimizer.param_groups
    ]


def apply_settings(optimizer: torch.optim.Optimizer, settings: list[dict[str, Any]]) -> None:
    for group, own in zip(optimizer.param_groups, settings, strict=True):
        group.update(copy.deepcopy(own))


class Follower:
    """Steps a scheduler to wherever the run is, whoever took the steps in between."""

    def __init__(self, scheduler: LRScheduler) -> None:
        if isinstance(scheduler, ReduceLROnPlateau):
            raise SetupError(
                "ReduceLROnPlateau goes by a metric, not by the step; "
                'step it yourself, and pass it as state={"scheduler": scheduler}'
            )
        self._scheduler = scheduler
        self._first_state = copy.deepcopy(scheduler.state_dict(), self._keeping_optimizer())
        self._first_settings = settings_of(scheduler.optimizer)
        self._position = 0
        self._left_at = self._count()

    def move_to(self, position: int) -> None:
        if self._count() != self._left_at:
            raise SetupError(
                "Starling steps the scheduler that join was given; take scheduler.step() out of "
                'the loop, or pass it as state={"scheduler": scheduler} instead'
            )
        if position < self._position:  # The server has gone back to a checkpoint.
            first = copy.deepcopy(self._first_state, self._keeping_optimizer())
            self._scheduler.load_state_dict(first)
            apply_settings(self._scheduler.optimizer, self._first_settings)
            self._position = 0
        for _ in range(position - self._position):
            self._scheduler.step()
        self._position = position
        self._left_at = self._count()

    def _count(self) -> int | None:
        return getattr(self._scheduler, "last_epoch", None)

    def _keeping_optimizer(self) -> dict[int, Any]:
        return {id(self._scheduler.optimizer): self._scheduler.optimizer}


def check_for_strays(
    parameters: Sequence[torch.Tensor], optimizer: torch.optim.Optimizer | None
) -> None:
    """Looks for an optimizer of these parameters that Starling was not given, and so ignores."""
    own = {id(parameter) for parameter in parameters}

    def strays() -> Iterator[torch.optim.Optimizer]:
        for other in gc.get_objects():
            if issubclass(type(other), torch.optim.Optimizer) and other is not optimizer:
                groups = getattr(other, "param_groups", [])
                if any(id(tensor) in own for group in groups for tensor in group["params"]):
                    yield other

    if not any(strays()):
        return
    gc.collect()
    for stray in strays():
        name = type(stray).__name__
        if optimizer is not None and stray.param_groups is optimizer.param_groups:
            continue  # One wraps the other.
        if any("initial_lr" in group for group in stray.param_groups):
            raise SetupError(
                f"a scheduler drives a {name} over this model that join was not given, and so "
                "would do nothing; pass that as optimizer=, or delete both"
            )
        if optimizer is None:
            log.warning("your %s is not used, since join was not given it as optimizer=", name)
