"""What the Trainer and the Lightning strategy have in common."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from starling import _core, _toml
from starling._errors import log
from starling._worker import Worker


class Placement(TypedDict, total=False):
    """The arguments of `attach` that say where this process takes part."""

    node: str | None
    out: str | os.PathLike[str] | None
    resume: bool | None
    overwrite: bool
    settings: Mapping[str, object] | None
    quiet: bool


def outline(cluster: str | os.PathLike[str] | None, placement: Mapping[str, Any]) -> _core.Outline:
    assignments = _toml.assignments(placement.get("settings"))
    return _core.Outline(os.fsencode(cluster or ""), placement.get("node"), assignments)


class Attributes:
    """Gives some attributes of an object a `state_dict`."""

    def __init__(self, holder: object, *names: str) -> None:
        self._holder = holder
        self._names = [name for name in names if hasattr(holder, name)]

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self._holder, name) for name in self._names}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, value in state.items():
            setattr(self._holder, name, value)


class Progress:
    """Tells a framework when the run is not where the framework's own count of steps is."""

    def __init__(self, first_step: int) -> None:
        self.first_step = first_step  # From a checkpoint of the framework's own, if any.
        self.skipped = 0  # Its steps that more workers than it planned for have made up for.
        self.surplus = 0  # Their gradients that have yet to count as such a step.
        self._position: int | None = None
        self._heals = 0

    def shared(self) -> dict[str, Attributes]:
        return {"progress": Attributes(self, "first_step", "skipped", "surplus")}

    def hasten(self, worker: Worker, schedulers: Sequence[Any], limit: float) -> None:
        """Call it after each step. A step of an open run may have had more batches than the
        framework has planned, and then counts as several, so that epochs and schedules end on time.
        """
        terms = worker._loop.terms
        if not (terms.is_open and terms.is_replica and terms.deals_data) or terms.global_batch:
            return
        self.surplus += max(0, worker._loop.count_merged() - terms.gradients)
        for _ in range(int(min(self.surplus // terms.gradients, limit))):
            self.surplus -= terms.gradients
            self.skipped += 1
            for scheduler in schedulers:
                scheduler.step()

    def take_jump(self, worker: Worker) -> int | None:
        """The framework's right step, at the start and after steps that this loop did not take."""
        before, self._position = self._position, worker._loop.position + self.skipped
        heals, self._heals = self._heals, worker._loop.heals
        is_steady = before is not None and self._position - before in (0, 1)
        is_steady &= heals == self._heals
        return None if is_steady else self.first_step + self._position

    def warn_if_cut_short(self, worker: Worker, planned_steps: float) -> None:
        terms = worker._loop.terms
        steps = self.first_step + terms.steps * terms.local_steps
        if worker.is_main and not terms.has_auto_steps and steps < planned_steps < float("inf"):
            log.warning(
                "the run ends after %d of the script's %d steps; for all of them, remove run.steps",
                *(steps, planned_steps),
            )
