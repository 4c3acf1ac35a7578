"""`Worker`: the PyTorch front end of `loop_driver`, in runtime/node/loop."""

import atexit
import contextlib
import itertools
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import TracebackType
from typing import SupportsFloat

import torch

from starling import _batches, _core, _metrics, _schedules, _updates
from starling._departure import Departure
from starling._errors import Error, SetupError, log, raise_unless_finished
from starling._replica import Replica, Values
from starling._state import LoopState, Stateful


def _refuse_stray_step(*_: object) -> None:
    raise SetupError("join was not given this optimizer; pass it as optimizer=, and do not step it")


class Worker:
    """This process's place in a run, as a worker or a gossip peer. `starling.join` makes one.

    Use it from one thread, as a context manager.
    """

    def __init__(
        self,
        driver: _core.LoopDriver,
        replica: Replica,
        follower: _schedules.Follower | None,
        state: Mapping[str, Stateful],
        evaluate: _metrics.Evaluator | None,
    ) -> None:
        self._driver = driver
        self._replica = replica
        self._follower = follower
        self._evaluate = evaluate
        self._pid = os.getpid()
        self._result: Values | None = None
        self._state: LoopState | None = None
        self._calls = self._idle_calls = 0
        self._is_stepping = self._has_left = False
        self._cleanup = contextlib.ExitStack()
        self._departure = Departure(driver)
        atexit.register(self._leave_at_exit)
        try:
            self._receive(lambda values: self._set_up(values, state))
            if threads := driver.terms.threads:
                torch.set_num_threads(threads)
        except BaseException as error:
            self._leave(error)
            raise

    @property
    def rank(self) -> int:
        """From 0, as the cluster file fixes it. Also 0 in a process that only serves."""
        return self._driver.rank

    @property
    def world_size(self) -> int:
        """How many workers or peers the cluster file has, whether or not all are there."""
        return self._driver.terms.trainers

    @property
    def running(self) -> bool:
        """False once the run has finished, or this process has left it."""
        return self._driver.is_training or self._driver.is_scoring

    @property
    def steps(self) -> int:
        """Where the run is: how many updates the model has had, from all workers."""
        return self._driver.step

    @property
    def total_steps(self) -> int:
        """Where the run ends: the file's `run.steps`."""
        return self._driver.terms.steps

    @property
    def stats(self) -> dict[str, float]:
        """Numbers for a logger of your own. docs/python.md says what each is."""
        progress = self._driver.progress
        names = ("step", "batches", "staleness", "bytes_sent", "seconds", "seconds_waiting")
        return {name: getattr(progress, name) for name in names}

    def step(self, loss: SupportsFloat | None = None, examples: int | None = None) -> bool:
        """Takes the place of `optimizer.step()` and `zero_grad()`. Returns `running`.

        It sends the gradients, or takes a local step, and loads any new parameters.

        Args:
            loss: For the metrics and the progress line.
            examples: How many the gradient is the mean of. Gradients then weigh by it.

        Raises:
            RunFailed, RunInterrupted: The run has ended, and not by finishing.
        """
        if not self._driver.is_training:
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
        self._driver.count_batch()
        is_save_due = self._state is not None and self._state.count_batch()
        checkpoints = self._driver.progress.checkpoints
        if update is not None:
            self._submit(update)
            del update  # Its memory can then hold the next model.
        self._receive(self._begin)
        self._follow_schedule()
        if is_save_due or checkpoints != self._driver.progress.checkpoints:
            self._save_state()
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
        source = _batches.cycle(loader, self._driver.progress.batches * per_step)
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
        self._driver.log(_metrics.numbers_of({**(metrics or {}), **more}))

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

    def _set_up(self, values: Values, state: Mapping[str, Stateful]) -> None:
        """Runs when the first weights have come, since only then are the run's terms known."""
        parameters, optimizer = self._replica.parameters, self._replica.optimizer
        terms, gpu, progress = self._driver.terms, self._driver.gpu, self._driver.progress
        self._updater: _updates.Updater = (
            _updates.LocalSteps(parameters, optimizer, terms.local_steps, gpu)
            if terms.optimizer_takes_steps
            else _updates.Gradients(parameters, optimizer, gpu)
        )
        self._cleanup.callback(self._updater.close)
        if optimizer is not None:
            self._cleanup.enter_context(optimizer.register_step_pre_hook(self._refuse_other_steps))
            optimizer._opt_called = True  # Or its schedulers would warn that it has not stepped.
        self._state = LoopState(
            self._driver.checkpoints(),
            state,
            optimizer,
            optimizer_has_state=terms.optimizer_takes_steps,
        )
        with self._updater.on_masters():
            self._state.restore(progress.step, progress.batches)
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
        if self._driver.progress.batches > 0 and self._has_unknown_scheduler:
            log.warning(
                "the run is at step %d, and your scheduler is where your script has put it; "
                "pass it as scheduler= to have it follow the run",
                self.steps,
            )

    # -- Training ----------------------------------------------------------------------------------

    def _submit(self, update: _updates.Update) -> None:
        self._driver.submit(
            update.values,
            self._replica.buffers.state(self._driver.terms.may_be_stale),
            update.examples,
            update.loss,
            update.groups,
            sorted(update.unused),
        )

    def _receive(self, begin: Callable[[Values], None]) -> None:
        """Passes any new weights to `begin`. Raises if the run is over, and has not finished."""
        if not self._driver.receive(begin, self._score, self._finish):
            is_supervised = self._driver.terms.is_supervised
            raise_unless_finished(*self._driver.result(), is_supervised=is_supervised)

    def _begin(self, values: Values) -> None:
        self._replica.load(values)
        self._updater.begin(values[0])

    def _score(self, values: Values) -> list[tuple[str, float]]:
        assert self._evaluate is not None  # Or the driver would not ask.
        self._replica.load(values)
        scores = _metrics.score(self._replica.module, self._evaluate)
        self._replica.zero_grad()
        return scores

    def _finish(self, values: Values) -> None:
        self._result = values
        self._replica.load(values)

    def _follow_schedule(self) -> None:
        if self._follower and self.running:
            local_steps = self._driver.terms.local_steps
            self._follower.move_to(self.steps * local_steps + self._updater.taken)

    def _save_state(self) -> None:
        if self._state:
            progress = self._driver.progress
            self._state.save(progress.step, progress.batches)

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

    def _submit_unfinished_round(self) -> None:
        if self._driver.is_training and (update := self._updater.cut_short()) is not None:
            self._submit(update)
            self._receive(self._begin)

    def _leave(self, error: BaseException | None) -> None:
        if self._has_left or os.getpid() != self._pid:
            return
        self._has_left = True
        atexit.unregister(self._leave_at_exit)
        with self._cleanup:
            self._cleanup.callback(self._departure.complete)
            try:
                if error is None:
                    self._submit_unfinished_round()
                has_simply_ended = self._departure.announce(error)
                self._save_state()
                if has_simply_ended:
                    self._receive(self._replica.load)
            except BaseException as second:
                self._departure.announce(second)
                raise
        if self._result:  # A loop that went on after the end has changed its buffers.
            self._replica.load(self._result)
            self._result = None
