"""Tells quickly which of a call's arrays hold a NaN or an inf."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy import asarray

from jaxtui.jax_internals.arrays import is_tracer
from jaxtui.jax_internals.hooks.unwatched import unwatched
from jaxtui.jax_internals.workbench import own_arithmetic
from jaxtui.replay.walker.floats import as_array, first_bad, is_float
from jaxtui.stops.arrays import Array
from jaxtui.stops.summary import Index

_LARGE = 1 << 16

Bad = dict[int, tuple[Index, bool]]
"""For each array that has one: its first NaN, or else its first inf, and whether it is NaN."""


@own_arithmetic()
def bad_elements(values: Sequence[Any]) -> Bad:
    """Of an array that spans processes, only this one's part counts: others may not be checking."""
    values = list(map(as_array, values))
    found: Bad = {}
    for position in _suspects(values):
        for corner, part in _parts(values[position]):
            if (index := first_bad(part)) is not None:
                at = tuple(i + start for i, start in zip(index, corner, strict=True))
                if position not in found or not found[position][1]:
                    found[position] = at, bool(np.isnan(part[index]))
    return found


def trouble_in(value: Any) -> str:
    """Return "nan", "inf" or nothing, quickly enough for the result of each eager operation."""
    if isinstance(value, float):
        return "" if math.isfinite(value) else "nan" if math.isnan(value) else "inf"
    if not is_float(value) or is_tracer(value):
        return ""
    if math.prod(value.shape) >= _LARGE or not _is_all_on_cpu():
        with unwatched():
            found = bad_elements([value])
        return word_for(found).lower() if found else ""
    contents = asarray(value)
    if np.count_nonzero(np.isfinite(contents)) == contents.size:
        return ""
    return "nan" if np.isnan(contents).any() else "inf"


@functools.cache
def _is_all_on_cpu() -> bool:
    return jax.default_backend() == "cpu" and jax.process_count() == 1


def word_for(bad: Bad) -> str:
    return "NaN" if any(is_nan for _, is_nan in bad.values()) else "inf"


def _is_for_numpy(value: Any) -> bool:
    """NumPy needs no compiling, but XLA has more threads, and is queued right behind the call."""
    if not isinstance(value, jax.Array) or "host" in (value.sharding.memory_kind or ""):
        return True
    return bool(value.size < _LARGE and next(iter(value.devices())).platform == "cpu")


def _suspects(values: Sequence[Any]) -> Iterator[int]:
    """All that can be done is done before the first wait, while the call still runs."""
    on_host: list[int] = []
    on_devices: dict[object, dict[int, Any]] = {}
    for position, value in enumerate(values):
        if not is_float(value) or not value.size:
            continue
        if _is_for_numpy(value):
            on_host.append(position)
            continue
        for part in [value] if value.is_fully_addressable else _local_shards(value):
            on_devices.setdefault(frozenset(part.devices()), {})[position] = part
    pending = [(arrays, _are_finite(list(arrays.values()))) for arrays in on_devices.values()]
    with np.errstate(all="ignore"):
        found = [p for p in on_host if not all(_looks_finite(x) for _, x in _parts(values[p]))]
    yield from found
    for arrays, flags in pending:
        yield from (p for p, flag in zip(arrays, np.asarray(flags), strict=True) if not flag)


def _looks_finite(array: Array) -> bool:
    """A sum is the quickest pass. If it overflows, the exact search clears the array."""
    flat = array.reshape(-1)
    if flat.dtype.kind == "f" and flat.itemsize >= 4:
        return math.isfinite(flat @ flat)
    if flat.itemsize == 2:
        infinity = np.array(np.inf, flat.dtype).view(np.uint16)
        return bool((flat.view(np.uint16) & 0x7FFF).max() < infinity)
    return bool(np.isfinite(flat).all())


@jax.jit
def _are_finite(arrays: list[Any]) -> Any:
    wide = [x.astype(jnp.float32) if x.dtype.itemsize < 4 else x for x in arrays]
    return jnp.stack([jnp.isfinite(array.sum()) for array in wide])


def _local_shards(value: Any) -> list[Any]:
    return [shard.data for shard in value.addressable_shards]


def _parts(value: Any) -> list[tuple[Index, Array]]:
    if getattr(value, "is_fully_addressable", True):
        return [((0,) * value.ndim, np.asarray(value))]
    shards = value.addressable_shards
    return [(tuple(s.start or 0 for s in shard.index), np.asarray(shard.data)) for shard in shards]
