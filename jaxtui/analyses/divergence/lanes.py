"""Finds the `vmap` lanes in which a value differs. By the time of a replay, a lane is some axis."""

import itertools
from collections.abc import Iterator

import numpy as np

from jaxtui.analyses.divergence.ledgers.numbers import comparable
from jaxtui.replay.recording.recording import Recording
from jaxtui.stops.arrays import Array

_MAX_LOOKAHEAD = 50


def differing_lanes(
    ours: Array, difference: Array, allowed: float, recording: Recording, position: int
) -> tuple[int, ...]:
    """The worst first. None if the value is the same in all lanes."""
    sizes = recording.entries[position].moment.batch
    choices = [[axis for axis, n in enumerate(ours.shape) if n == size] for size in sizes]
    readings = [axes for axes in itertools.product(*choices) if len(set(axes)) == len(axes)]
    if not readings:
        return ()

    def by_lane(array: Array, axes: tuple[int, ...]) -> Array:
        return np.moveaxis(array, axes, range(len(axes))).reshape(int(np.prod(sizes)), -1)

    # Axes of equal length are told apart by a variable that holds the same numbers.
    held = [x.reshape(int(np.prod(sizes)), -1) for x in _assigned(recording, position, ours.size)]
    sums = {axes: np.abs(by_lane(comparable(ours), axes)).sum(1) for axes in readings}
    fitting = (
        axes
        for axes in readings
        if any(np.allclose(sums[axes], np.abs(x).sum(1), rtol=1e-3) for x in held)
    )
    gaps = np.nan_to_num(np.abs(by_lane(difference, next(fitting, readings[0]))), nan=np.inf).max(1)
    order = np.argsort(-gaps, kind="stable").tolist()
    return order[0], *(lane for lane in order[1:] if gaps[lane] > allowed)


def _assigned(recording: Recording, position: int, size: int) -> Iterator[Array]:
    """The arrays of this size, with all their lanes, that the next lines put into variables."""
    for entry in recording.entries[position + 1 : position + _MAX_LOOKAHEAD]:
        for name in entry.moment.changed:
            for cell in entry.snapshots[-1].variables[name].cells:
                contents = (
                    cell.stored.contents if cell and cell.mapped and all(cell.mapped) else None
                )
                if isinstance(contents, np.ndarray) and contents.size == size:
                    yield comparable(contents)
