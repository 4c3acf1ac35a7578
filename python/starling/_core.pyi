"""The compiled module. Names mean what they do in the C++ beside it."""

import enum
from collections.abc import Callable, Sequence

METRICS_MAX: int
METRIC_NAME_BYTES_MAX: int

class Flat:
    """A float32 or int64 array from Starling's pool. Only its maker may write to it."""

    def __init__(self, size: int, is_integer: bool, gpu: int | None, /) -> None: ...
    def __len__(self) -> int: ...
    def lend(self) -> object:
        """A DLPack capsule of the same memory."""

_Values = tuple[Flat, Flat, Flat]
_Frozen = tuple[list[str], list[int], str, Callable[[memoryview], None]]

class Purpose(enum.Enum):
    TRAIN = 0
    SCORE = 1
    FINISH = 2

class Assignment:
    purpose: Purpose
    id: int
    batch: int
    step: int
    checkpoints: int
    bytes_sent: int
    def take_values(self) -> _Values:
        """Parameters, real buffers and integer buffers. The assignment lets go of them."""

class OptimizerRole(enum.Enum):
    NONE = 0
    CARRIED = 1
    TAKES_STEPS = 2

class Terms:
    steps: int
    local_steps: int
    trainers: int
    own_optimizer: OptimizerRole
    buffer_momentum: float
    may_be_stale: bool
    has_memory: bool
    threads: int | None
    is_supervised: bool
    out: bytes

class Seat:
    node: str
    rank: int
    gpu: int | None

class Membership:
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
    def next(self, seconds: float, /) -> Assignment | None:
        """It releases the GIL while it waits."""
    def has_news(self) -> bool: ...
    def is_over(self) -> bool: ...
    def seat(self) -> Seat: ...
    def run_id(self) -> str:
        """Once there has been an assignment. Call it before any state is loaded or saved."""
    def terms(self) -> Terms: ...
    def outcome(self) -> tuple[str, bytes]:
        """A status as in summary.json, or "mistake", and the reason."""
    def contribute(
        self,
        id: int,
        values: _Values,
        examples: int,
        loss: float,
        seconds: float,
        groups: Sequence[Sequence[float]],
        unused: Sequence[int],
        /,
    ) -> None: ...
    def note(self, step: int, is_score: bool, metrics: Sequence[tuple[str, float]], /) -> None: ...
    def retire(self) -> None: ...
    def interrupt(self, may_be_back: bool, /) -> None: ...
    def fail(self, reason: bytes, /) -> None: ...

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
