"""The `starling` command, and the check that it shares with the package.

It stands outside the package so that the command need not wait for `import torch`.
"""

import importlib.util
import json
import os
import re
import sys
from pathlib import Path

PACKAGE = Path(__file__).parent / "starling"
BUILT_WITH: dict[str, str] = json.loads((PACKAGE / "built_with.json").read_text())


def torch_folder() -> Path:
    """Where PyTorch is. Raises ImportError unless it is the one that Starling was built with."""
    wanted = BUILT_WITH["torch"]
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise ImportError(f"Starling needs PyTorch; run `pip install torch=={wanted}`")
    folder = Path(spec.origin).parent
    found = re.findall(r"__version__ = .(\d+\.\d+\.\d+)", (folder / "version.py").read_text())
    if found != [wanted]:
        raise ImportError(
            f"this Starling was built with PyTorch {wanted}, and {folder} is {''.join(found)}; "
            "build it again from its source with `pip install --force-reinstall --no-deps "
            f"--no-cache-dir SOURCE`, or run `pip install torch=={wanted}`"
        )
    return folder


def main() -> None:
    try:
        libraries = [str(torch_folder() / "lib"), os.environ.get("LD_LIBRARY_PATH")]
    except ImportError as obstacle:
        print(f"error: {obstacle}", file=sys.stderr)
        sys.exit(2)
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, libraries))
    os.execv(PACKAGE / "bin" / "starling", sys.argv)
