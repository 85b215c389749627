"""Exact statistics of an array, in chunks, so that memory stays flat and work can be dropped."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np

from jaxtui.values.arrays import Array
from jaxtui.values.summary import Spread, Summary, Window, table_axes, unravel
from jaxtui.values.text import printable, shorten

# Many divisors, so that a chart of any width merges equal numbers of bins.
BINS = 240
_CHUNK = 1 << 16

Checkpoint = Callable[[], None]
"""Called between chunks. It raises if the result is no longer wanted."""


def carry_on() -> None:
    """The checkpoint of work that is always wanted."""


def count_trouble(array: Array, checkpoint: Checkpoint = carry_on) -> Summary:
    """Count NaN and inf. This is several times faster than `summarize`."""
    nan = inf = 0
    first_nan = first_inf = None
    if _family(array.dtype) in "fc":
        for start, chunk in _chunks(array, checkpoint):
            if np.isfinite(chunk).all():
                continue
            is_nan = np.isnan(chunk)
            is_inf = np.isinf(chunk) & ~is_nan
            if first_nan is None and is_nan.any():
                first_nan = unravel(start + int(is_nan.argmax()), array.shape)
            if first_inf is None and is_inf.any():
                first_inf = unravel(start + int(is_inf.argmax()), array.shape)
            nan += int(np.count_nonzero(is_nan))
            inf += int(np.count_nonzero(is_inf))
    return Summary(1, array.size, nan=nan, inf=inf, first_nan=first_nan, first_inf=first_inf)


def summarize(array: Array, checkpoint: Checkpoint = carry_on) -> Summary:
    with np.errstate(all="ignore"):
        summary = count_trouble(array, checkpoint)
        finite = array.size - summary.nan - summary.inf
        if finite == 0 or _family(array.dtype) not in "fci":
            return summary
        return replace(summary, spread=_spread(array, finite, checkpoint))


def window(array: Array, top: int, left: int, height: int, width: int) -> Window:
    down, across = table_axes(array.shape)
    cells = []
    for position in range(top, min(top + height, math.prod(down))):
        row = array[unravel(position, down)]
        cells.append(tuple(map(exact_text, row[left : left + width] if across else [row])))
    return Window(top, left, tuple(cells))


def exact_text(element: Any) -> str:
    if isinstance(element, np.generic) and _family(element.dtype) in "fc":
        # ml_dtypes prints six digits, which is every digit of its types.
        return str(element).replace("nan", "NaN").strip("()")
    return shorten(printable(str(element)), 40)


def _spread(array: Array, finite: int, checkpoint: Checkpoint) -> Spread:
    family = _family(array.dtype)

    def finite_chunks() -> Iterator[Array]:
        for _, chunk in _chunks(array, checkpoint):
            if finite < array.size:
                chunk = chunk[np.isfinite(chunk)]
            if family == "c":
                chunk = np.minimum(np.abs(chunk.astype(np.complex128)), np.finfo(np.float64).max)
            if chunk.size:
                yield chunk

    as_python = int if family == "i" else float
    bounds = [(as_python(chunk.min()), as_python(chunk.max())) for chunk in finite_chunks()]
    low, high = min(low for low, _ in bounds), max(high for _, high in bounds)
    if low == high:
        return Spread(low, high, low, 0.0, finite * (low == 0), (finite,), family == "c")

    # Moments are taken of the position between low and high, which neither overflows nor cancels.
    scale = 2.0 if math.isinf(high - low) else 1.0
    span = high - low if family == "i" else high / scale - low / scale
    one_each = family == "i" and span < BINS
    bins = np.zeros(int(span) + 1 if one_each else BINS, np.int64)
    zeros = seen = 0
    mean = centre = squares = 0.0
    for chunk in finite_chunks():
        zeros += chunk.size - int(np.count_nonzero(chunk))
        values = chunk.astype(np.float64)
        if family == "i":
            # Unsigned subtraction is exact where float64 is not.
            offsets = chunk.astype(np.uint64) - np.uint64(low % 2**64)
            positions = offsets.astype(np.float64) / float(span)
        else:
            positions = (values / scale - low / scale) / span
        slots = offsets if one_each else np.minimum(positions * BINS, BINS - 1)
        bins += np.bincount(slots.astype(np.intp), minlength=bins.size)
        total = float(values.sum())
        mean += total / finite if math.isfinite(total) else float((values / finite).sum())
        # Chan's update merges this chunk's variance into the running one.
        shift = float(positions.mean()) - centre
        merged = seen + chunk.size
        squares += float(positions.var()) * chunk.size + shift**2 * seen * chunk.size / merged
        centre += shift * chunk.size / merged
        seen = merged
    deviation = math.sqrt(squares / finite) * span * scale
    return Spread(low, high, mean, deviation, zeros, tuple(bins.tolist()), family == "c")


def _chunks(array: Array, checkpoint: Checkpoint) -> Iterator[tuple[int, Array]]:
    """Yield (start, values) in index order, widened to a dtype that NumPy computes well in."""
    array = np.asarray(array)
    flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
    family = _family(array.dtype)
    wide = {"f": np.float32, "c": np.complex64, "i": np.int32}[family]
    narrow = array.dtype.itemsize < np.dtype(wide).itemsize
    for start in range(0, array.size, _CHUNK):
        checkpoint()
        chunk = flat[start : start + _CHUNK]
        yield start, chunk.astype(wide) if narrow else chunk


def _family(dtype: np.dtype[Any]) -> str:
    """Return f (float), c (complex), i (integer or bool) or - (no number)."""
    if dtype.kind in "fc":
        return dtype.kind
    if dtype.kind in "biu":
        return "i"
    if getattr(ml_dtypes, dtype.name, None) is dtype.type:
        return "i" if "int" in dtype.name else "c" if "complex" in dtype.name else "f"
    return "-"
