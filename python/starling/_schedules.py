"""Keeps a learning-rate scheduler in step with the run."""

import copy
import gc
from collections.abc import Iterator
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
        self._first_position = self._position = self._count() or 0
        self._left_at = self._count()

    def move_to(self, position: int) -> None:
        if self._count() != self._left_at:
            raise SetupError(
                "Starling steps the scheduler that join was given; take scheduler.step() out of "
                'the loop, or pass it as state={"scheduler": scheduler} instead'
            )
        if position < self._first_position:
            raise SetupError(
                f"the scheduler has taken {self._first_position} steps already, and the run only "
                f"{position}; give join a new one, which it steps to where the run is"
            )
        if position < self._position:  # The server has gone back to a checkpoint.
            first = copy.deepcopy(self._first_state, self._keeping_optimizer())
            self._scheduler.load_state_dict(first)
            apply_settings(self._scheduler.optimizer, self._first_settings)
            self._position = self._first_position
        for _ in range(position - self._position):
            self._scheduler.step()
        self._position = position
        self._left_at = self._count()

    def _count(self) -> int | None:
        return getattr(self._scheduler, "last_epoch", None)

    def _keeping_optimizer(self) -> dict[int, Any]:
        return {id(self._scheduler.optimizer): self._scheduler.optimizer}


def warn_unless_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Warns if, after some steps, nothing has stepped a scheduler that `join` was not given."""
    counts = [
        getattr(other, "last_epoch", 1)
        for other in gc.get_objects()
        if issubclass(type(other), LRScheduler) and getattr(other, "optimizer", None) is optimizer
    ]
    if all(count <= 0 for count in counts):
        log.warning(
            "nothing steps your scheduler, so the learning rate stays at %g; pass it as "
            "scheduler= or, if you step it once an epoch, in state=",
            optimizer.param_groups[0]["lr"],
        )


def check_for_strays(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer | None
) -> list[torch.optim.Optimizer]:
    """Returns the optimizers of this model that Starling was not given, if it can ignore them."""
    names = {id(own): name for name, own in model.named_parameters() if own.requires_grad}

    def held_by(holder: torch.optim.Optimizer) -> set[str]:
        groups = getattr(holder, "param_groups", [])
        return {names[id(own)] for group in groups for own in group["params"] if id(own) in names}

    def strays() -> Iterator[torch.optim.Optimizer]:
        for other in gc.get_objects():
            if (
                issubclass(type(other), torch.optim.Optimizer)
                and other is not optimizer
                and held_by(other)
            ):
                yield other

    if not any(strays()):
        return []
    gc.collect()
    ignored = []
    for stray in strays():
        name = type(stray).__name__
        if optimizer is not None and stray.param_groups is optimizer.param_groups:
            continue  # One wraps the other.
        if optimizer is not None and (left_out := held_by(stray) - held_by(optimizer)):
            raise SetupError(
                f"{min(left_out)} is in a second optimizer, a {name}, and so would not be shared; "
                "use one optimizer with a group for each part, or delete the second"
            )
        if any("initial_lr" in group for group in stray.param_groups):
            raise SetupError(
                f"a scheduler drives a {name} over this model that join was not given, and so "
                "would do nothing; pass that as optimizer=, or delete both"
            )
        if optimizer is None:
            log.warning("your %s is not used, since join was not given it as optimizer=", name)
            ignored.append(stray)
    return ignored
