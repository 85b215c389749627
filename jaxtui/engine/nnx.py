"""Shows Flax NNX objects as module trees. Flax is used only if the program has imported it."""

import sys
from typing import Any

from jaxtui.engine.structure import Parts, arrays_in, parts_of
from jaxtui.values.stop import own_attributes


def is_module(value: object) -> bool:
    return _is_a(value, "Module")


def is_variable(value: object) -> bool:
    return _is_a(value, "Variable")


def is_param(value: object) -> bool:
    return _is_a(value, "Param")


def contents(variable: Any) -> Any:
    """The value in a variable. `variable.value` would run the user's hooks."""
    parts = parts_of(variable)
    return parts.values[0] if parts and len(parts.values) == 1 else variable


def members(value: object) -> Parts | None:
    """The submodules and variables of a module, Rngs or Optimizer, without its settings."""
    if not _is_a(value, "Pytree"):
        return None
    found = {
        name: member
        for name, member in own_attributes(value).items()
        if is_module(member) or is_variable(member) or any(True for _ in arrays_in(member))
    }
    if _is_a(value, "List"):
        found = dict(sorted(found.items(), key=lambda item: (len(item[0]), item[0])))
    return Parts(list(found), list(found.values()), lambda _: value, not _is_a(value, "Dict"))


def _is_a(value: object, class_name: str) -> bool:
    kind = getattr(sys.modules.get("flax.nnx"), "__dict__", {}).get(class_name)
    return isinstance(kind, type) and issubclass(type(value), kind)
