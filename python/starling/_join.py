"""`starling.join` and `starling.device`."""

import os
from collections.abc import Mapping

import torch

from starling import _core, _script, _toml
from starling._errors import SetupError, check_not_both
from starling._metrics import Evaluator
from starling._replica import Replica
from starling._schedules import Follower
from starling._state import Stateful
from starling._worker import Worker


def join(
    cluster: str | os.PathLike[str] | None,
    model: torch.nn.Module,
    *,
    node: str | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    scheduler: torch.optim.lr_scheduler.LRScheduler | None = None,
    state: Mapping[str, Stateful] | None = None,
    evaluate: Evaluator | None = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool | None = None,
    overwrite: bool = False,
    settings: Mapping[str, object] | None = None,
    quiet: bool = False,
) -> Worker:
    """Runs one node of a cluster in this process, with `model` as its worker's or peer's.

    It returns once training can begin, with the run's current values in `model`. Under
    `starling run FILE -- COMMAND`, that decides `cluster`, `node`, `out`, `resume` and `overwrite`.

    Args:
        cluster: The cluster file, which has `kind = "external"` under [model].
        model: On its device already. Parameters that are frozen, or not in `optimizer`, stay here.
        node: Its name, or that of a group to take any free place in. By default, the node at the
            rank that torchrun, Slurm or mpirun has set.
        optimizer: In place of the file's. With local steps or gossip it steps here, and may be any.
            Otherwise the server steps by its groups' settings, and it must be SGD or AdamW.
        scheduler: Starling steps it to wherever the run is, `run.steps` x `local_steps` in all.
        state: Objects with a `state_dict`, to save with each checkpoint and restore on a restart.
        evaluate: Is called with the shared model, on one worker, every `run.eval_every` steps. It
            returns numbers by name, such as `loss` and `accuracy`.
        out: The folder for results, in place of `run.out`.
        resume: Whether to go on from the checkpoints there. By default, if that run is unfinished
            and the script and its arguments have not changed.
        overwrite: Whether to replace a run that is there.
        settings: Keys to change, as in `{"run.steps": 100}`. None removes one.
        quiet: Whether to print only warnings.

    Raises:
        SetupError: The file, the model and the arguments do not go together.
        RunFailed, RunInterrupted: The run has ended before this process could train.
    """
    state = dict(state or {})
    if optimizer is None and scheduler is not None:
        optimizer = getattr(scheduler, "optimizer", None)
    _check_arguments(model, optimizer, scheduler, state)
    if "STARLING_CELL" in os.environ:
        raise SetupError("`starling sweep` runs a script that calls join only with --real; add it")
    check_not_both(resume, overwrite)
    replica = Replica(model, optimizer)
    follower = Follower(scheduler) if scheduler is not None else None
    home = replica.parameters[0].device
    driver = _core.LoopDriver(
        file=os.fsencode(cluster or ""),
        node=node,
        assignments=_toml.assignments(settings),
        out=None if out is None else os.fsencode(out),
        resume=resume,
        overwrite=overwrite,
        quiet=quiet,
        script=_script.digests(cluster),
        frozen=[entry.as_frozen() for entry in replica.frozen],
        describe=replica.describe,
        first=replica.flatten(),
        can_score=evaluate is not None,
        gpu=home.index if home.type == "cuda" else None,
    )
    return Worker(driver, replica, follower, state, evaluate)


def device() -> torch.device:
    """Where to put the model: the GPU at LOCAL_RANK, modulo their number, or else the CPU."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count())


def _check_arguments(
    model: object, optimizer: object, scheduler: object, state: Mapping[str, object]
) -> None:
    if not isinstance(model, torch.nn.Module):
        raise SetupError(f"the model is a {type(model).__name__}; give a torch.nn.Module")
    if optimizer is not None and not isinstance(optimizer, torch.optim.Optimizer):
        raise SetupError(f"optimizer= is a {type(optimizer).__name__}; give a torch.optim one")
    if scheduler is not None and (
        optimizer is None or getattr(scheduler, "optimizer", None) is not optimizer
    ):
        raise SetupError("scheduler= does not drive optimizer=; make it from that optimizer")
    for name, own in state.items():
        if not isinstance(own, Stateful):
            raise SetupError(f"state[{name!r}] lacks state_dict or load_state_dict; add them")
        if own is scheduler or (own is optimizer and scheduler is not None):
            raise SetupError(f"scheduler= keeps state[{name!r}] in step already; take it out")
