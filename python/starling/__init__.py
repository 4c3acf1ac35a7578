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
from types import ModuleType

import _starling_launcher

# With another PyTorch, the compiled module would fail to load, or crash later.
_starling_launcher.torch_folder()

import torch  # noqa: E402, F401 (It loads the libraries that the compiled module needs.)

from starling._batches import cycle  # noqa: E402
from starling._errors import Error, RunFailed, RunInterrupted, SetupError  # noqa: E402
from starling._experiments import Result, run, simulate  # noqa: E402
from starling._extensions import register_attack, register_rule  # noqa: E402
from starling._join import attach, device, join  # noqa: E402
from starling._worker import Worker  # noqa: E402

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
__version__ = _starling_launcher.BUILT_WITH["starling"]


def __getattr__(name: str) -> ModuleType:
    """The frameworks are no dependencies, so their modules are imported only when they are used."""
    if name in ("lightning", "transformers"):
        return importlib.import_module(f"starling.{name}")
    raise AttributeError(f"module 'starling' has no attribute {name!r}")
