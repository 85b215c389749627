"""Bounds what one stop copies to the host. The largest arrays send statistics and a corner."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from jaxtui.base.settings import size_setting
from jaxtui.capture.statistics.device_stats import PARTS, describe, read_description
from jaxtui.stops.arrays import Array
from jaxtui.stops.summary import Summary

VARIABLE = "JAXTUI_MAX_COPY"
_MAX_CORNER_BYTES = 1 << 20
# The statistics of an array take about this much, so a smaller one is always sent whole.
_DESCRIPTION_BYTES = 2300


def copy_limit() -> int:
    return size_setting(VARIABLE, "2GiB")


@dataclass(frozen=True)
class ReducedArray:
    """An array that was too large to copy. Its lane axes come first, and are whole in `corner`."""

    corner: Array
    summary: Summary


class CopyPlan:
    """Decides from shapes alone how each array travels."""

    def __init__(self, arrays: Sequence[Any], lane_ranks: Sequence[int], limit: int) -> None:
        self._types = [(tuple(array.shape), array.dtype) for array in arrays]
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in self._types]
        total, reduced = sum(sizes), []
        for position in sorted(range(len(sizes)), key=lambda i: -sizes[i]):
            if total <= limit or sizes[position] <= _DESCRIPTION_BYTES:
                break
            total += _DESCRIPTION_BYTES - sizes[position]
            reduced.append(position)
        share = min((limit - total) // max(len(reduced), 1), _MAX_CORNER_BYTES)
        self._corners = {
            position: _corner(shape, lane_ranks[position], share // dtype.itemsize)
            for position in reduced
            for shape, dtype in [self._types[position]]
        }

    def is_whole(self, position: int) -> bool:
        return position not in self._corners

    def pack(self, arrays: Sequence[Any]) -> list[Any]:
        packed = []
        for position, array in enumerate(arrays):
            if self.is_whole(position):
                packed.append(array)
            else:
                packed += [array[tuple(map(slice, self._corners[position]))], *describe(array)]
        return packed

    def unpack(self, packed: Sequence[Array]) -> Iterator[Array | ReducedArray]:
        parts = iter(packed)
        for position, (shape, dtype) in enumerate(self._types):
            first = next(parts)
            if self.is_whole(position):
                yield first
            else:
                description = [next(parts) for _ in range(PARTS)]
                yield ReducedArray(first, read_description(description, shape, dtype))


def _corner(shape: tuple[int, ...], lane_rank: int, elements: int) -> tuple[int, ...]:
    corner = list(shape)
    while math.prod(corner) > elements and max(corner[lane_rank:], default=1) > 1:
        longest = max(range(lane_rank, len(shape)), key=corner.__getitem__)
        corner[longest] //= 2
    return tuple(corner)
