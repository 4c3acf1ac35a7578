"""The compiled module. python/bindings says which C++ each name stands for."""

from collections.abc import Callable, Sequence
from pathlib import Path

class Flat:
    """A float32 or int64 array from Starling's pool. Only its maker may write to it."""

    def __init__(self, size: int, is_integer: bool, gpu: int | None, /) -> None: ...
    def __len__(self) -> int: ...
    def lend(self) -> object:
        """A DLPack capsule of the same memory."""

_Values = tuple[Flat, Flat, Flat]
_Metrics = Sequence[tuple[str, float]]
_Frozen = tuple[list[str], list[int], str, Callable[[memoryview], None]]

class Terms:
    steps: int
    local_steps: int
    trainers: int
    optimizer_takes_steps: bool
    may_be_stale: bool
    threads: int | None
    is_supervised: bool

class Progress:
    step: int
    batches: int
    staleness: int
    checkpoints: int
    bytes_sent: int
    seconds: float
    seconds_waiting: float

class LoopCheckpoints:
    folder: Path
    def save(self, step: int, write: Callable[[Path, str], None], /) -> None: ...
    def load_nearest(self, step: int, try_load: Callable[[Path], bool], /) -> bool: ...
    def clear(self) -> None: ...

class LoopDriver:
    is_training: bool
    is_scoring: bool
    step: int
    progress: Progress
    terms: Terms
    rank: int
    gpu: int | None
    def __init__(
        self,
        *,
        file: bytes,
        node: str | None,
        assignments: Sequence[str],
        out: bytes | None,
        resume: bool | None,
        overwrite: bool,
        quiet: bool,
        script: dict[str, str],
        frozen: Sequence[_Frozen],
        describe: Callable[[], str],
        first: _Values,
        can_score: bool,
        gpu: int | None,
    ) -> None: ...
    def receive(
        self,
        begin: Callable[[_Values], None],
        score: Callable[[_Values], _Metrics],
        finish: Callable[[_Values], None],
        /,
    ) -> bool:
        """While it waits, it releases the GIL and runs signal handlers."""
    def count_batch(self) -> None: ...
    def submit(
        self,
        gradient: Flat,
        buffers: tuple[Flat, Flat, dict[str, float]],
        examples: int,
        loss: float,
        groups: Sequence[Sequence[float]],
        unused: Sequence[int],
        /,
    ) -> None: ...
    def log(self, metrics: _Metrics, /) -> None: ...
    def retire(self) -> None: ...
    def interrupt(self, may_be_back: bool, /) -> None: ...
    def fail(self, reason: bytes, /) -> None: ...
    def wait_until_stopped(self) -> None: ...
    def checkpoints(self) -> LoopCheckpoints: ...
    def result(self) -> tuple[str, bytes]:
        """A status as in summary.json, or "mistake", and the reason."""

class Outcome:
    status: str
    reason: bytes
    out: bytes
    def tensors(self) -> list[tuple[list[str], list[int], str, Flat, int]]:
        """Of a finished run: names, shape, dtype, and where in which flat tensor each begins."""

def train(
    *,
    file: bytes,
    text: str | None,
    assignments: Sequence[str],
    out: bytes | None,
    spare_out: bytes | None,
    resume: bool,
    overwrite: bool,
    quiet: bool,
    simulated: bool,
    task: object,
    should_stop: Callable[[], bool],
) -> Outcome:
    """Runs a whole cluster. It holds the GIL only while it calls back."""

_Keys = dict[str, float]

def register_rule(
    name: str,
    aggregate: Callable[[Flat, int, int, int, _Keys], Flat],
    keys: _Keys,
    rows_per_liar: int,
    rows_beyond: int,
    /,
) -> None: ...
def register_attack(
    name: str,
    forge: Callable[[Flat, Flat, int, int, _Keys], Flat],
    keys: _Keys,
    needs_honest: bool,
    /,
) -> None: ...
