"""The arrays of one stop, on the host, and the view of them that each lane has."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxtui.capture.budget import VARIABLE, Reduced
from jaxtui.capture.templates import Slot, as_typed
from jaxtui.engine.scope import workbench
from jaxtui.engine.threads import run_aside
from jaxtui.jax_internals.lanes import Batch
from jaxtui.values.arrays import Array, HostCopy, Missing, Sampled
from jaxtui.values.summary import unravel


@dataclass
class Arrival:
    batch: Batch
    arrays: list[Array | Reduced | None]
    """None stands for an array that turned out to have no value."""
    shardings: dict[int, str] = field(default_factory=dict)

    def matching_lanes(self, condition: Array) -> tuple[int, ...]:
        lengths = zip(self.batch.sizes, self.batch.mapped[0], strict=True)
        shape = [length if is_mapped else 1 for length, is_mapped in lengths]
        return tuple(
            np.flatnonzero(np.broadcast_to(condition.reshape(shape), self.batch.sizes)).tolist()
        )

    def index(self, position: int, lane: int | None) -> tuple[Any, ...]:
        """Where a lane's value lies in an array. None is all lanes."""
        at: Sequence[int] = () if lane is None else unravel(lane, self.batch.sizes)
        mapped = self.batch.mapped[1 + position]
        return (*(i for i, is_mapped in zip(at, mapped, strict=False) if is_mapped), ...)

    def value(self, slot: Slot, lane: int | None) -> Any:
        array = self.arrays[slot.position]
        if array is None:
            return Missing(
                slot.shape, slot.dtype, "not captured: reverse mode computes no tangents"
            )
        index = self.index(slot.position, lane)
        if isinstance(array, Reduced):
            return self._sampled(slot, array, index, lane)
        copy = array[index].view(HostCopy)
        copy.weak_type, copy.sharded_as = slot.weak, self.shardings.get(slot.position, "")
        if lane is None:
            copy.lane_axes = self.batch.mapped[1 + slot.position]
        if slot.key_kind is None:
            return copy

        def as_key() -> Any:
            with workbench().in_use():
                return as_typed(slot, jax.device_put(np.asarray(copy), workbench().device))

        return run_aside(as_key, lambda: False)

    def _sampled(
        self, slot: Slot, array: Reduced, index: tuple[Any, ...], lane: int | None
    ) -> Sampled:
        lane_rank = sum(self.batch.mapped[1 + slot.position])
        corner = array.corner[index]
        shape = (*(array.corner.shape[:lane_rank] if lane is None else ()), *slot.shape)
        statistics = "statistics of all lanes" if lane_rank and lane is not None else "statistics"
        part = ",".join(f":{length}" for length in corner.shape)
        reason = f"over {VARIABLE}: {statistics} and .slice [{part}] only"
        return Sampled(shape, slot.dtype, reason, corner.view(HostCopy), array.summary)
