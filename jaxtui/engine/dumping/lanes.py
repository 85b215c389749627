"""Finds which axes of a stacked value run over lanes, so that a dump stores all lanes once."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxtui.engine.structure import arrays_in
from jaxtui.jax_internals import arrays
from jaxtui.values.arrays import Array, HostCopy, Sampled
from jaxtui.values.stop import Stop
from jaxtui.values.summary import unravel

Axes = tuple[bool, ...]


class Stacked:
    """The view of all lanes."""

    def __init__(self, stop: Stop) -> None:
        assert stop.lanes is not None
        self._lanes = lanes = stop.lanes
        self.frames = tuple(lanes.frames_in(None))
        self._frames_in = functools.cache(
            lambda lane: stop.frames if lane == lanes.selected else tuple(lanes.frames_in(lane))
        )
        self._untagged = functools.cache(self._find_untagged)

    def describe(self, frame: int, name: str, array: Any) -> dict[str, Any]:
        """What to add to the entry of an array in this variable."""
        if type(array) is HostCopy:
            return {"lanes": array.lane_axes} if any(array.lane_axes) else {}
        if not _is_untagged(array):
            return {}
        known = [id(one) for one in self._untagged(frame, name, None)]
        if id(array) not in known:
            return {}

        def in_lane(lane: int) -> Any:
            return self._untagged(frame, name, lane)[known.index(id(array))]

        twin = in_lane(self._lanes.selected or 0)
        if twin.ndim == array.ndim:
            return {}
        axes = _axes(self._lanes.shape, array, array.ndim - twin.ndim, in_lane)
        return {"lanes": axes} | ({"lane_reason": twin.reason} if type(twin) is Sampled else {})

    def _find_untagged(self, frame: int, name: str, lane: int | None) -> list[Any]:
        frames = self.frames if lane is None else self._frames_in(lane)
        return list(filter(_is_untagged, arrays_in(frames[frame].locals[name])))


def _is_untagged(array: Any) -> bool:
    """These do not say which axes they have, so they are compared with their lanes."""
    return type(array) is Sampled or arrays.is_key(array)


def _axes(shape: tuple[int, ...], array: Any, rank: int, in_lane: Callable[[int], Any]) -> Axes:
    candidates = [
        axes
        for axes in itertools.product([True, False], repeat=len(shape))
        if tuple(itertools.compress(shape, axes)) == array.shape[:rank] and sum(axes) == rank
    ]
    stacked = _contents(array)

    def part(axes: Axes, lane: int) -> bytes:
        return np.asarray(stacked[tuple(itertools.compress(unravel(lane, shape), axes))]).tobytes()

    # Nested vmaps of one size leave a choice. Look at the lanes in which it makes a difference.
    for lane in range(math.prod(shape)):
        if len(candidates) == 1:
            break
        if len({part(axes, lane) for axes in candidates}) > 1:
            actual = _contents(in_lane(lane)).tobytes()
            candidates = [axes for axes in candidates if part(axes, lane) == actual]
    return candidates[0]


def _contents(array: Any) -> Array:
    if type(array) is Sampled:
        return np.empty((*array.shape, 0)) if array.slice is None else np.asarray(array.slice)
    return np.asarray(arrays.read(array))
