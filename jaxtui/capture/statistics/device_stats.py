"""The statistics and histograms of an array that is too large to copy, reduced on the device."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtui.capture.statistics import device_moments as numbers
from jaxtui.capture.statistics.device_moments import merge as merge
from jaxtui.capture.statistics.device_moments import moments as moments
from jaxtui.capture.statistics.device_moments import quick_moments as quick_moments
from jaxtui.inspection.numerics.binning import BINS, FENCE, TRIMMED, trimmed_octaves
from jaxtui.stops.arrays import Array
from jaxtui.stops.summary import Histogram, Summary, unravel

# XLA reserves a branch's temporaries on every call, taken or not, so they must stay small.
_CHUNK = 1 << 20
PARTS = 7
"""How many arrays `describe` returns."""


def describe(array: Any) -> list[Any]:
    """All that `read_description` needs, computed chunk by chunk."""
    table = array.reshape(-1, _row_length(array.shape))
    height = _chunk_height(table.shape)

    def chunk_at(start: Any) -> tuple[Any, Any]:
        # The last chunk overlaps the one before it.
        first = jnp.minimum(start, len(table) - height)
        is_new = (first + jnp.arange(height, dtype=start.dtype) >= start)[:, None]
        return jax.lax.dynamic_slice_in_dim(table, first, height), is_new

    def measure(start: Any) -> tuple[Any, ...]:
        chunk, is_new = chunk_at(start)
        is_nan = jnp.isnan(chunk) & is_new
        is_inf = jnp.isinf(chunk) & is_new & ~is_nan
        negative = (is_inf & (False if jnp.iscomplexobj(chunk) else chunk < 0)).sum(dtype=jnp.int32)
        finite = jnp.isfinite(chunk) & is_new
        ends = jnp.stack(numbers.extremes(_real(chunk), finite))
        firsts = jnp.stack([is_nan.argmax(), is_inf.argmax()])
        return moments(chunk, is_new), firsts, negative, ends, finite.any()

    starts = jnp.arange(0, len(table), height, dtype=jnp.int32)
    records, firsts, negative, ends, has_ends = jax.lax.map(measure, starts)
    ruler = _Ruler(*numbers.extremes(ends, has_ends[:, None]))
    low, high = _core(table, ruler)
    least, count = _octave_range(array.dtype)

    def count_bins(start: Any) -> tuple[Any, Any]:
        chunk, is_new = chunk_at(start)
        values = _real(chunk)
        counted = (_is_binned(chunk) & is_new).ravel().astype(jnp.int32)
        places = ruler.place(values)
        position = (places - low) / jnp.where(high > low, high - low, 1)
        inside = (position * BINS).clip(0, BINS - 1).astype(jnp.int32) + 1
        slots = jnp.where(places < low, 0, jnp.where(places > high, BINS + 1, inside))
        octaves = (_octaves(values) + _unit(chunk) - least).clip(0, count - 1)
        return (
            jnp.zeros(BINS + 2, jnp.int32).at[slots.ravel()].add(counted),
            jnp.zeros(count, jnp.int32).at[octaves.ravel()].add(counted),
        )

    bins, octaves = jax.lax.map(count_bins, starts)
    unit = jnp.asarray(ruler.exponent + _unit(array), jnp.int32)
    return [records, firsts, negative, jnp.stack([low, high]), unit, bins, octaves]


def read_description(parts: Sequence[Array], shape: tuple[int, ...], dtype: Any) -> Summary:
    records, firsts, negative, core, unit, bins, octaves = parts
    chunks = numbers.summaries(records)
    summary = replace(merge([records]), arrays=1)
    width = _row_length(shape)
    rows = math.prod(shape) // width
    height = _chunk_height((rows, width))

    def first(column: int) -> tuple[int, ...] | None:
        found = next((i for i, one in enumerate(chunks) if (one.nan, one.inf)[column]), None)
        if found is None:
            return None
        return unravel(
            min(found * height, rows - height) * width + int(firsts[found, column]), shape
        )

    spread = summary.spread
    if spread:
        below, *inside, above = bins.sum(axis=0, dtype=np.int64).tolist()
        (low, high), scale = map(float, core), 2.0 ** int(unit)
        start = low * scale + (spread.low if isinstance(spread.low, int) else 0)
        step = (high - low) / BINS * scale or 1.0
        spread = replace(
            spread,
            histogram=Histogram(start, step, tuple(inside), below, above),
            octaves=trimmed_octaves(octaves.sum(axis=0, dtype=np.int64), _octave_range(dtype)[0]),
            of_magnitudes=jnp.issubdtype(dtype, jnp.complexfloating),
        )
    return replace(
        summary,
        spread=spread,
        negative_inf=int(negative.sum()),
        first_nan=first(0),
        first_inf=first(1),
    )


class _Ruler:
    """Places an array's values on a scale of floats, where their differences are not lost.

    Floats are measured in a power of two, and integers from the least of them.
    """

    def __init__(self, low: Any, high: Any) -> None:
        self._low, self._is_float = low, low.dtype.kind == "f"
        self.exponent = numbers.unit_of(low, high) if self._is_float else 0
        self.ends = self.place(low), self.place(high)

    def place(self, values: Any) -> Any:
        if self._is_float:
            return numbers.scaled(values, self.exponent)
        return numbers.distances(values, self._low).astype(numbers.float_like(values))


def _core(table: Any, ruler: _Ruler) -> tuple[Any, Any]:
    """The range without its outliers, by the host's rule."""
    rows, columns = (max(length // 64, 1) for length in table.shape)
    picked, (low, high) = table[::rows, ::columns].ravel(), ruler.ends
    sample = jnp.sort(jnp.where(_is_binned(picked), ruler.place(_real(picked)), jnp.inf))
    count = jnp.isfinite(sample).sum()
    cut = jnp.ceil(count * TRIMMED).astype(count.dtype)
    first, last = sample[cut], sample[jnp.maximum(count - 1 - cut, 0)]
    width = jnp.where((count >= 8) & (last > first), last - first, jnp.inf)
    return (
        jnp.where(low < first - FENCE * width, first - width / 2, low),
        jnp.where(high > last + FENCE * width, last + width / 2, high),
    )


def _is_binned(chunk: Any) -> Any:
    return jnp.isfinite(chunk) & ~numbers.is_zero(chunk)


def _real(array: Any) -> Any:
    """In units of 2**_unit(array)."""
    return jnp.abs(array / 2) if jnp.iscomplexobj(array) else numbers.widened(array)


def _unit(array: Any) -> int:
    """A finite complex number may have a magnitude that is not."""
    return int(jnp.iscomplexobj(array))


def _octaves(values: Any) -> Any:
    if values.dtype.kind == "f":
        return numbers.octaves(values)
    return 8 * values.dtype.itemsize - 1 - jax.lax.clz(jnp.abs(values)).astype(jnp.int32)


def _octave_range(dtype: Any) -> tuple[int, int]:
    """The least exponent of a dtype's numbers, and how many there are."""
    return (-1074, 2100) if np.dtype(dtype).name in ("float64", "complex128") else (-150, 280)


def _row_length(shape: tuple[int, ...]) -> int:
    """Whole trailing axes, so that an index into the rows fits 32 bits whatever the size."""
    length = 1
    for axis in reversed(shape):
        if length * axis > _CHUNK:
            break
        length *= axis
    return length


def _chunk_height(table_shape: tuple[int, ...]) -> int:
    return min(table_shape[0], _CHUNK // table_shape[1])
