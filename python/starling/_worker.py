"""The loop's side of a run."""

import atexit
import contextlib
import itertools
import math
import os
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import TracebackType
from typing import SupportsFloat

import torch

from starling import _batches, _core, _metrics, _schedules, _updates
from starling._departure import Departure
from starling._errors import Error, SetupError, log, raise_unless_finished
from starling._replica import Replica, Values
from starling._state import LoopState, Stateful

_POLL_SECONDS = 0.1  # How soon a wait answers a signal.


def _refuse_stray_step(*_: object) -> None:
    raise SetupError("join was not given this optimizer; pass it as optimizer=, and do not step it")


class Worker:
    """This process's place in a run, as a worker or a gossip peer. `starling.join` makes one.

    Use it from one thread, as a context manager.
    """

    def __init__(
        self,
        membership: _core.Membership,
        replica: Replica,
        follower: _schedules.Follower | None,
        state: Mapping[str, Stateful],
        evaluate: _metrics.Evaluator | None,
    ) -> None:
        self._membership = membership
        self._replica = replica
        self._follower = follower
        self._evaluate = evaluate
        self._pid = os.getpid()
        self._work: _core.Assignment | None = None  # What to train on, while the run is on.
        self._result: Values | None = None
        self._state: LoopState | None = None
        self._put_off: _core.Assignment | None = None  # To score.
        self._scored_step: int | None = None
        self._used: set[int] = set()
        self._step = self._batch = self._checkpoints = self._bytes_sent = self._staleness = 0
        self._calls = self._idle_calls = 0
        self._seconds_waiting = 0.0
        self._is_stepping = self._has_left = False
        self._cleanup = contextlib.ExitStack()
        self._departure = Departure(membership)
        atexit.register(self._leave_at_exit)
        try:
            self._start(state)
        except BaseException as error:
            self._leave(error)
            raise

    @property
    def rank(self) -> int:
        """From 0, as the cluster file fixes it. Also 0 in a process that only serves."""
        return self._seat.rank

    @property
    def world_size(self) -> int:
        """How many workers or peers the cluster file has, whether or not all are there."""
        return self._terms.trainers

    @property
    def running(self) -> bool:
        """False once the run has finished, or this process has left it."""
        return self._work is not None or self._scored_step is not None

    @property
    def steps(self) -> int:
        """Where the run is: how many updates the model has had, from all workers."""
        return self._step if self._scored_step is None else self._scored_step

    @property
    def total_steps(self) -> int:
        """Where the run ends: the file's `run.steps`."""
        return self._terms.steps

    @property
    def stats(self) -> dict[str, float]:
        """Numbers for a logger of your own. docs/python.md says what each is."""
        return {
            "step": self._step,
            "batches": self._batch,
            "staleness": self._staleness,
            "bytes_sent": self._bytes_sent,
            "seconds": time.monotonic() - self._started_at,
            "seconds_waiting": self._seconds_waiting,
        }

    def step(self, loss: SupportsFloat | None = None, examples: int | None = None) -> bool:
        """Takes the place of `optimizer.step()` and `zero_grad()`. Returns `running`.

        It sends the gradients, or takes a local step, and loads any new parameters.

        Args:
            loss: For the metrics and the progress line.
            examples: How many the gradient is the mean of. Gradients then weigh by it.

        Raises:
            RunFailed, RunInterrupted: The run has ended, and not by finishing.
        """
        if self._work is None:
            self._pass_idle_step()
            return False
        if examples is not None and not 0 < examples < 2**31:
            raise SetupError(f"examples={examples}: give the size of the batch, or leave it out")
        if self._calls == 0:
            for stray in _schedules.check_for_strays(self._replica.module, self._replica.optimizer):
                self._cleanup.enter_context(stray.register_step_pre_hook(_refuse_stray_step))
        if self._calls == 2 and self._has_unknown_scheduler:
            _schedules.warn_unless_stepped(self._replica.optimizer)
        self._replica.check_gradients()
        self._calls += 1
        self._is_stepping = True
        update = self._updater.take(
            math.nan if loss is None else _metrics.number_of(loss), examples or 0
        )
        self._is_stepping = False
        self._replica.zero_grad()
        self._batch += 1
        is_save_due = self._state is not None and self._state.count_batch()
        checkpoints = self._checkpoints
        has_sent = update is not None
        if update is not None:
            self._send(self._work, update)
            del update  # Its memory can then hold the next model.
        if has_sent or self._membership.has_news():
            self._exchange()
        self._follow_schedule()
        if self._state and (is_save_due or checkpoints != self._checkpoints):
            self._state.save(self._step, self._batch)
        return self.running

    def batches(
        self, loader: Iterable[_batches.Batch], per_step: int = 1
    ) -> Iterator[_batches.Batch]:
        """Yields from `loader`, epoch after epoch, until the run is over.

        A worker that is restarted goes on where it was, even on another machine. A sampler or
        dataset with `set_epoch` is told each epoch.

        Args:
            per_step: How many batches the loop takes for each `step()`.
        """
        source = _batches.cycle(loader, self._batch * per_step)
        while self.running:
            calls = self._calls
            for unused in itertools.count():
                if not self.running or self._calls != calls:
                    break
                if unused == 100 * per_step:
                    log.warning("%d batches have gone by without worker.step(); call it", unused)
                yield next(source)

    def log(
        self, metrics: Mapping[str, SupportsFloat] | None = None, /, **more: SupportsFloat
    ) -> None:
        """Adds a line to the run's metrics.jsonl, while it is `running`. It never waits."""
        self._membership.note(self.steps, False, _metrics.checked({**(metrics or {}), **more}))

    def close(self) -> None:
        """Leaves the run, as the end of the `with` block does.

        A process that also hosts a server or a peer waits here until the run is over.
        """
        self._leave(None)

    def __enter__(self) -> "Worker":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        self._leave(error)

    # -- Starting ----------------------------------------------------------------------------------

    def _start(self, state: Mapping[str, Stateful]) -> None:
        values = self._receive()
        self._terms, self._seat = self._membership.terms(), self._membership.seat()
        self._started_at = self._loaded_at = time.monotonic()
        if self._terms.threads:
            torch.set_num_threads(self._terms.threads)
        if values is None:
            return
        parameters, optimizer = self._replica.parameters, self._replica.optimizer
        takes_steps = self._terms.own_optimizer == _core.OptimizerRole.TAKES_STEPS
        self._updater: _updates.Updater = (
            _updates.LocalSteps(parameters, optimizer, self._terms.local_steps, self._seat.gpu)
            if takes_steps
            else _updates.Gradients(parameters, optimizer, self._seat.gpu)
        )
        self._cleanup.callback(self._updater.close)
        if optimizer is not None:
            self._cleanup.enter_context(optimizer.register_step_pre_hook(self._refuse_other_steps))
            optimizer._opt_called = True  # Or its schedulers would warn that it has not stepped.
        node = Path(os.fsdecode(self._terms.out), "nodes", self._seat.node)
        self._state = LoopState(
            node / "checkpoints" / "loop",
            self._membership.run_id,
            state,
            optimizer,
            optimizer_has_state=takes_steps,
        )
        with self._updater.on_masters():
            self._state.restore(self._step, self._batch)
        self._warn_of_restarted_schedule(state)
        self._replica.zero_grad()
        self._begin(values)
        self._follow_schedule()

    def _refuse_other_steps(self, *_: object) -> None:
        if not self._is_stepping:
            raise SetupError(
                "worker.step() takes the place of optimizer.step(); remove that or, for "
                "scaler.step(optimizer), call scaler.unscale_(optimizer) before worker.step()"
            )

    def _warn_of_restarted_schedule(self, state: Mapping[str, Stateful]) -> None:
        optimizer = self._replica.optimizer
        is_scheduled = optimizer is not None and "initial_lr" in optimizer.param_groups[0]
        is_known = self._follower or any(hasattr(own, "optimizer") for own in state.values())
        self._has_unknown_scheduler = is_scheduled and not is_known
        if self._batch > 0 and self._has_unknown_scheduler:
            log.warning(
                "the run is at step %d, and your scheduler is where your script has put it; "
                "pass it as scheduler= to have it follow the run",
                self._step,
            )

    # -- Training ----------------------------------------------------------------------------------

    def _send(self, work: _core.Assignment, update: _updates.Update) -> None:
        if self._terms.has_memory:  # What is left of an earlier gradient may still be on its way.
            self._used |= set(range(len(self._replica.parameters))) - update.unused
        self._membership.contribute(
            work.id,
            (
                update.values,
                *self._replica.buffers.changes(
                    self._terms.buffer_momentum, self._terms.may_be_stale
                ),
            ),
            update.examples,
            update.loss,
            time.monotonic() - self._loaded_at,
            update.groups,
            sorted(update.unused - self._used),
        )

    def _exchange(self) -> None:
        began, before = time.monotonic(), self._step
        if (values := self._receive()) is not None:
            self._begin(values)
            self._staleness = max(0, self._step - before - 1)
        self._seconds_waiting += time.monotonic() - began

    def _receive(self) -> Values | None:
        """Waits for values to train from. If the run is over instead, it loads the result."""
        self._work = None
        if (put_off := self._put_off) is not None:
            self._put_off = None
            self._score(put_off)
        while not self._membership.is_over():
            if (work := self._membership.next(_POLL_SECONDS)) is None:
                continue
            if work.purpose == _core.Purpose.SCORE:
                self._score(work)
                continue
            self._step = work.step
            self._bytes_sent = max(self._bytes_sent, work.bytes_sent)
            if work.purpose == _core.Purpose.TRAIN:
                self._work, self._batch, self._checkpoints = work, work.batch, work.checkpoints
                return work.take_values()
            self._result = work.take_values()
            self._replica.load(self._result)
        raise_unless_finished(
            *self._membership.outcome(), is_supervised=self._membership.terms().is_supervised
        )
        return None

    def _begin(self, values: Values) -> None:
        self._replica.load(values)
        self._updater.begin(values[0])
        self._loaded_at = time.monotonic()

    def _score(self, work: _core.Assignment) -> None:
        if self._evaluate is None:
            return
        # Inside `join`, what the function uses may not be there yet.
        if self._calls == 0 and work.step < self._membership.terms().steps:
            self._put_off = work
            return
        self._replica.load(work.take_values())
        self._scored_step = work.step
        try:
            scores = _metrics.score(self._replica.module, self._evaluate)
        finally:
            self._scored_step = None
        self._replica.zero_grad()
        self._membership.note(work.step, True, scores)

    def _follow_schedule(self) -> None:
        if self._follower and self.running:
            self._follower.move_to(self._step * self._terms.local_steps + self._updater.taken)

    def _pass_idle_step(self) -> None:
        if self._has_left:
            raise Error("this worker has left its run; call step() only inside the `with` block")
        self._replica.zero_grad()
        self._idle_calls += 1
        if self._idle_calls == 2:
            log.warning("the run is over, so step() does nothing; stop when it returns False")

    # -- Leaving -----------------------------------------------------------------------------------

    def _leave_at_exit(self) -> None:
        self._leave(getattr(sys, "last_value", None))

    def _send_rest(self) -> None:
        if self._work is not None and (update := self._updater.cut_short()) is not None:
            self._send(self._work, update)
            self._exchange()

    def _leave(self, error: BaseException | None) -> None:
        if self._has_left or os.getpid() != self._pid:
            return
        self._has_left = True
        atexit.unregister(self._leave_at_exit)
        with self._cleanup:
            self._cleanup.callback(self._departure.complete)
            try:
                if error is None:
                    self._send_rest()
                has_simply_ended = self._departure.announce(error)
                if self._state:
                    self._state.save(self._step, self._batch)
                while has_simply_ended and (values := self._receive()) is not None:
                    self._replica.load(values)
            except BaseException as second:
                self._departure.announce(second)
                raise
            finally:
                self._work = None
        if self._result:  # A loop that went on after the end has changed its buffers.
            self._replica.load(self._result)
            self._result = None
