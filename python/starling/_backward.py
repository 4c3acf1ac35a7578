"""Notices the end of each backward pass, as DistributedDataParallel does."""

import contextlib
from collections.abc import Callable, Iterable

import torch

_engine = torch.autograd.Variable._execution_engine


class BackwardHook:
    """Within `backward()`, calls `at_gradient` with each of `parameters` that gets a gradient, and
    then `at_end`."""

    def __init__(
        self,
        parameters: Iterable[torch.Tensor],
        at_gradient: Callable[[torch.Tensor], None],
        at_end: Callable[[], None],
        cleanup: contextlib.ExitStack,
    ) -> None:
        self._at_gradient = at_gradient
        self._at_end = at_end
        self._queued_in: set[int] = set()
        self._is_due = False
        for parameter in parameters:
            # A frozen parameter takes no hook, but keeps one for when it is unfrozen.
            was_training = parameter.requires_grad
            handle = parameter.requires_grad_().register_post_accumulate_grad_hook(self._take)
            parameter.requires_grad_(was_training)
            cleanup.enter_context(handle)

    def _take(self, parameter: torch.Tensor) -> None:
        self._note()
        self._at_gradient(parameter)

    def _note(self, *_: object) -> None:
        task = torch._C._current_graph_task_id()
        if task not in self._queued_in:
            self._queued_in.add(task)
            self._is_due = True
            _engine.queue_callback(self._end_task)

    def _end_task(self) -> None:
        # Reentrant checkpointing runs a backward pass inside a node of the real one.
        if (outer := torch._C._current_autograd_node()) is not None:
            outer.register_hook(self._note)
        else:  # A DDP wrapper's callback writes the gradients too, so this must come after it.
            _engine.queue_callback(self._end_pass)

    def _end_pass(self) -> None:
        self._queued_in.clear()
        if self._is_due:
            self._is_due = False
            self._at_end()
