"""Python's values as a cluster file has them."""

import json
import os
from collections.abc import Mapping
from typing import Any

from starling._errors import SetupError


def assignments(settings: Mapping[str, object] | None) -> list[str]:
    """As for --set, where no value removes the key."""
    return [
        f"{key}={'' if item is None else _value(item)}" for key, item in (settings or {}).items()
    ]


def document(tables: Mapping[str, object]) -> str:
    return "\n".join(_pairs(tables))


def _pairs(table: Mapping[str, object]) -> list[str]:
    return [
        f"{'.'.join(map(_value, str(key).split('.')))} = {_value(item)}"
        for key, item in table.items()
        if item is not None
    ]


def _value(value: Any) -> str:  # noqa: ANN401
    if hasattr(value, "tolist"):  # From NumPy or PyTorch.
        value = value.tolist()
    if isinstance(value, Mapping):
        return "{" + ", ".join(_pairs(value)) + "}"
    if isinstance(value, list | tuple | range):
        return "[" + ", ".join(map(_value, value)) + "]"
    if isinstance(value, float):
        return repr(value)
    if isinstance(value, int | str | os.PathLike):
        return json.dumps(value, default=os.fspath, ensure_ascii=False)
    raise SetupError(f"no key takes a {type(value).__name__}; give numbers, text, lists and dicts")
