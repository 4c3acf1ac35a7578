"""scikit-build-core, but it builds against the PyTorch that is installed, if there is one.

pip hides an environment's packages from a build, and would fetch the newest PyTorch for it.
"""

import subprocess
import sys

from scikit_build_core import build
from scikit_build_core.build import (  # noqa: F401 (pip calls them.)
    build_sdist,
    build_wheel,
    get_requires_for_build_sdist,
    prepare_metadata_for_build_wheel,
)

_HAS_TORCH = "import importlib.util, sys; sys.exit(importlib.util.find_spec('torch') is None)"


def get_requires_for_build_wheel(
    config_settings: dict[str, str | list[str]] | None = None,
) -> list[str]:
    # pip hides them through PYTHONPATH, which -E ignores. cmake/LibTorch.cmake looks likewise.
    has_torch = subprocess.run([sys.executable, "-E", "-c", _HAS_TORCH]).returncode == 0
    needed: list[str] = build.get_requires_for_build_wheel(config_settings)
    return needed if has_torch else [*needed, "torch>=2.11"]
