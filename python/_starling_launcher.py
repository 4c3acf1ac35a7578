"""The `starling` command. It stands outside the package, which imports PyTorch."""

import importlib.util
import os
import sys
from pathlib import Path


def main() -> None:
    # Only built-in models need PyTorch, and the program loads its libraries if it comes to that.
    torch = importlib.util.find_spec("torch")
    os.environ["STARLING_TORCH"] = str(Path(torch.origin).parent) if torch and torch.origin else ""
    os.execv(Path(__file__).parent / "starling" / "bin" / "starling", sys.argv)
