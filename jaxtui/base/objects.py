"""Looks at any object of the program's, and runs none of its code."""

import sys
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

_RECORDS = ("SimpleNamespace", "Namespace", "UserDict", "UserList", "deque")


def is_definition(value: object) -> bool:
    """Whether this is a module, a class or a function, also one that `jit` has wrapped."""
    kind = type(value)
    if issubclass(kind, ModuleType | type | FunctionType | BuiltinFunctionType):
        return True
    return callable(value) and "__wrapped__" in own_attributes(value)


def own_attributes(value: object) -> dict[str, Any]:
    """Return `vars(value)` without running the object's `__getattr__`."""
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except Exception:  # noqa: BLE001  # The class is the program's.
        return {}
    return attributes if isinstance(attributes, dict) else {}


def is_machinery(kind: type) -> bool:
    """A logger, a thread or a mesh holds no array of the user's, but leads to half the process."""
    package = str(kind.__module__).partition(".")[0]
    is_foundation = package in sys.stdlib_module_names or package in ("jax", "jaxlib")
    return is_foundation and kind.__name__ not in _RECORDS
