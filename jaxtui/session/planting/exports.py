"""Finds the function behind a dotted name, once the program has imported its module."""

import functools
import inspect
from collections.abc import Callable, Sequence
from types import FunctionType

from jaxtui.base.import_hooks import when_imported


def when_exported(name: str, act: Callable[[FunctionType], None]) -> None:
    """Any first part of the name may be the module, so `act` may be called more than once."""
    parts = name.split(".")
    for length in range(1, len(parts)):
        when_imported(".".join(parts[:length]), functools.partial(_look_up, parts[length:], act))


def _look_up(attributes: Sequence[str], act: Callable[[FunctionType], None], found: object) -> None:
    for attribute in attributes:
        found = inspect.getattr_static(found, attribute, None)  # A lazy module stays as it is.
    try:
        function = inspect.unwrap(found) if callable(found) else None
    except Exception:  # noqa: BLE001  # It is any object of the program's.
        return
    # A local function may be a decorator's wrapper, which stands for other functions too.
    if type(function) is FunctionType and "<" not in function.__code__.co_qualname:
        act(function)
