"""`Worker.sampler`: the examples that the run deals to this worker."""

import collections
import functools
import heapq
import math
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from starling import _core
from starling._errors import SetupError


class Hand:
    """The positions that this worker holds, as actors/server/data_cursor.hpp numbers them.

    Each goes from `dealt` to `drawn` when a loader takes it, to `in_use` when its batch reaches
    the loop, and to the server with the gradient.
    """

    def __init__(self, driver: _core.LoopDriver) -> None:
        self.examples = 0  # In the dataset, once there is a sampler.
        self.in_use: list[int] = []
        self.generation = 0  # Rises when all that was drawn becomes void.
        self.is_counted = False  # Whether `use` is called for each batch that reaches the loop…
        self.is_fed = False  # …and whether that is by whoever goes through the loader.
        self.is_over = False
        self.epoch = 0  # The lowest that the next pass can be of.
        self._driver = driver
        self._dealt: list[int] = []
        self._drawn: collections.deque[int | None] = collections.deque()
        self._lease = self._serial = self._counted = 0
        self._is_asking = False
        self._reserve = 1

    def begin_pass(self) -> None:
        """What a loader has drawn and dropped is used first."""
        if self.is_counted:
            self._take_in([position for position in self._drawn if position is not None])
            self._drawn.clear()

    def peek(self) -> int | None:
        """The next position, or None if the run is over."""
        while len(self._dealt) <= self._reserve and not self.is_over:
            is_empty = not self._dealt
            self._ask(may_wait=is_empty)
            if not is_empty:
                break
        return self._dealt[0] if self._dealt else None

    def draw(self) -> None:
        self._drawn.append(heapq.heappop(self._dealt))

    def use(self, count: int | None = None) -> None:
        """So many of those that were drawn, or all, have reached the loop."""
        for _ in range(len(self._drawn) if count is None else min(count, len(self._drawn))):
            if (position := self._drawn.popleft()) is not None:
                self.in_use.append(position)

    def count_batch(self) -> int:
        """How many examples have reached the loop since the last call."""
        if not self.is_counted:
            self.use()
        count, self._counted = len(self.in_use) - self._counted, len(self.in_use)
        if count:  # Asking for several steps at once saves messages, but blurs the epochs' ends.
            self.expect(min(8 * count, max(count, self.examples // 16 // self._workers)))
        return count

    def expect(self, count: int) -> None:
        self._reserve = count

    def report(self) -> list[int]:
        used, self.in_use, self._counted = self.in_use, [], 0
        return used

    def resume(self, in_use: list[int]) -> None:
        self.in_use, self._counted = in_use, len(in_use)

    def begin_round(self) -> None:
        """Takes the run's word on the lease. A round that was given up has used nothing."""
        if self._lease not in (0, self._driver.brief.lease):
            self.drop()
        elif self.in_use:
            self.put_back()

    def put_back(self) -> None:
        self._take_in(self.report())

    def drop(self) -> None:
        """The next request then has the server take everything back."""
        self.report()
        self._void()
        self._lease, self._is_asking = 0, False

    @functools.cached_property
    def _workers(self) -> int:
        return self._driver.terms.trainers

    def _void(self) -> None:
        self._dealt, self.epoch = [], 0
        self._drawn = collections.deque([None] * len(self._drawn))
        self.generation += 1

    def _take_in(self, positions: list[int]) -> None:
        self._dealt += positions
        heapq.heapify(self._dealt)

    def _ask(self, *, may_wait: bool) -> None:
        if not self._is_asking:
            self._serial += 1
            self._is_asking = True
            self._driver.wish(self._serial, self._lease, self.examples, self._reserve)
            if not may_wait:
                return
            self._reserve = max(self._reserve, min(2 * self._reserve, self.examples // 64, 256))
        deal = self._driver.next_deal(may_wait)
        self.is_over = may_wait and deal is None
        if deal is None or deal.serial != self._serial:
            return
        if deal.examples != self.examples:
            raise SetupError(
                f"this worker's dataset has {self.examples} examples, and the run's "
                f"{deal.examples}; give all the same, or give each its own data and sampler"
            )
        if self._lease not in (0, deal.lease):
            self._void()
        self._lease, self._is_asking = deal.lease, False
        # After a restart, the server deals again what the resumed round has used already.
        self._take_in(list(set(deal.positions).difference(self.in_use)))


class FixedHand(Hand):
    """Without one trusted server nobody can deal, so each worker takes every n-th example."""

    _taken: int | None = None

    def start_at(self, batch: int, size: int) -> None:
        epoch, rest = divmod(batch, math.ceil(len(self._places()) / size))
        self._taken = epoch * len(self._places()) + rest * size
        self._void()

    def begin_round(self) -> None:
        pass

    def report(self) -> list[int]:
        super().report()
        return []

    def put_back(self) -> None:
        self._take_in(super().report())

    def _places(self) -> range:
        return range(self._driver.rank % self.examples, self.examples, self._workers)

    def _ask(self, *, may_wait: bool) -> None:
        places, first = self._places(), self._taken or 0
        self._taken = first + self._reserve
        pairs = (divmod(count, len(places)) for count in range(first, self._taken))
        self._take_in([epoch * self.examples + places[index] for epoch, index in pairs])


class Sampler(torch.utils.data.Sampler[int]):  # type: ignore[misc]
    """A pass ends with the run's epoch, so it is longer when other workers are missing."""

    def __init__(
        self, hand: Hand, workers: int, order: Callable[[int], Sequence[int]], skipped: int = 0
    ) -> None:
        self.hand = hand
        self._workers = workers
        self._order = functools.lru_cache(2)(order)
        self._skipped = skipped

    def __len__(self) -> int:
        return math.ceil(self.hand.examples / self._workers)

    def __iter__(self) -> Iterator[int]:
        hand, last_epoch = self.hand, None
        hand.begin_pass()
        note_draw = (lambda: None) if hand.is_fed else _watch_prefetching(hand)
        while (position := hand.peek()) is not None:
            epoch, place = divmod(position + self._skipped, hand.examples)
            if last_epoch is None:
                last_epoch = max(epoch, hand.epoch)
            if epoch > last_epoch:
                hand.epoch = last_epoch + 1
                return
            hand.draw()
            note_draw()
            yield int(self._order(epoch)[place])

    def set_epoch(self, epoch: int) -> None:
        """Does nothing, since the run knows the epoch."""


def _watch_prefetching(hand: Hand) -> Callable[[], None]:
    """Has a DataLoader that draws ahead of a plain `for` loop tell `hand` of each batch that it
    delivers. Returns what to call for each index that it draws.

    PyTorch gives a sampler no way to its loader but the stack.
    """
    callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
    found = next((own for own in callers if type(own) is _MultiProcessingDataLoaderIter), None)
    hand.is_counted = found is not None
    if found is None:
        return lambda: None
    batches: Any = weakref.proxy(found)  # A cycle would keep its processes alive.
    sizes = collections.Counter[int]()

    def deliver() -> object:
        batch = _MultiProcessingDataLoaderIter._next_data(batches)
        hand.use(sizes.pop(batches._num_yielded, 0))
        return batch

    batches._next_data = deliver
    return lambda: sizes.update([batches._send_idx])


def usual_order(examples: int, *, shuffle: bool, seed: int) -> Callable[[int], Sequence[int]]:
    """That of PyTorch's DistributedSampler."""

    def order(epoch: int) -> Sequence[int]:
        if not shuffle:
            return range(examples)
        shuffled: Sequence[int] = torch.randperm(
            examples, generator=torch.Generator().manual_seed(seed + epoch)
        )
        return shuffled

    return order
