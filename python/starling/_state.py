"""Saves and restores the objects of a loop that are not the model."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import torch
from torch.optim.lr_scheduler import LRScheduler

from starling import _core, _schedules
from starling._errors import SetupError, log

_FORMAT = 1


@runtime_checkable
class Stateful(Protocol):
    def state_dict(self) -> Mapping[str, Any]: ...
    def load_state_dict(self, state: Any, /) -> object: ...  # noqa: ANN401


class LoopState:
    """The contents of the files that docs/checkpoints.md describes under Loops."""

    def __init__(
        self,
        files: _core.LoopCheckpoints,
        objects: Mapping[str, Stateful],
        optimizer: torch.optim.Optimizer | None,
        *,
        optimizer_has_state: bool,
    ) -> None:
        self._files = files
        self._objects = objects
        self._schedulers = {
            name: own
            for name, own in objects.items()
            if isinstance(own, LRScheduler) and hasattr(own, "last_epoch")
        }
        # A scheduler keeps its rates in the optimizer. Without one, the script's settings hold.
        self._restores_settings = any(isinstance(own, LRScheduler) for own in objects.values())
        is_wanted = optimizer_has_state or self._restores_settings
        is_listed = any(own is optimizer for own in objects.values())
        self._optimizer = optimizer if is_wanted and not is_listed else None
        self._counts_at_start: dict[str, int] = {}
        self._per_batch: set[str] = set()
        self._batches_here = 0

    def restore(self, step: int, batch: int) -> None:
        """Loads this run's file that is nearest to `step`. At step 0, all files are outdated."""
        if step == 0:
            self._files.clear()
        elif (
            not self._files.load_nearest(step, lambda file: self._try_load(file, batch))
            and self._objects
            and batch > 0
        ):
            log.warning(
                "%s has nothing for %s, which start afresh although the run is at step %d; "
                "a scheduler that is passed as scheduler= needs no file",
                *(self._files.folder, ", ".join(self._objects), step),
            )
        self._counts_at_start = {name: own.last_epoch for name, own in self._schedulers.items()}

    def count_batch(self) -> bool:
        """Returns whether to save now. Two batches show whether a scheduler steps once a batch."""
        self._batches_here += 1
        return self._batches_here == 2 and bool(self._schedulers)

    def save(self, step: int, batch: int) -> None:
        if self._batches_here and (self._objects or self._optimizer):
            self._files.save(step, lambda file, run_id: self._write(file, run_id, batch))

    def _write(self, file: Path, run_id: str, batch: int) -> None:
        # loop_checkpoints.cpp reads the first two keys from the bytes, so their order and the
        # pickle's protocol are part of the format.
        saved = {
            "format": _FORMAT,
            "run_id": run_id,
            "objects": {name: own.state_dict() for name, own in self._objects.items()},
            "optimizer": self._optimizer.state_dict() if self._optimizer else None,
            "leads": self._leads(batch),
        }
        with file.open("wb") as out:
            torch.save(saved, out, pickle_protocol=2)

    def _leads(self, batch: int) -> dict[str, int]:
        """How far each scheduler that is stepped once a batch is ahead of this worker's count."""
        leads = {}
        for name, own in self._schedulers.items():
            due = self._counts_at_start[name] + self._batches_here
            has_moved = own.last_epoch > self._counts_at_start[name]
            if due - own.last_epoch in (0, 1) and (has_moved or name in self._per_batch):
                leads[name] = due - batch
        return leads

    def _try_load(self, file: Path, batch: int) -> bool:
        try:
            # Not weights_only: the file is this node's own, and may hold any of its objects.
            saved: dict[str, Any] = torch.load(file, "cpu", weights_only=False)
        except (RuntimeError, OSError, EOFError, pickle.UnpicklingError) as damage:
            log.warning("%s is damaged: %s", file, damage)
            return False
        if saved["format"] != _FORMAT:
            raise SetupError(f"{file} is from a later Starling; resume with that")
        self._adopt(saved, batch)
        return True

    def _adopt(self, saved: dict[str, Any], batch: int) -> None:
        if self._optimizer and saved["optimizer"]:
            settings = _schedules.settings_of(self._optimizer)
            self._optimizer.load_state_dict(saved["optimizer"])
            if not self._restores_settings:
                _schedules.apply_settings(self._optimizer, settings)
        for name, own in self._objects.items():
            if name in saved["objects"]:
                own.load_state_dict(saved["objects"][name])
            else:
                log.warning("%s has nothing for %s, which starts afresh", self._files.folder, name)
        self._per_batch = saved["leads"].keys() & self._schedulers.keys()
        for name in self._per_batch:
            scheduler = self._schedulers[name]
            for _ in range(batch + saved["leads"][name] - scheduler.last_epoch):
                scheduler.step()
