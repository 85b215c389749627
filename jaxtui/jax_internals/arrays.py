"""Reads JAX arrays without running JAX."""

import functools
import weakref
from typing import Any

import jax
import numpy as np
from jax._src.lib import xla_client

from jaxtui.stops.arrays import Array, HostCopy, Missing

_ARRAYS = (np.ndarray, np.generic, Missing, jax.core.Tracer, jax.Array)
LEAKED = "not captured: its value did not come with the stop"
_twins_shardings: dict[int, str] = {}


@functools.lru_cache(maxsize=4096)
def _is_array_type(kind: type) -> bool:
    return issubclass(kind, _ARRAYS) or issubclass(kind, xla_client.ArrayImpl)


def is_array(value: object) -> bool:
    # `isinstance` would read `__class__`, which runs the user's code if the value is a proxy.
    return _is_array_type(type(value))  # type: ignore[arg-type]


def is_tracer(value: object) -> bool:
    return issubclass(type(value), jax.core.Tracer)


def is_key(array: Any) -> bool:
    return not isinstance(array, Missing) and jax.dtypes.issubdtype(
        array.dtype, jax.dtypes.prng_key
    )


def why_unreadable(array: Any) -> str | None:
    """Say why reading this array would fail or never return, or None if it is safe."""
    if isinstance(array, Missing):
        return array.reason
    if is_tracer(array):
        return LEAKED
    if not isinstance(array, jax.Array):
        return None
    data = _bits(array)
    if data.is_deleted():
        return "deleted (donated, or freed by the program)"
    if not (data.is_fully_addressable or data.is_fully_replicated):
        return "held in part by other processes"
    try:
        ready = data.is_ready()
    except jax.errors.JaxRuntimeError:
        return "the result of a failed computation"
    return None if ready else "still being computed"


def is_usable(array: Any) -> bool:
    """Whether JAX could take this array as an argument."""
    if isinstance(array, jax.Array):
        return not is_tracer(array) and not _bits(array).is_deleted()
    return not isinstance(array, Missing) and jax.dtypes.issubdtype(array.dtype, np.number)


def read(array: Any) -> Array | Missing:
    """Return an array's contents on the host. A typed key gives its bits."""
    reason = why_unreadable(array)
    if reason is None:
        try:
            with jax.transfer_guard("allow"):
                return np.asarray(_bits(array))
        except RuntimeError:
            # The program's own thread may have donated it since we looked.
            reason = why_unreadable(array) or "the result of a failed computation"
    return missing(array, reason)


def is_on_host(array: Any) -> bool:
    """Whether reading this array copies nothing."""
    if not isinstance(array, jax.Array) or why_unreadable(array):
        return True
    return [device.platform for device in array.devices()] == ["cpu"]


def missing(array: Any, reason: str) -> Missing:
    return Missing(tuple(getattr(array, "shape", ())), getattr(array, "dtype", "?"), reason)


def untraced(array: Any, why_not: str) -> Any:
    """A tracer of eager differentiation gives its primal. Other tracers have no one value."""
    value = array.to_concrete_value() if is_tracer(array) else array
    return missing(array, why_not) if value is None else value


def beneath_vmap(array: Any) -> tuple[Any, tuple[int, ...]]:
    """The array that eager `vmap` holds for a tracer, and the axis that each `vmap` has taken."""
    axes = []
    while is_tracer(array) and hasattr(array, "batch_dim"):
        axes += [array.batch_dim] * (array.batch_dim is not None)
        array = array.val
    return array, tuple(axes[::-1])


def wait_until_ready(array: Any) -> None:
    if why_unreadable(array) == "still being computed":
        try:
            _bits(array).block_until_ready()
        except jax.errors.JaxRuntimeError:
            return  # The program will meet this error itself; we label the array.


def sharding_label(sharding: Any, shape: tuple[int, ...]) -> str:
    count = len(sharding.device_set)
    if count == 1:
        return ""
    if sharding.is_fully_replicated:
        return f"replicated on {count} devices"
    spec = getattr(sharding, "spec", None)
    named = "" if spec is None else f"P({', '.join(map(repr, spec))}): "
    return f"sharded {named}{list(sharding.shard_shape(shape))} on each of {count} devices"


def note_sharding(twin: Any, label: str) -> None:
    """A copy on one device answers `sharding_of` for the array that it stands for."""
    _twins_shardings[id(twin)] = label
    weakref.finalize(twin, _twins_shardings.pop, id(twin), None)


def sharding_of(array: Any) -> str:
    """How the program's array is spread over devices. Empty if it is on one."""
    if type(array) is HostCopy:
        return array.sharded_as
    if isinstance(array, jax.Array) and not is_tracer(array) and not _bits(array).is_deleted():
        return _twins_shardings.get(id(array)) or sharding_label(array.sharding, array.shape)
    return ""


def placed_like(old: Any, contents: Any) -> Any:
    """An array with these contents that can stand where `old` did."""
    if getattr(old, "weak_type", False) and not contents.ndim:
        contents = contents.item()
    return jax.device_put(contents, old.sharding if getattr(old, "committed", False) else None)


def _bits(array: Any) -> Any:
    # `jax.random.key_data` would dispatch an operation.
    return array._base_array if is_key(array) else array
