"""Finds the element of a recorded array that an expression names."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxtui.base.text import error_line
from jaxtui.capture.stack.templates import Slot, filler
from jaxtui.engine.errors import CommandError
from jaxtui.engine.expressions import compile_expression
from jaxtui.inspection.variables.libraries import contents, traits
from jaxtui.replay.recording.snapshots import BoundVariable, Cell, Lane, Snapshot
from jaxtui.stops.arrays import lane_index
from jaxtui.stops.source import names_in

_EXAMPLES = "Name an array of this frame, or a part of one, as in `why loss` or `why logits[3, 1]`."


@dataclass(frozen=True)
class ArrayPart:
    """Stands for an array in the expression, and notes how that is subscripted."""

    cell: Cell
    slot: Slot
    lane: Lane
    keys: tuple[Any, ...] = ()

    def __getitem__(self, key: Any) -> "ArrayPart":
        return replace(self, keys=(*self.keys, key))

    def __index__(self) -> int:
        return int(self._subscripted(np.asarray(self.cell.value(self.slot, self.lane))))

    def positions(self) -> Any:
        """The flat ones of its elements in the whole array, which may have lanes."""
        shape, lane = self.cell.stored.shape, self.lane
        fits = lane.at is not None and lane.sizes[: len(self.cell.sizes)] == self.cell.sizes
        in_lane = lane_index(lane.at if fits and lane.at else (), self.cell.mapped)
        return np.asarray(
            self._subscripted(np.arange(np.prod(shape, dtype=int)).reshape(shape)[in_lane])
        )

    def _subscripted(self, array: Any) -> Any:
        for key in self.keys:
            array = np.asarray(array)[key]
        return array


def part_named(expression: str, snapshot: Snapshot, lane: Lane) -> tuple[Cell, Any]:
    """The array, and the flat positions in it. It raises CommandError."""

    def with_parts(bound: BoundVariable) -> Any:
        cells = dict(zip(bound.variable.slots, bound.cells, strict=True))

        def fill(slot: Slot) -> Any:
            return ArrayPart(cell, slot, lane) if (cell := cells.get(slot.position)) else slot

        return filler(fill)(bound.variable.template)

    try:
        code = compile_expression(expression)
        known = snapshot.variables
        part = eval(
            code, {name: with_parts(known[name]) for name in names_in(code) if name in known}
        )
        part = contents(part) if "nnx.Variable" in traits(part) else part
        if isinstance(part, ArrayPart) and (positions := part.positions()).size:
            return part.cell, positions
    except Exception as error:  # noqa: BLE001  # The expression is the user's.
        raise CommandError(f"{error_line(error).rstrip('.')}. {_EXAMPLES}") from None
    raise CommandError(f"`{expression}` is no array that this call computes. {_EXAMPLES}")
