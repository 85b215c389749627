"""The program's arrays that are alive, as JAX lists them. None is read, and none is waited for."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any

import jax
from jax._src import xla_bridge

from jaxtui.jax_internals.arrays import why_unreadable


@dataclass(frozen=True, eq=False)
class LiveArray:
    """An array that takes memory of its own."""

    array: Any
    devices: tuple[Any, ...]
    size: int
    """On each of them."""


def live_arrays() -> list[LiveArray]:
    """The shard of an array, once it was looked at, is listed as an array too. Not here."""
    arrays = sorted(
        filter(_is_on_device, _listed()), key=lambda array: -len(array.sharding.device_set)
    )
    seen: set[object] = set()
    found = []
    for array in arrays:
        with contextlib.suppress(RuntimeError):  # It has failed, or another thread has donated it.
            if (memory := _memory_of(array)).isdisjoint(seen):
                seen |= memory
                size = math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize
                found.append(LiveArray(array, tuple(array.sharding.addressable_devices), size))
    return found


def unfinished_arrays() -> Iterator[Any]:
    return (array for array in _listed() if is_unfinished(array))


def is_unfinished(array: Any) -> bool:
    if not isinstance(array, jax.Array):
        return False
    if getattr(array, "is_fully_addressable", True):
        return why_unreadable(array) == "still being computed"
    return not (array.is_deleted() or array.is_ready())  # type: ignore[attr-defined]


def was_made_at(array: Any, site: tuple[CodeType, int]) -> bool:
    return bool(array.traceback) and site in zip(*array.traceback.raw_frames(), strict=True)


def _listed() -> list[Any]:
    # Asking would start the backends, after which `jax.distributed.initialize` fails.
    arrays = jax.live_arrays() if xla_bridge.backends_are_initialized() else []
    return [array for array in arrays if not array.is_deleted()]


def _is_on_device(array: Any) -> bool:
    """It may have been offloaded to the host."""
    default = next(iter(array.sharding.addressable_devices), None)
    return default is not None and array.sharding.memory_kind in (
        None,
        default.default_memory().kind,
    )


def _memory_of(array: Any) -> set[object]:
    shards = array._arrays
    if not array.is_ready():  # Asking for its address would wait.
        return set(map(id, shards))
    array.block_until_ready()  # It raises if the array has no memory, and asking would then abort.
    return {(shard.device, shard.unsafe_buffer_pointer()) for shard in shards}
