"""Saves and restores the objects of a loop that are not the model."""

import itertools
import os
import pickle
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import torch
from torch.optim.lr_scheduler import LRScheduler

from starling import _schedules
from starling._errors import SetupError, log

_KEPT_MAX = 3
_FORMAT = 1
# The first keys of the pickle. Loading the file of another experiment would import its classes.
_HEAD = re.compile(rb"PK.*formatq\x01K.(?:X....run_idq.X....([0-9a-f]{16}))?", re.DOTALL)
_NO_ID = "0" * 16  # As on a run that goes on from a checkpoint without one.


@runtime_checkable
class Stateful(Protocol):
    def state_dict(self) -> Mapping[str, Any]: ...
    def load_state_dict(self, state: Any, /) -> object: ...  # noqa: ANN401


class LoopState:
    """docs/checkpoints.md describes the files."""

    def __init__(
        self,
        folder: Path,
        run_id: Callable[[], str],
        objects: Mapping[str, Stateful],
        optimizer: torch.optim.Optimizer | None,
        *,
        optimizer_has_state: bool,
    ) -> None:
        self._folder = folder
        self._run_id = run_id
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
        """From this run's file nearest to that step. At the start of a run, all are out of date."""
        run_id = self._run_id()
        if step == 0:
            self._remove_all_but([])
        elif (saved := self._load_nearest(step, run_id)) is not None:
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
        run_id = self._run_id()
        saved = {
            "format": _FORMAT,
            "run_id": run_id,
            "objects": {name: own.state_dict() for name, own in self._objects.items()},
            "optimizer": self._optimizer.state_dict() if self._optimizer else None,
            "leads": self._leads(batch),
        }
        self._folder.mkdir(parents=True, exist_ok=True)
        partial = self._folder / "next.starling-partial"
        with partial.open("wb") as out:
            torch.save(saved, out, pickle_protocol=2)
            out.flush()
            os.fsync(out.fileno())
        newest = self._folder / f"step-{step:013}.pt"
        _make_room_for(newest)
        partial.replace(newest)
        own = [at for at, file in self._files().items() if at <= step and _run_of(file) == run_id]
        self._remove_all_but(sorted(own)[-_KEPT_MAX:])

    def _remove_all_but(self, steps: list[int]) -> None:
        for step, file in self._files().items():
            if step not in steps and _is_own(file):
                file.unlink(missing_ok=True)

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

    def _load_nearest(self, step: int, run_id: str) -> dict[str, Any] | None:
        files = self._files()
        for saved_at in sorted(files, key=lambda other: abs(other - step)):
            if (theirs := _run_of(files[saved_at])) != run_id:
                if theirs is None:
                    log.warning(
                        "%s is damaged: it does not begin as a loop's state", files[saved_at]
                    )
                continue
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


def _run_of(file: Path) -> str | None:
    """The id of the run that has saved the file, or None if it is not a loop's state."""
    try:
        with file.open("rb") as stream:
            found = _HEAD.match(stream.read(256))
    except OSError:
        return None
    return None if found is None else (found[1] or b"").decode() or _NO_ID


def _is_own(file: Path) -> bool:
    return not file.is_symlink() and _run_of(file) is not None


def _make_room_for(file: Path) -> None:
    """Renames anything of that name that Starling has not saved."""
    if os.path.lexists(file) and not _is_own(file):
        names = (file.with_suffix(f".yours-{number}.pt") for number in itertools.count(1))
        place = file.rename(next(name for name in names if not os.path.lexists(name)))
        log.warning("Starling needs the name %s, so your file of that name is now %s", file, place)
