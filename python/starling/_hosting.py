"""Signals, seeds and exceptions while this process runs a whole cluster that calls it back."""

import contextlib
import random
import signal
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from starling._errors import SetupError


@dataclass
class _Run:
    is_simulated: bool
    thrown: BaseException | None = None


_turn = threading.Lock()
_current: _Run | None = None


@contextlib.contextmanager
def hosting(*, is_simulated: bool) -> Iterator[None]:
    """Raises, once the run has been wound up, what a callback or Ctrl-C has raised in it."""
    global _current
    if not _turn.acquire(blocking=False):
        raise SetupError("another run is under way in this process; for many, use `starling sweep`")
    run = _current = _Run(is_simulated)
    with contextlib.ExitStack() as undo:
        undo.callback(_end_turn)
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.enter_context(_putting_off_ctrl_c(run))
        undo.enter_context(_keeping_generators())
        yield
    if run.thrown is not None:
        raise run.thrown


def should_stop() -> bool:
    return _current is not None and _current.thrown is not None


@contextlib.contextmanager
def callback(seed: int) -> Iterator[None]:
    """Wraps the user's code. Only a simulation seeds it, since other runs have several threads."""
    run = _current
    try:
        if run is not None and run.is_simulated:
            _seed(seed)
        yield
    except BaseException as thrown:
        if run is not None and run.thrown is None:
            run.thrown = thrown
        raise


def _end_turn() -> None:
    global _current
    _current = None
    _turn.release()


@contextlib.contextmanager
def _putting_off_ctrl_c(run: _Run) -> Iterator[None]:
    """A KeyboardInterrupt in a callback would end a worker, which the checkpoint would record."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return

    def note(*_: object) -> None:
        run.thrown = run.thrown or KeyboardInterrupt()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    signal.signal(signal.SIGINT, note)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@contextlib.contextmanager
def _keeping_generators() -> Iterator[None]:
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with torch.random.fork_rng(devices=gpus), contextlib.ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            undo.callback(numpy.random.set_state, numpy.random.get_state())
        yield


def _seed(seed: int) -> None:
    torch.default_generator.manual_seed(seed)  # torch.manual_seed takes longer than a small batch.
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)
