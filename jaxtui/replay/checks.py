"""Tells quickly which of a call's arrays hold a NaN or an inf."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtui.replay.dependence import first_bad, is_float
from jaxtui.values.arrays import Array
from jaxtui.values.summary import Index


@jax.transfer_guard("allow")
def bad_elements(values: Sequence[Any]) -> dict[int, tuple[Index, bool]]:
    """For each array that has one: its first NaN, or else its first inf, and whether it is NaN.

    Of an array that spans processes, only this one's part counts: the others may not be checking.
    """
    values = [np.float32(x) if isinstance(x, float) else x for x in values]
    found: dict[int, tuple[Index, bool]] = {}
    for position in _suspects(values):
        for corner, part in _parts(values[position]):
            if (index := first_bad(part)) is not None:
                at = tuple(i + start for i, start in zip(index, corner, strict=True))
                if position not in found or not found[position][1]:
                    found[position] = at, bool(np.isnan(part[index]))
    return found


def is_on_host(value: Any) -> bool:
    if not isinstance(value, jax.Array) or "host" in (value.sharding.memory_kind or ""):
        return True
    return bool(next(iter(value.devices())).platform == "cpu")


def _suspects(values: Sequence[Any]) -> Iterator[int]:
    on_devices: dict[object, dict[int, Any]] = {}
    for position, value in enumerate(values):
        if not is_float(value) or not value.size:
            continue
        if is_on_host(value):  # NumPy reads it where it lies, and needs no compiling.
            if not all(_looks_finite(part) for _, part in _parts(value)):
                yield position
            continue
        for part in [value] if value.is_fully_addressable else _local_shards(value):
            on_devices.setdefault(frozenset(part.devices()), {})[position] = part
    for arrays in on_devices.values():
        flags = np.asarray(_are_finite(list(arrays.values())))
        yield from (position for position, flag in zip(arrays, flags, strict=True) if not flag)


def _looks_finite(array: Array) -> bool:
    """A sum of squares is the quickest pass. If it overflows, the exact search clears the array."""
    flat = array.reshape(-1)
    if flat.dtype.kind == "f" and flat.itemsize >= 4:
        with np.errstate(all="ignore"):
            return bool(np.isfinite(flat @ flat))
    if flat.itemsize == 2:
        infinity = np.array(np.inf, flat.dtype).view(np.uint16)
        return bool((flat.view(np.uint16) & 0x7FFF).max() < infinity)
    return bool(np.isfinite(flat).all())


@jax.jit
def _are_finite(arrays: list[Any]) -> Any:
    return jnp.stack([jnp.isfinite(array).all() for array in arrays])


def _local_shards(value: Any) -> list[Any]:
    return [shard.data for shard in value.addressable_shards]


def _parts(value: Any) -> list[tuple[Index, Array]]:
    if getattr(value, "is_fully_addressable", True):
        return [((0,) * value.ndim, np.asarray(value))]
    shards = value.addressable_shards
    return [(tuple(s.start or 0 for s in shard.index), np.asarray(shard.data)) for shard in shards]
