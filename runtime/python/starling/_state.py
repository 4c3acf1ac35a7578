"""Saves and restores the objects of a loop that are not the model."""

import os
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import torch
from torch.optim.lr_scheduler import LRScheduler

from starling import _schedules
from starling._errors import SetupError, log

_KEPT_MAX = 3
_FORMAT = 1


@runtime_checkable
class Stateful(Protocol):
    def state_dict(self) -> Mapping[str, Any]: ...
    def load_state_dict(self, state: Any, /) -> object: ...  # noqa: ANN401


class LoopState:
    """docs/checkpoints.md describes the files."""

    def __init__(
        self,
        folder: Path,
        objects: Mapping[str, Stateful],
        optimizer: torch.optim.Optimizer | None,
        *,
        optimizer_has_state: bool,
    ) -> None:
        self._folder = folder
        self._objects = objects
        self._schedulers = {
            name: own
            for name, own in objects.items()
            if isinstance(own, LRScheduler) and hasattr(own, "last_epoch")
        }
        # A scheduler keeps its rates in the optimizer. Otherwise the script's own count.
        self._restores_settings = any(isinstance(own, LRScheduler) for own in objects.values())
        is_wanted = optimizer_has_state or self._restores_settings
        is_listed = any(own is optimizer for own in objects.values())
        self._optimizer = optimizer if is_wanted and not is_listed else None
        self._counts_at_start: dict[str, int] = {}
        self._per_batch: set[str] = set()
        self._batches_here = 0

    def restore(self, step: int, batch: int) -> None:
        """From the file nearest to that step. At the start of a run, all are out of date."""
        if step == 0:
            for file in self._files().values():
                file.unlink()
        elif (saved := self._load_nearest(step)) is not None:
            self._adopt(saved, batch)
        elif self._objects and batch > 0:
            log.warning(
                "%s has nothing for %s, which start afresh although the run is at step %d; "
                "a scheduler that is passed as scheduler= needs no file",
                *(self._folder, ", ".join(self._objects), step),
            )
        self._counts_at_start = {name: own.last_epoch for name, own in self._schedulers.items()}

    def count_batch(self) -> bool:
        """Returns whether to save now: once a scheduler's pace is known, a crash cannot lose it."""
        self._batches_here += 1
        return self._batches_here == 2 and bool(self._schedulers)

    def save(self, step: int, batch: int) -> None:
        if not self._batches_here or not (self._objects or self._optimizer):
            return
        saved = {
            "format": _FORMAT,
            "objects": {name: own.state_dict() for name, own in self._objects.items()},
            "optimizer": self._optimizer.state_dict() if self._optimizer else None,
            "leads": self._leads(batch),
        }
        self._folder.mkdir(parents=True, exist_ok=True)
        partial = self._folder / "next.partial"
        with partial.open("wb") as out:
            torch.save(saved, out)
            out.flush()
            os.fsync(out.fileno())
        partial.replace(self._folder / f"step-{step:013}.pt")
        files = self._files()
        kept = sorted(other for other in files if other <= step)[-_KEPT_MAX:]
        for other in files.keys() - kept:
            files[other].unlink()

    def _leads(self, batch: int) -> dict[str, int]:
        """How far each scheduler that is stepped once a batch is ahead of this worker's count."""
        leads = {}
        for name, own in self._schedulers.items():
            due = self._counts_at_start[name] + self._batches_here
            has_moved = own.last_epoch > self._counts_at_start[name]
            if due - own.last_epoch in (0, 1) and (has_moved or name in self._per_batch):
                leads[name] = due - batch
        return leads

    def _files(self) -> dict[int, Path]:
        files = self._folder.glob(f"step-{'[0-9]' * 13}.pt")
        return {int(file.stem.removeprefix("step-")): file for file in files}

    def _load_nearest(self, step: int) -> dict[str, Any] | None:
        files = self._files()
        for saved_at in sorted(files, key=lambda other: abs(other - step)):
            try:
                # Not weights_only: the file is this node's own, and may hold any of its objects.
                saved: dict[str, Any] = torch.load(files[saved_at], "cpu", weights_only=False)
            except (RuntimeError, OSError, EOFError, pickle.UnpicklingError) as damage:
                log.warning("%s is damaged: %s", files[saved_at], damage)
                continue
            if saved["format"] != _FORMAT:
                raise SetupError(f"{files[saved_at]} is from a later Starling; resume with that")
            return saved
        return None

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
                log.warning("%s has nothing for %s, which starts afresh", self._folder, name)
        self._per_batch = saved["leads"].keys() & self._schedulers.keys()
        for name in self._per_batch:
            scheduler = self._schedulers[name]
            for _ in range(batch + saved["leads"][name] - scheduler.last_epoch):
                scheduler.step()
