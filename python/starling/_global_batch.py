"""Under `protocol.global_batch`: the batches of this worker's share of each step.

A step always has the same batches, whoever is there. actors/server/batch_shares.hpp says who takes
which.
"""

import copy
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import torch

from starling import _batches
from starling._errors import SetupError
from starling._hand import SharedHand
from starling._loop import Loop
from starling._sampler import Sampler


def batches_in_step(global_batch: int, size: int | None) -> int:
    if size is None:
        raise SetupError(
            "protocol.global_batch needs batches of one size; give the DataLoader a batch_size"
        )
    if global_batch % size:
        raise SetupError(
            f"protocol.global_batch is {global_batch}, and the loader's batches have {size} "
            "examples; make it a multiple of that"
        )
    return global_batch // size


def steps_in_epoch(examples: int, global_batch: int, *, drops_last: bool) -> int:
    return examples // global_batch if drops_last else math.ceil(examples / global_batch)


class Indexed:
    """A loader whose sampler is Starling's. It reads ahead on the guess that the shares stay."""

    def __init__(
        self, loader: Iterable[Any], sampler: Sampler, size: int, count: int, *, drops_last: bool
    ) -> None:
        self._loader = loader
        self._sampler = sampler
        self._size = size
        self._count = count
        self.examples = sampler.hand.examples
        self._steps = steps_in_epoch(self.examples, size * count, drops_last=drops_last)
        if not self._steps:
            raise _batches.no_batches(0)
        self._batches: Iterator[Any] = iter(())
        self._guesses: Iterator[tuple[int, int]] = iter(())

    def epoch_of(self, step: int) -> int:
        return step // self._steps

    def slots_in(self, step: int) -> int:
        left = self.examples - step % self._steps * self._count * self._size
        return min(self._count, math.ceil(left / self._size))

    def read(self, step: int, slot: int, stride: int) -> tuple[Any, int]:
        """The batch, and how many examples it has."""
        if next(self._guesses, None) != (step, slot):
            self._guesses = itertools.islice(self._rest_of_epoch(step, slot, stride), 1, None)
            pairs = self._rest_of_epoch(step, slot, stride)
            places = itertools.chain.from_iterable(itertools.starmap(self._places, pairs))
            self._sampler.plan = self.epoch_of(step), places
            self._batches = iter(self._loader)
        return next(self._batches), len(self._places(step, slot))

    def _rest_of_epoch(self, step: int, slot: int, stride: int) -> Iterator[tuple[int, int]]:
        for later in range(step, (self.epoch_of(step) + 1) * self._steps):
            first = slot if later == step else slot % stride
            yield from ((later, own) for own in range(first, self.slots_in(later), stride))

    def _places(self, step: int, slot: int) -> range:
        first = (step % self._steps * self._count + slot) * self._size
        return range(first, min(first + self._size, self.examples))


class Streamed:
    """Any other loader. Every worker goes through all of it, and passes over the others' part."""

    def __init__(self, loader: Iterable[Any], size: int, count: int, seed: str) -> None:
        dataset = getattr(loader, "dataset", None)
        self.examples = len(dataset) if isinstance(dataset, Sized) else 0
        self._loader = loader
        self._size = size
        self._count = count
        self._seed = seed
        self._batches: Iterator[Any] = iter(())
        self._step: int | None = None
        self._held: list[Any] = []  # All of that step's, since the shares may change.

    def epoch_of(self, _: int) -> int:
        return 0

    def slots_in(self, _: int) -> int:
        return self._count

    def read(self, step: int, slot: int, _: int) -> tuple[Any, int]:
        if self._step is None or step < self._step:
            start = step * self._count
            source = _batches.Cycle(self._loader, start, self._seed, _batches.Bookmark())
            self._batches, self._step = iter(source), step - 1
        while self._step < step:
            self._held = list(itertools.islice(self._batches, self._count))
            self._step += 1
        batch = self._held[slot]
        lengths = list(_lengths_in(batch))
        is_full = not lengths or self._size in lengths
        return copy.copy(batch), self._size if is_full else min(self._size, *lengths)


def _lengths_in(batch: object) -> Iterator[int]:
    """Only a batch itself shows whether it is the short one at the end of a pass."""
    if isinstance(batch, torch.Tensor):
        yield from batch.shape[:1]
    elif isinstance(batch, Mapping | list | tuple):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _lengths_in(part)


def feed(loop: Loop, source: Indexed | Streamed, first_step: int = 0) -> Iterator[Any]:
    """Without a share it yields a batch of no weight, since the loop must still take the step."""
    hand, spare, last = loop.hand, None, None
    assert isinstance(hand, SharedHand)
    if source.examples:
        hand.check_size(source.examples)
    while True:
        share = loop.driver.share
        if hand.is_drawn and last == (share, loop.heals):
            raise SetupError(
                "under protocol.global_batch, each batch needs one backward pass; remove any "
                "accumulation of your own, and leave out a batch with worker.weigh(0)"
            )
        last = share, loop.heals
        step, slot, stride = share or (loop.position, 0, 1)
        step += first_step
        hand.run_epoch = source.epoch_of(step)
        if share is None or slot >= source.slots_in(step):
            spare = source.read(step, 0, 1)[0] if spare is None else spare
            hand.hand_out(0, is_partial=False)
            yield copy.copy(spare)
        else:
            batch, examples = source.read(step, slot, stride)
            spare = copy.copy(batch)  # A loop may take the labels out of it.
            hand.hand_out(examples, is_partial=slot + stride < source.slots_in(step))
            yield batch
