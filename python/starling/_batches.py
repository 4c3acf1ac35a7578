"""Goes through a loader again and again, from any place in it."""

import itertools
from collections.abc import Iterable, Iterator, Sized
from typing import Any, TypeVar

from torch.utils.data import DataLoader, IterableDataset

from starling._errors import SetupError

Batch = TypeVar("Batch")


def cycle(loader: Iterable[Batch], start: int = 0) -> Iterator[Batch]:
    """Yields from `loader` for ever, from batch `start` on: `Worker.batches` without a worker."""
    is_stream = isinstance(getattr(loader, "dataset", loader), IterableDataset)
    length = len(loader) if isinstance(loader, Sized) and not is_stream else 0
    first_epoch, skipped = divmod(start, length) if length else (0, start)
    for epoch in itertools.count(first_epoch):
        for part in _parts_of(loader):
            if set_epoch := getattr(part, "set_epoch", None):
                set_epoch(epoch)
        batches = loader
        if (
            skipped
            and type(loader) is DataLoader
            and length
            and getattr(loader, "batch_sampler", None)
        ):
            batches, skipped = _without_first(loader, skipped), 0
        is_empty = True
        for batch in batches:
            is_empty = False
            if skipped:
                skipped -= 1
            else:
                yield batch
        if is_empty:
            raise SetupError(
                f"the loader has no batches in epoch {epoch}; give this worker more data, "
                "remove drop_last, or pass something that can be gone through again"
            )


def _parts_of(loader: object) -> Iterable[object]:
    parts = [getattr(loader, name, None) for name in ("sampler", "batch_sampler", "dataset")]
    parts.append(getattr(parts[1], "sampler", None))
    return {id(part): part for part in parts}.values()


def _without_first(loader: DataLoader[Any], count: int) -> Iterable[Any]:
    """Skips the indices, so that the examples need not be read."""
    kept = ("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn")
    rest: Iterable[Any] = DataLoader(
        loader.dataset,
        batch_sampler=list(itertools.islice(loader.batch_sampler, count, None)),
        multiprocessing_context=loader.multiprocessing_context,
        **{name: getattr(loader, name) for name in kept},
    )
    return rest
