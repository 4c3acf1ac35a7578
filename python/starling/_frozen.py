"""The tensors that were frozen at the start. No push carries them, yet a loop may change them."""

from collections.abc import Mapping

import torch

from starling import _core, _flat, _packing
from starling._inventory import Entry


class Frozen:
    """Its `state_dict` has those that differ from what they were at the start."""

    def __init__(self, entries: list[Entry]) -> None:
        self._tensors = {entry.name: entry.tensor for entry in entries}
        self._first = _flat.checksums(list(self._tensors.values()))

    def state_dict(self) -> dict[str, torch.Tensor]:
        now = _flat.checksums(list(self._tensors.values()))
        return {
            name: tensor.detach()
            for (name, tensor), before, after in zip(
                self._tensors.items(), self._first, now, strict=True
            )
            if before != after
        }

    def load_state_dict(self, changed: Mapping[str, torch.Tensor]) -> None:
        for name, values in changed.items():
            self._tensors[name].detach().copy_(values)

    def pack(self) -> _core.Flat:
        changed = self.state_dict()
        return _packing.pack_tensors(changed) if changed else _core.Flat.of_bytes(0)

    def unpack(self, flat: _core.Flat) -> None:
        self.load_state_dict(_packing.unpack_tensors(flat)[0])
