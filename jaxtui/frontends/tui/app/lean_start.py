"""Trims the imports of the app's process, which are two thirds of the wait for its first paint."""

import dataclasses
import functools
import importlib
import sys
from types import ModuleType
from typing import Any

_CATALOGUE = "textual.types"


def trim_imports() -> None:
    """Call this before Textual is imported."""
    # Before Python 3.13, `dataclass` compiles each method by itself. Most are never called.
    if create := vars(dataclasses).get("_create_fn"):
        vars(dataclasses)["_create_fn"] = functools.partial(_compiled_when_called, create)
    sys.modules.setdefault("ssl", None)  # type: ignore[arg-type]  # asyncio does without.
    # Textual's palette wants one alias from it, and it would load a dozen widgets.
    stand_in = ModuleType(_CATALOGUE)
    vars(stand_in)["__getattr__"] = _from_catalogue
    sys.modules.setdefault(_CATALOGUE, stand_in)


def _compiled_when_called(create: Any, name: str, *source: Any, **options: Any) -> Any:
    compiled = functools.cache(lambda: create(name, *source, **options))

    def method(*arguments: Any, **keywords: Any) -> Any:
        return compiled()(*arguments, **keywords)

    method.__name__ = name
    return method


def _from_catalogue(name: str) -> Any:
    if name == "IgnoreReturnCallbackType":
        return Any
    if name.startswith("__"):
        raise AttributeError(name)
    del sys.modules[_CATALOGUE]
    return getattr(importlib.import_module(_CATALOGUE), name)
