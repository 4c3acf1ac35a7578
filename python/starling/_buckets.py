"""Sends a gradient bucket by bucket, while the backward pass is still making the rest."""

import bisect
import itertools
from collections.abc import Callable, Sequence

import torch

from starling import _flat
from starling._core import Flat


class Buckets:
    """Where each parameter lies among the buckets of a flat gradient."""

    def __init__(self, parameters: Sequence[torch.Tensor], ends: Sequence[int]) -> None:
        self.parameters = list(parameters)
        self.size = ends[-1]
        self.places = {id(own): index for index, own in enumerate(parameters)}
        firsts = list(itertools.accumulate((own.numel() for own in parameters), initial=0))
        self.spans = [
            range(bisect.bisect_right(ends, first), bisect.bisect_left(ends, end) + 1)
            if first < end
            else range(0)
            for first, end in itertools.pairwise(firsts)
        ]
        self.counts = [sum(bucket in span for span in self.spans) for bucket in range(len(ends))]


class EarlyGradient:
    """That of one backward pass. Each part moves into the flat gradient, and `.grad` then is a view
    of that, so the model has no second copy of its gradients."""

    def __init__(
        self, buckets: Buckets, gpu: int | None, scale: float, send: Callable[[Flat, int], None]
    ) -> None:
        self._buckets = buckets
        self._scale = scale
        self._send = send
        self._flat = Flat(buckets.size, False, gpu)
        self._views = _flat.views_of(self._flat, buckets.parameters)
        self._missing = list(buckets.counts)
        self._taken: dict[int, tuple[torch.Tensor, int]] = {}  # Each `.grad`, and its version.
        self._newest: int | None = None
        self._is_sound = True

    def note(self, parameter: torch.Tensor) -> None:
        """Takes the one before, since the script's own hooks may yet change this one's gradient."""
        self._take_newest()
        self._newest = self._buckets.places.get(id(parameter))
        self._is_sound &= self._newest not in self._taken

    def finish(self, scale: float) -> tuple[Flat, list[int]] | None:
        """As `flatten_gradients`. None if a gradient has changed since it was taken: reentrant
        checkpointing adds to a tied one twice, and a DDP wrapper writes them all at the end."""
        self._take_newest()
        parameters = self._buckets.parameters
        is_unchanged = all(
            parameters[index].grad is gradient and gradient._version == version
            for index, (gradient, version) in self._taken.items()
        )
        if not (is_unchanged and self._is_sound and scale == self._scale):
            return None
        for index in reversed(range(len(parameters))):
            if index not in self._taken:
                self._take(index)
        return self._flat, [index for index, own in enumerate(parameters) if own.grad is None]

    def _take_newest(self) -> None:
        index, self._newest = self._newest, None
        if index is not None and self._is_sound:
            self._take(index)

    def _take(self, index: int) -> None:
        parameter, view = self._buckets.parameters[index], self._views[index]
        if (gradient := parameter.grad) is None:
            view.zero_()
        else:
            view.copy_(gradient.detach().to_dense())
            if self._scale != 1:
                view.div_(self._scale)
            elif _flat.may_stand_for(view, gradient):
                gradient = parameter.grad = view.data  # It counts its versions by itself.
            self._taken[index] = gradient, gradient._version
        for bucket in reversed(self._buckets.spans[index]):
            self._missing[bucket] -= 1
            if not self._missing[bucket]:
                _flat.hand_back()
                self._send(self._flat, bucket)
