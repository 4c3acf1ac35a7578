"""Keeps a learning-rate scheduler in step with the run."""

import copy
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from starling._errors import SetupError

_Mark = tuple[dict[str, Any], list[dict[str, Any]]]  # A scheduler's state, and its optimizer's.


def settings_of(optimizer: torch.optim.Optimizer) -> list[dict[str, Any]]:
    return [
        {key: copy.deepcopy(value) for key, value in group.items() if key != "params"}
        for group in optimizer.param_groups
    ]


def apply_settings(optimizer: torch.optim.Optimizer, settings: list[dict[str, Any]]) -> None:
    for group, own in zip(optimizer.param_groups, settings, strict=True):
        group.update(copy.deepcopy(own))


class _Mover:
    """Steps a scheduler forwards or, from its first state, to an earlier step."""

    def __init__(self, scheduler: LRScheduler) -> None:
        self.scheduler = scheduler
        self.first_position = self.count() or 0
        self._first = self._mark()

    def count(self) -> int | None:
        return getattr(self.scheduler, "last_epoch", None)

    def move(self, position: int, target: int) -> None:
        if target < position:
            self._go_back_to(self._first)
            position = self.first_position
        for _ in range(target - position):
            self.scheduler.step()

    def _mark(self) -> _Mark:
        state = copy.deepcopy(self.scheduler.state_dict(), self._keeping_optimizer())
        return state, settings_of(self.scheduler.optimizer)

    def _go_back_to(self, mark: _Mark) -> None:
        self.scheduler.load_state_dict(copy.deepcopy(mark[0], self._keeping_optimizer()))
        apply_settings(self.scheduler.optimizer, mark[1])

    def _keeping_optimizer(self) -> dict[int, Any]:
        return {id(self.scheduler.optimizer): self.scheduler.optimizer}


class Follower(_Mover):
    """Steps the scheduler of `join` to wherever the run is, whoever took the steps in between."""

    def __init__(self, scheduler: LRScheduler) -> None:
        if isinstance(scheduler, ReduceLROnPlateau):
            raise SetupError(
                "ReduceLROnPlateau goes by a metric, not by the step; "
                "use starling.attach, and step it yourself"
            )
        super().__init__(scheduler)
        self._position = self.first_position
        self._left_at = self.count()

    def move_to(self, position: int) -> None:
        if self.count() != self._left_at:
            raise SetupError(
                "Starling steps the scheduler that join was given; take scheduler.step() out of "
                "the loop, or use starling.attach"
            )
        if position < self.first_position:
            raise SetupError(
                f"the scheduler has taken {self.first_position} steps already, and the run only "
                f"{position}; give join a new one, which it steps to where the run is"
            )
        self.move(self._position, position)
        self._position = position
        self._left_at = self.count()


class _Pace(_Mover):
    """A scheduler that the loop steps. For as long as the loop is seen to do so once in each of its
    steps, the scheduler is also stepped for those that the loop has missed."""

    def __init__(self, scheduler: LRScheduler) -> None:
        super().__init__(scheduler)
        self.lead: int | None = None  # Its count less the loop's position, if it keeps pace.
        self._last_count: int | None = None
        self._next_lead = self._streak = 0
        self._before_step: tuple[int, _Mark] | None = None

    def restart(self, lead: int | None) -> None:
        self.lead, self._last_count, self._streak = lead, None, 0

    def observe(self, position: int, *, may_stand_still: bool) -> None:
        count = self.scheduler.last_epoch
        self._streak = self._streak + 1 if count - 1 == self._last_count else 0
        if count == self._last_count:
            self.lead, self._next_lead = None, count - position
        elif self._last_count is None:  # A new scheduler in a run under way has missed it all.
            self._next_lead = count if count <= 1 and position > 0 else count - position
        if self._streak >= 2 and self.lead is None:
            self.lead = self._next_lead
        before = self._before_step
        if before and before[0] == position and self.lead is not None:
            self._go_back_to(before[1])
        self.move_to(position)
        self._last_count = self.scheduler.last_epoch
        self._before_step = (position, self._mark()) if may_stand_still else None

    def move_to(self, position: int) -> None:
        if self.lead is not None:
            # OneCycleLR refuses a step past its last, and the loop may yet take one.
            last = getattr(self.scheduler, "total_steps", math.inf) - 1
            self.move(self.scheduler.last_epoch, int(min(position + self.lead, last)))


class Paces:
    """Of those among some objects that go by the step. Its `state_dict` has their leads."""

    def __init__(self, objects: Mapping[str, object]) -> None:
        self._paces = {
            name: _Pace(own)
            for name, own in objects.items()
            if isinstance(own, LRScheduler)
            and hasattr(own, "last_epoch")
            and not isinstance(own, ReduceLROnPlateau)
        }
        self._told: dict[str, int] = {}

    def observe(self, position: int, *, may_stand_still: bool = False) -> None:
        """The loop is about to take the step at this position. If that `may_stand_still`, it can be
        the same for the next step, which must then undo a scheduler's step cheaply."""
        for pace in self._paces.values():
            pace.observe(position, may_stand_still=may_stand_still)

    def move_to(self, position: int) -> None:
        for pace in self._paces.values():
            pace.move_to(position)

    def take_news(self) -> bool:
        """Whether a lead has changed since the last call, and so should be saved."""
        before, self._told = self._told, self.state_dict()
        return before != self._told

    def state_dict(self) -> dict[str, int]:
        return {name: pace.lead for name, pace in self._paces.items() if pace.lead is not None}

    def load_state_dict(self, leads: Mapping[str, int]) -> None:
        for name, pace in self._paces.items():
            pace.restart(leads.get(name))
        self._told = self.state_dict()
