"""Copies between a model's buffers and the flat ones that the run shares."""

import math

import torch

from starling import _core, _flat
from starling._errors import SetupError, log
from starling._inventory import Entry

# As `buffer_state`, in runtime/node/loop/buffer_changes.hpp.
BufferState = tuple[_core.Flat, _core.Flat, dict[str, float]]

_NONE = (_core.Flat(0, False, None), _core.Flat(0, True, None))
_INFINITY = 3.3e38  # As `buffer_infinity`, in kernels/weights.hpp.


class Buffers:
    def __init__(self, model: torch.nn.Module, entries: list[Entry]) -> None:
        homes = {id(buffer): name for name, buffer in model.named_buffers()}
        buffers = [_Buffer(model, homes[id(entry.tensor)]) for entry in entries]
        self._reals = [buffer for buffer in buffers if buffer.shared.is_floating_point()]
        self._integers = [buffer for buffer in buffers if not buffer.shared.is_floating_point()]
        self._norms = {
            entry.name[: entry.name.rfind(".") + 1]: buffer.owner
            for entry, buffer in zip(entries, buffers, strict=True)
            if buffer.is_statistic
        }
        self._not_warned_of = [buffer for buffer in self._reals if not buffer.is_statistic]

    def flatten(self) -> tuple[_core.Flat, _core.Flat]:
        if not self._reals and not self._integers:
            return _NONE
        return (
            _flat.flatten([buffer.to_share() for buffer in self._reals]),
            _flat.flatten([buffer.current() for buffer in self._integers], is_integer=True),
        )

    def load(self, reals: _core.Flat, integers: _core.Flat, *, keeps_graph: bool = False) -> None:
        """With `keeps_graph`, a graph that has saved a buffer can still be gone back through."""
        for buffers, flat in ((self._reals, reals), (self._integers, integers)):
            current = [buffer.current() for buffer in buffers]
            current = [tensor.data for tensor in current] if keeps_graph else current
            for buffer, shared in zip(buffers, _flat.read(flat, current), strict=True):
                buffer.shared = shared
            _flat.copy(current, [buffer.as_loaded() for buffer in buffers])

    def state(self, may_be_stale: bool) -> BufferState:
        if may_be_stale:
            self._warn_of_damping()
        momenta = {name: getattr(own, "momentum", 1) or 0 for name, own in self._norms.items()}
        return (*self.flatten(), momenta)

    def _warn_of_damping(self) -> None:
        for buffer in [own for own in self._not_warned_of if own.has_changed()]:
            self._not_warned_of.remove(buffer)
            log.warning(
                "under async, the buffer %s moves only part of the way to each worker's value; "
                'if it counts or averages by itself, use kind = "sync" under [protocol]',
                buffer.name,
            )


class _Buffer:
    """Finds the buffer by its name each time, since a forward pass may replace the tensor."""

    def __init__(self, model: torch.nn.Module, name: str) -> None:
        path, _, self._attribute = name.rpartition(".")
        self.name = name
        self.owner = model.get_submodule(path)
        self.is_statistic = hasattr(self.owner, "track_running_stats")
        self.shared = getattr(self.owner, self._attribute)  # After a load, the run's values.
        self._shape, self._type = self.shared.shape, self.shared.dtype
        # Such as an observer's minimum. In any other buffer, infinity means divergence.
        self._may_be_infinite = self.shared.is_floating_point() and bool(self.shared.isinf().any())

    def current(self) -> torch.Tensor:
        tensor = getattr(self.owner, self._attribute)
        if tensor is None or (tensor.shape, tensor.dtype) != (self._shape, self._type):
            raise SetupError(
                f"the buffer {self.name} has changed its shape or type; "
                "run one batch through the model first, or register it with persistent=False"
            )
        return tensor.detach()

    def to_share(self) -> torch.Tensor:
        if self._may_be_infinite:
            return self.current().float().nan_to_num(math.nan, _INFINITY, -_INFINITY)
        return self.current()

    def as_loaded(self) -> torch.Tensor:
        if self._may_be_infinite:
            is_infinite = (self.shared.abs() / _INFINITY - 1).abs() < 1e-5
            return torch.where(is_infinite, self.shared * math.inf, self.shared).to(self._type)
        return self.shared > 0 if self._type == torch.bool else self.shared.to(self._type)

    def has_changed(self) -> bool:
        return not torch.equal(self.current().cpu(), self.as_loaded().cpu())
