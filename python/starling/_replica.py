"""This process's copy of the shared model."""

import json

import torch

from starling import _core, _flat, _updates
from starling._buffers import Buffers
from starling._errors import SetupError, log
from starling._inventory import take_inventory

Values = tuple[_core.Flat, _core.Flat, _core.Flat]


class Replica:
    def __init__(self, model: torch.nn.Module, optimizer: torch.optim.Optimizer | None) -> None:
        self.module = _unwrapped(model)
        self.optimizer = optimizer
        self._inventory = take_inventory(self.module, optimizer)
        self.parameters = [entry.tensor for entry in self._inventory.parameters]
        self.frozen = self._inventory.frozen
        self.buffers = Buffers(self.module, self._inventory.buffers)
        self._locked = [own for own in self._inventory.frozen if not own.tensor.requires_grad]
        self._held_by_optimizer = self._count_held()
        self._warn_of_large_buffers()

    def describe(self) -> str:
        optimizer = _updates.describe(self.optimizer) if self.optimizer else None
        return json.dumps(
            {**self._inventory.describe(), "optimizer": optimizer}, separators=(",", ":")
        )

    def flatten(self) -> Values:
        return (_flat.flatten(self.parameters), *self.buffers.flatten())

    def load(self, values: Values) -> None:
        _flat.copy(self.parameters, _flat.views_of(values[0], self.parameters))
        self.buffers.load(values[1], values[2])

    def check_gradients(self) -> None:
        """Raises SetupError if the loop means to train anything other than what was agreed."""
        for entry in self._locked:
            if entry.tensor.requires_grad:
                raise SetupError(
                    f"{entry.name} was frozen at join, and so is not shared; "
                    "join with it unfrozen, and freeze it inside the block until its time"
                )
        if self._count_held() != self._held_by_optimizer:
            raise SetupError("the optimizer's groups have changed; give it all of them before join")
        if all(parameter.grad is None for parameter in self.parameters):
            raise SetupError(
                "no parameter has a gradient; call backward() before step(), and no zero_grad() "
                "between them"
            )

    def zero_grad(self) -> None:
        for entry in self._inventory.parameters + self._inventory.frozen:
            entry.tensor.grad = None
        # Autocast would otherwise reuse its casts of the old parameters.
        torch.clear_autocast_cache()

    def _warn_of_large_buffers(self) -> None:
        sizes = {entry.name: entry.tensor.numel() for entry in self._inventory.buffers}
        if sum(sizes.values()) > max(100_000, sum(own.numel() for own in self.parameters)):
            log.warning(
                "buffers travel whole with every step, and yours, such as %s, outweigh what "
                "trains; make constant ones frozen Parameters, or give them persistent=False",
                max(sizes, key=sizes.__getitem__),
            )

    def _count_held(self) -> list[int]:
        groups = self.optimizer.param_groups if self.optimizer else []
        return [len(group["params"]) for group in groups]


def _unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    """Removes DDP and torch.compile, whose prefixes would be in every saved name."""
    if isinstance(model, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        return _unwrapped(model.module)
    compiled = getattr(model, "_orig_mod", None)
    return model if compiled is None else _unwrapped(compiled)
