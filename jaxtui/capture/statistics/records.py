"""Reduces an array to a few records, each device its own block, a slab at a time.

The masks and the widened copies of a whole block would take five times its memory.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtui.capture.statistics.device_moments import WORDS, quick_moments
from jaxtui.jax_internals.arrays import local_blocks
from jaxtui.jax_internals.probes.host_call import Placement
from jaxtui.jax_internals.probes.per_shard import MAX_ARRAYS, Shardwise
from jaxtui.stops.arrays import Array

SMALL = 1 << 18
"""An array of no more elements is reduced at once, by operations that XLA shards itself."""
_SMALL_ON_ONE_DEVICE = 1 << 21
"""Slabs would double its time, and save only a few tens of MiB."""
_SLABS = 8
_MAX_SLAB = 1 << 24
"""So that no count comes near 2**31, and temporaries stay small however large a block is."""

_of_small = jax.jit(quick_moments)


def stage_records(
    arrays: Sequence[Any], placement: Placement
) -> tuple[Any, Callable[[Array], Array]]:
    """Return one table of records, and a function that picks on the host the rows that count."""
    limit = _SMALL_ON_ONE_DEVICE if placement.count == 1 else SMALL
    tables = [_of_small(array)[None] for array in arrays if array.size <= limit]
    small, large = len(tables), [array for array in arrays if array.size > limit]
    groups = [large[first : first + MAX_ARRAYS] for first in range(0, len(large), MAX_ARRAYS)]
    layouts = []
    for group in groups:
        shardwise, rows = Shardwise(group, placement), [_rows_for(array.size) for array in group]

        def local(_: Any, blocks: Sequence[Any], rows: Sequence[int] = rows) -> Any:
            return jnp.concatenate(list(map(_of_block, blocks, rows)))

        tables.append(shardwise.read(local, [], group).reshape(-1, WORDS))
        layouts.append((shardwise, rows))

    def counted(table: Array) -> Array:
        """Of the devices that hold one block, the first speaks for all."""
        parts, rest = [table[:small]], table[small:]
        for shardwise, rows in layouts:
            by_device = rest[: shardwise.count * sum(rows)].reshape(shardwise.count, -1, WORDS)
            rest = rest[shardwise.count * sum(rows) :]
            of_arrays = np.split(by_device, np.cumsum(rows)[:-1], axis=1)
            for records, tiling in zip(of_arrays, shardwise.tilings, strict=True):
                parts += [records[shardwise.rows[block.devices[0]]] for block in tiling.blocks]
        return np.concatenate(parts) if layouts else table

    return jnp.concatenate(tables or [np.zeros((1, WORDS), "u4")]), counted


def eager_records(array: Any) -> list[Array]:
    """Of an array that spans processes, those of this one's blocks."""
    blocks = local_blocks(array).values()
    return [np.asarray(_of_block(block, _rows_for(block.size))) for block in blocks]


def _rows_for(size: int) -> int:
    return 1 if size <= SMALL else max(_SLABS, -(-size // _MAX_SLAB)) + 1


def _slab_records(block: Any, rows: int) -> Any:
    """So many rows. Those that are not needed are zero, which is the record of no elements."""
    if block.size <= SMALL:
        return jnp.pad(quick_moments(block)[None], [(0, rows - 1), (0, 0)])
    count = min(_rows_for(block.size) - 1, -(-block.size // SMALL))
    long_enough = (axis for axis, length in enumerate(block.shape) if length >= count)
    axis = next(long_enough, int(np.argmax(block.shape)))
    height = -(-block.shape[axis] // count)
    whole, rest = divmod(block.shape[axis], height)

    def of_slab(start: Any) -> Any:
        return quick_moments(jax.lax.dynamic_slice_in_dim(block, start, height, axis))

    records = [jax.lax.map(of_slab, np.arange(whole, dtype=np.uint32) * np.uint32(height))]
    if rest:
        records.append(
            quick_moments(jax.lax.slice_in_dim(block, whole * height, None, 1, axis))[None]
        )
    return jnp.pad(jnp.concatenate(records), [(0, rows - whole - bool(rest)), (0, 0)])


_of_block = jax.jit(_slab_records, static_argnums=1)
