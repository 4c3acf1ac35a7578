"""Sends a gradient bucket by bucket, while the backward pass is still making the rest."""

import bisect
import itertools
from collections.abc import Callable, Sequence

import torch

from starling import _flat
from starling._core import Flat

_CHECKED_PASSES = 3  # A write through `.grad.data` shows only in the values, which cost a pass.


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
        self.passes = 0
        self.failures = 0  # In a row.
        self.counts = [sum(bucket in span for span in self.spans) for bucket in range(len(ends))]


class EarlyGradient:
    """That of one backward pass. A `.grad` that this pass has made moves into the flat gradient, so
    that there is no second copy. Any other stays, since the script may hold on to it."""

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
        self._is_new = [own.grad is None for own in buckets.parameters]
        self.moved: set[int] = set()
        self._checksums: dict[int, list[int]] = {}
        buckets.passes += 1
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
        is_unchanged = is_unchanged and all(
            _flat.checksums([self._taken[index][0].to_dense()]) == sums
            for index, sums in self._checksums.items()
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
            elif self._is_new[index] and _may_stand_for(view, gradient):
                self.moved.add(index)
                gradient = parameter.grad = view.data  # It counts its versions by itself.
            self._taken[index] = gradient, gradient._version
            if self._buckets.passes <= _CHECKED_PASSES:
                self._checksums[index] = _flat.checksums([gradient.to_dense()])
        for bucket in reversed(self._buckets.spans[index]):
            self._missing[bucket] -= 1
            if not self._missing[bucket]:
                _flat.hand_back()
                self._send(self._flat, bucket)


def _may_stand_for(view: torch.Tensor, gradient: torch.Tensor) -> bool:
    """Starling frees a GPU's memory in its own stream's order, so a script keeps none of that. And
    a gradient that is a view is somebody's, such as DDP's."""
    is_alike = all(
        getattr(gradient, own) == getattr(view, own) for own in ("layout", "dtype", "device")
    )
    is_plain = is_alike and gradient.is_contiguous() and gradient.grad_fn is None
    return (
        is_plain
        and view.is_cpu
        and gradient.untyped_storage().nbytes() == view.nbytes
        and gradient._base is None
    )
