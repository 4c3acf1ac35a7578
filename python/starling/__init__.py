"""Train one PyTorch model on machines that are slow, flaky, badly connected or untrusted.

```python
with starling.attach("cluster.toml", model, optimizer=optimizer) as worker:
    for x, y in worker.batches(DataLoader(data, 32, sampler=worker.sampler(data))):
        loss_fn(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
```
"""

import importlib
from pathlib import Path
from types import ModuleType

try:
    import torch
except ModuleNotFoundError as absence:
    raise ImportError(
        "the package starling needs PyTorch 2.6 or later; install it, or use only the command"
    ) from absence

from starling import _core
from starling._batches import cycle
from starling._devices import device
from starling._errors import Error, RunFailed, RunInterrupted, SetupError
from starling._experiments import Result, run, simulate
from starling._extensions import register_attack, register_rule
from starling._join import attach, join
from starling._worker import Worker

__all__ = [
    "Error",
    "Result",
    "RunFailed",
    "RunInterrupted",
    "SetupError",
    "Worker",
    "attach",
    "cycle",
    "device",
    "join",
    "register_attack",
    "register_rule",
    "run",
    "simulate",
]
__version__ = _core.version

if torch.__version__ < "2.6":
    raise ImportError(
        f"Starling needs PyTorch 2.6 or later, and this is {torch.__version__}; upgrade it"
    )
_core.use_pytorch_in(Path(torch.__file__).parent)


def __getattr__(name: str) -> ModuleType:
    """The frameworks are no dependencies, so their modules are imported only when they are used."""
    if name in ("lightning", "transformers"):
        return importlib.import_module(f"starling.{name}")
    raise AttributeError(f"module 'starling' has no attribute {name!r}")
