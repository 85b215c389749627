"""`token=`: the value that a breakpoint returns, and that an assignment at the stop replaces."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtui.capture.arrival import Arrival
from jaxtui.capture.templates import Slot, Slots, as_typed
from jaxtui.jax_internals import arrays
from jaxtui.values.arrays import type_label
from jaxtui.values.stop import Refused


class Token:
    def __init__(self, value: Any, variables: Mapping[str, Any], slots: Slots) -> None:
        """Take the token's arrays first, since the probe returns its first arrays."""
        self._structure: Any
        leaves, self._structure = jax.tree.flatten(value)
        self._leaves = [slots.take(_as_array(x)) if _is_data(x) else x for x in leaves]
        self.count = len(slots.arrays)
        self.template = self._structure.unflatten(self._leaves)
        self.names = tuple(name for name, local in variables.items() if local is value)

    def rebuilt(self, returned: Sequence[Any]) -> Any:
        return self._structure.unflatten(
            as_typed(leaf, returned[leaf.position]) if type(leaf) is Slot else leaf
            for leaf in self._leaves
        )

    def assign(self, arrival: Arrival, lane: int | None, value: Any) -> None:
        """Write a new value into what the program will get, or refuse it and change nothing."""
        structure: Any
        leaves, structure = jax.tree.flatten(value)
        if structure != self._structure:
            raise Refused(f"The program expects {self._structure}, not {structure}.")
        updates: dict[int, Any] = {}
        for slot, leaf in zip(self._leaves, leaves, strict=True):
            if type(slot) is not Slot:
                if leaf is not slot and leaf != slot:
                    raise Refused(f"{slot!r} is not an array, and cannot be changed.")
                continue
            new = _checked(leaf, arrival.value(slot, lane))
            if not np.array_equal(updates.setdefault(slot.position, new), new, equal_nan=True):
                raise Refused("Two leaves of the token are one array, and cannot be told apart.")
        for position, new in updates.items():
            changed = np.array(arrival.arrays[position])
            changed[arrival.index(position, lane)] = new
            arrival.arrays[position] = changed


def _is_data(leaf: Any) -> bool:
    if arrays.is_array(leaf):
        return arrays.is_key(leaf) or leaf.dtype == bool or jnp.issubdtype(leaf.dtype, jnp.number)
    return type(leaf) in (float, complex)


def _as_array(leaf: Any) -> Any:
    return leaf if isinstance(leaf, jax.Array) else jnp.asarray(leaf)


def _checked(new: Any, old: Any) -> Any:
    expected = type_label(old.shape, old.dtype)
    if not (arrays.is_array(new) or isinstance(new, int | float | complex)):
        raise Refused(f"The program expects {expected}, not {type(new).__name__}.")
    if not arrays.is_array(new) and jnp.result_type(old.dtype, new) == old.dtype:
        new = np.asarray(new, old.dtype)
    elif getattr(new, "dtype", None) != old.dtype:
        new = jnp.asarray(new)  # NumPy's float64 is JAX's float32.
    if (new.shape, new.dtype) != (old.shape, old.dtype):
        raise Refused(f"The program expects {expected}, not {type_label(new.shape, new.dtype)}.")
    return np.asarray(arrays.read(new))
