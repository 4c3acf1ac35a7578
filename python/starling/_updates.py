"""What a worker sends for its parameters: their gradient, or their change over local steps."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from starling import _core, _flat
from starling._errors import SetupError, log

_KINDS = {torch.optim.SGD: "sgd", torch.optim.AdamW: "adamw", torch.optim.Adam: "adamw"}


def describe(optimizer: torch.optim.Optimizer) -> dict[str, object]:
    """As runtime/node/plan/model_description.cpp reads it."""
    if isinstance(optimizer, torch.optim.LBFGS):
        raise SetupError("LBFGS computes gradients of its own; use another optimizer")
    groups = optimizer.param_groups
    extras = [key for key in ("amsgrad", "maximize") if any(group.get(key) for group in groups)]
    if type(optimizer) is torch.optim.Adam and any(
        group["weight_decay"] and not group["decoupled_weight_decay"] for group in groups
    ):
        extras.append("weight_decay")
    kind = None if extras else _KINDS.get(type(optimizer))
    return {
        "name": " with ".join([type(optimizer).__name__, *extras]),
        "kind": kind,
        "groups": len(groups),
        "momenta": sorted({float(group["momentum"]) for group in groups}) if kind == "sgd" else [],
    }


@dataclass
class Update:
    values: _core.Flat
    groups: list[list[float]]
    unused: set[int]
    examples: int
    loss: float


class Updater(Protocol):
    taken: int  # Local steps, in this round.

    def begin(self, parameters: _core.Flat) -> None:
        """Starts a round from these parameters, which the model has just loaded."""

    def take(self, loss: float, examples: int) -> Update | None:
        """Uses the parameters' gradients. Returns what to send, if it is time."""

    def cut_short(self) -> Update | None:
        """The update of an unfinished round, if it has taken any step."""

    def on_masters(self) -> contextlib.AbstractContextManager[None]:
        """In this context, the optimizer holds the float32 copies of narrow parameters."""

    def close(self) -> None:
        """Leaves the optimizer usable on the model's own parameters."""


class Gradients:
    """For a server or peer that takes the steps, by the settings of `optimizer` if there is one."""

    taken = 0

    def __init__(
        self,
        parameters: Sequence[torch.Tensor],
        optimizer: torch.optim.Optimizer | None,
        gpu: int | None,
    ) -> None:
        self._parameters = parameters
        self._size = sum(parameter.numel() for parameter in parameters)
        self._optimizer = optimizer
        self._gpu = gpu
        self._versions: list[int] = []
        self._has_warned = False
        if optimizer is not None and any(optimizer.state.values()):
            log.warning("the server keeps the optimizer's moments, so those in yours are not used")

    def begin(self, parameters: _core.Flat) -> None:
        self._versions = self._count_changes()

    def _count_changes(self) -> list[int]:
        return [parameter._version for parameter in self._parameters]

    def take(self, loss: float, examples: int) -> Update:
        if not self._has_warned and self._versions != self._count_changes():
            self._has_warned = True
            log.warning(
                "your loop changes parameters itself, and that is lost, since only gradients are "
                "sent; load weights before join, or use worker.local_steps"
            )
        flat = _core.Flat(self._size, False, self._gpu)
        views = _flat.views_of(flat, self._parameters)
        gradients = [parameter.grad for parameter in self._parameters]
        _flat.copy(
            views,
            [
                view.new_zeros(()) if gradient is None else gradient.to_dense()
                for view, gradient in zip(views, gradients, strict=True)
            ],
        )
        groups = self._optimizer.param_groups if self._optimizer else []
        unused = {index for index, gradient in enumerate(gradients) if gradient is None}
        return Update(flat, [_settings_of(group) for group in groups], unused, examples, loss)

    def cut_short(self) -> None:
        pass

    def on_masters(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def close(self) -> None:
        pass


def _settings_of(group: dict[str, Any]) -> list[float]:
    """In the order of `group_settings`, in actors/algorithms/optimizers/step_settings.hpp."""
    if "betas" in group:
        rest = [group["betas"][0], 0, 0, group["betas"][1], group["eps"]]
    else:
        rest = [group["momentum"], group["dampening"], group["nesterov"], 0, 0]
    settings = [float(value) for value in (group["lr"], group["weight_decay"], *rest)]
    # A schedule that ends at 0 can round to just below it.
    settings[0] = 0 if -1e-12 < settings[0] < 0 else settings[0]
    if not all(0 <= value < math.inf for value in settings):
        given = {key: value for key, value in group.items() if key != "params"}
        raise SetupError(f"the optimizer has a negative or non-finite setting in {given}; mend it")
    return settings


class LocalSteps:
    """Has `optimizer` take `count` steps, on float32 copies of any parameters that are narrower."""

    def __init__(
        self,
        parameters: Sequence[torch.Tensor],
        optimizer: torch.optim.Optimizer,
        count: int,
        gpu: int | None,
    ) -> None:
        self._optimizer = optimizer
        self._count = count
        self._gpu = gpu
        self._masters = [
            own if own.dtype == torch.float32 else own.detach().float().requires_grad_()
            for own in parameters
        ]
        pairs = zip(parameters, self._masters, strict=True)
        self._master_of = {own: master for own, master in pairs if own is not master}
        with self.on_masters():
            self._cast_moments()
        self._start = _core.Flat(0, False, None)
        self._unused: set[int] = set()
        self._losses: list[float] = []
        self._examples = 0
        self.taken = 0

    def begin(self, parameters: _core.Flat) -> None:
        self._start = parameters
        self._unused = set(range(len(self._masters)))
        self._losses, self._examples, self.taken = [], 0, 0
        if self._master_of:
            _flat.copy(self._masters, _flat.views_of(parameters, self._masters))

    def take(self, loss: float, examples: int) -> Update | None:
        for own, master in self._master_of.items():
            master.grad = None if own.grad is None else own.grad.float()
        gradients = {
            index: master.grad
            for index, master in enumerate(self._masters)
            if master.grad is not None
        }
        # As a GradScaler does, so that one bad batch cannot ruin the optimizer's moments.
        values = [own._values() if own.is_sparse else own for own in gradients.values()]
        if torch.nn.utils.get_total_norm(values).isfinite():
            with self.on_masters():
                self._optimizer.step()
            _flat.copy(list(self._master_of), list(self._master_of.values()))
            self._unused -= gradients.keys()
            self._losses.append(loss)
            self._examples += examples
        for master in self._masters:
            master.grad = None
        self.taken += 1
        return self._change() if self.taken == self._count else None

    def cut_short(self) -> Update | None:
        return self._change() if self._losses else None

    # Between steps the optimizer holds the model's parameters, which a GradScaler must find in it.
    @contextlib.contextmanager
    def on_masters(self) -> Iterator[None]:
        self._replace_in_optimizer(self._master_of)
        try:
            yield
        finally:
            self._replace_in_optimizer({master: own for own, master in self._master_of.items()})

    def _change(self) -> Update:
        flat = _flat.flatten(self._masters, gpu=self._gpu)
        change = _flat.tensor_of(flat)
        torch.sub(_flat.tensor_of(self._start).to(change.device), change, out=change)
        if not self._losses:  # The run counts non-finite updates, and fails if they go on.
            change.fill_(math.nan)
        _flat.wait_for([change])
        loss = sum(self._losses) / len(self._losses) if self._losses else math.nan
        return Update(flat, [], self._unused, self._examples, loss)

    def close(self) -> None:
        self._cast_moments()

    def _cast_moments(self) -> None:
        """Casts the optimizer's state to the types of the tensors that it holds."""
        if self._master_of:
            self._optimizer.load_state_dict(self._optimizer.state_dict())

    def _replace_in_optimizer(self, replacements: dict[torch.Tensor, torch.Tensor]) -> None:
        if not replacements:
            return
        for group in self._optimizer.param_groups:
            group["params"] = [replacements.get(tensor, tensor) for tensor in group["params"]]
        state = self._optimizer.state
        state.update({new: state.pop(old) for old, new in replacements.items() if old in state})
