"""A model's buffers: loading the shared ones, and reporting what forward passes did to them."""

import torch

from starling import _core, _flat
from starling._errors import SetupError, log
from starling._inventory import Entry


class Buffers:
    def __init__(self, model: torch.nn.Module, entries: list[Entry]) -> None:
        homes = {id(buffer): name for name, buffer in model.named_buffers()}
        buffers = [_Buffer(model, homes[id(entry.tensor)]) for entry in entries]
        self._reals = [buffer for buffer in buffers if buffer.shared.is_floating_point()]
        self._integers = [buffer for buffer in buffers if not buffer.shared.is_floating_point()]

    def flatten(self) -> tuple[_core.Flat, _core.Flat]:
        return (
            _flat.flatten([buffer.current() for buffer in self._reals]),
            _flat.flatten([buffer.current() for buffer in self._integers], is_integer=True),
        )

    def load(self, reals: _core.Flat, integers: _core.Flat) -> None:
        for buffers, flat in ((self._reals, reals), (self._integers, integers)):
            current = [buffer.current() for buffer in buffers]
            for buffer, shared in zip(buffers, _flat.views_of(flat, current), strict=True):
                buffer.shared = shared
            _flat.copy(current, [buffer.as_loaded() for buffer in buffers])
            for buffer in buffers:
                buffer.batches_at_load = buffer.batches_tracked()

    def changes(self, momentum: float, may_be_stale: bool) -> tuple[_core.Flat, _core.Flat]:
        """Since `load`, in the form of kernels/weights.hpp."""
        return (
            _flat.flatten([buffer.target(momentum, may_be_stale) for buffer in self._reals]),
            _flat.flatten([buffer.increment() for buffer in self._integers], is_integer=True),
        )


class _Buffer:
    """Goes by name, since a forward pass may put a new tensor in its place."""

    def __init__(self, model: torch.nn.Module, name: str) -> None:
        path, _, self._attribute = name.rpartition(".")
        self._name = name
        self._owner = model.get_submodule(path)
        self.shared = getattr(self._owner, self._attribute)
        self._shape, self._type = self.shared.shape, self.shared.dtype
        self._is_statistic = hasattr(self._owner, "track_running_stats")
        self._has_warned = False
        self.batches_at_load: torch.Tensor | None = None

    def current(self) -> torch.Tensor:
        tensor = getattr(self._owner, self._attribute)
        if tensor is None or (tensor.shape, tensor.dtype) != (self._shape, self._type):
            raise SetupError(
                f"the buffer {self._name} has changed its shape or type; "
                "keep them, or register it with persistent=False"
            )
        return tensor.detach()

    def as_loaded(self) -> torch.Tensor:
        return self.shared > 0 if self._type == torch.bool else self.shared.to(self._type)

    def batches_tracked(self) -> torch.Tensor | None:
        counter = getattr(self._owner, "num_batches_tracked", None) if self._is_statistic else None
        return None if counter is None else counter.clone()

    def increment(self) -> torch.Tensor:
        now = self.current().cpu()
        return torch.where(now != self.as_loaded(), now.long() - self.shared, 0)

    def target(self, momentum: float, may_be_stale: bool) -> torch.Tensor:
        """The value that the shared one is to move towards, by `momentum`.

        It is placed so that the shared one moves just as this one has. But if that may have moved
        since, it is no further than what the batches measured, or a variance could fall below 0.
        """
        change = self.current().cpu().float() - self.as_loaded().float()
        if may_be_stale and not self._is_statistic and not self._has_warned and change.any():
            self._has_warned = True
            log.warning(
                "under async, the buffer %s moves only part of the way to each worker's value; "
                'if it counts or averages by itself, use kind = "sync" under [protocol]',
                self._name,
            )
        share = max(momentum, self._share_replaced()) if may_be_stale else momentum
        return self.shared + change / share

    def _share_replaced(self) -> float:
        tracked = self.batches_tracked()
        if tracked is None or self.batches_at_load is None:
            return 1
        batches = max(1, int(tracked - self.batches_at_load))
        momentum: float | None = self._owner.momentum
        if momentum is None:
            return batches / max(batches, int(tracked))
        return 1 - (1 - momentum) ** batches
