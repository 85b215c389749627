"""Makes a stop out of a probe's arrays: compiled behind a condition, or at once in eager code."""

import contextlib
import functools
import operator
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from jaxtui.capture import notices
from jaxtui.capture.arrival import Arrival
from jaxtui.capture.budget import Shipment
from jaxtui.capture.lines import PLANTER
from jaxtui.capture.postponed import no_steps, postponed_by
from jaxtui.capture.stepping import LIVE
from jaxtui.capture.templates import Template, filler
from jaxtui.capture.token import Token
from jaxtui.capture.traced_stack import TracedStack
from jaxtui.engine.triggers import AN_ARRAY, TROUBLE_WORDS, Trigger, first_variable, judge
from jaxtui.jax_internals import arrays as jax_arrays
from jaxtui.jax_internals.callback import Origin, find_origin, host_copy
from jaxtui.jax_internals.host_call import Placement, call_host
from jaxtui.jax_internals.lanes import Batch
from jaxtui.jax_internals.probe import Lowering
from jaxtui.jax_internals.workbench import own_arithmetic
from jaxtui.session import Hit, current_session, faults_reported
from jaxtui.values.arrays import Array
from jaxtui.values.stop import Device, Edit, Frame, Lanes, Stop
from jaxtui.values.subnormals import subnormals_kept


@dataclass(frozen=True)
class _Call:
    """One run of a probe whose condition held."""

    arrival: Arrival
    condition: Array
    origin: Origin
    device: Device
    caller: Any
    executable: str = ""
    can_edit: bool = True
    notices: tuple[str, ...] = ()
    launch: tuple[int, int] | None = None
    position: int = 0
    """Of its device, under `shard_map`."""


@dataclass(frozen=True, eq=False)
class StopProbe:
    stack: TracedStack
    place: Frame
    trigger: Trigger
    limit: int
    ordered: bool = False
    token: Token | None = None
    shown: dict[str, Any] = field(default_factory=dict)
    """Templates of variables that the innermost frame gets besides its own."""
    base: Stop | None = None
    """What the stop says besides its frames, if that is known beforehand."""
    problems: Sequence[str] = ()
    jdb_keywords: dict[str, Any] | None = None
    absent: frozenset[int] = frozenset()
    is_programs: bool = True

    def __repr__(self) -> str:
        return f"the breakpoint at {self.place.place}"

    @property
    def returns(self) -> int:
        return self.token.count if self.token else 0

    def without(self, positions: frozenset[int]) -> "StopProbe":
        return replace(self, absent=self.absent | positions)

    def run(self, batch: Batch, condition: Any, arrays: Sequence[Any]) -> Sequence[Any]:
        returned = list(arrays[: self.returns])
        if not np.asarray(condition).any() or current_session().is_off:
            return returned
        shipment = self._shipment(batch, arrays)
        with own_arithmetic(arrays):
            packed = [np.asarray(array) for array in shipment.pack(arrays)]
        shardings = dict(enumerate(map(jax_arrays.sharding_of, arrays)))
        arrival = self._arrival(batch, shipment, packed, shardings)
        before = list(arrival.arrays)
        here = sys._getframe()
        origin = Origin(find_origin(here).compiled, here)
        can_edit = all(map(shipment.is_whole, range(self.returns)))
        device = notices.device_holding(arrays)
        self._stop(_Call(arrival, np.asarray(condition), origin, device, here, can_edit=can_edit))
        return [
            old if new is unchanged else jax_arrays.placed_like(old, new)
            for old, new, unchanged in zip(returned, arrival.arrays, before, strict=False)
        ]

    def stage(
        self, batch: Batch, condition: Any, arrays: Sequence[Any], where: Lowering
    ) -> Sequence[Any]:
        placement, launches, executable = where.placement, where.launches(), where.name
        shipment = self._shipment(batch, arrays)
        shardings = _shardings_once_compiled(arrays, placement)
        returned = list(arrays[: self.returns])
        can_edit = bool(self.token and self.token.names and not placement.automatic_axes)
        can_edit = can_edit and all(map(shipment.is_whole, range(self.returns)))
        count = self.returns if can_edit else 0
        receipt = [np.array(True)] * where.follows_receipt
        unchanged = [*returned[:count], *receipt]

        def receive(position: int, condition: Array, packed: Sequence[Array]) -> _Call:
            copies = [np.asarray(host_copy(array)) for array in packed]
            origin = find_origin(sys._getframe())
            warnings = notices.about_long_pauses(placement.platform, placement.count)
            return _Call(
                self._arrival(batch, shipment, copies, shardings), condition, origin,
                notices.device_at(placement, position), origin.caller or launches.caller(),
                executable, can_edit, warnings, launches.current, position,
            )  # fmt: skip

        @subnormals_kept()
        def on_host(position: Array, condition: Array, *packed: Array) -> Sequence[Any]:
            call = None
            with faults_reported():
                if not current_session().is_off:
                    call = receive(int(position), condition, packed)
            if call is None:
                return [*packed[:count], *receipt]
            self._stop(call)
            return [*call.arrival.arrays[:count], *receipt]

        def call() -> list[Any]:
            arguments = [condition, *shipment.pack(arrays)]
            return call_host(on_host, arguments, unchanged, placement, self.ordered)

        edited = jax.lax.cond(condition.any(), call, lambda: unchanged)
        return edited if can_edit else [*returned, *edited]

    def _shipment(self, batch: Batch, arrays: Sequence[Any]) -> Shipment:
        return Shipment(arrays, [sum(mapped) for mapped in batch.mapped[1:]], self.limit)

    def _arrival(
        self, batch: Batch, shipment: Shipment, packed: Sequence[Array], shardings: dict[int, str]
    ) -> Arrival:
        arrays = enumerate(shipment.unpack(packed))
        return Arrival(batch, [None if i in self.absent else x for i, x in arrays], shardings)

    def _stop(self, call: _Call) -> None:
        hit = Hit(
            self.place.filename, self.place.lineno, self.trigger, lambda: self._capture(call),
            call.origin, self.problems, self.jdb_keywords, PLANTER, call.launch,
        )  # fmt: skip
        postponed = postponed_by(call.caller) if call.origin.compiled else None
        before = list(call.arrival.arrays)
        if postponed:
            whole = [array if isinstance(array, np.ndarray) else None for array in before]
            hit = postponed.steppable(hit, self, call.position, whole)
        elif call.origin.compiled:
            hit = replace(hit, steps=no_steps(call.caller))
        else:
            hit = replace(hit, steps=LIVE)
            with faults_reported():
                self.stack.wait_for_arrays(call.caller)
        current_session().handle(hit)
        if postponed:
            postponed.is_edited |= any(map(operator.is_not, before, call.arrival.arrays))

    def _capture(self, call: _Call) -> Stop:
        arrival, batch = call.arrival, call.arrival.batch
        templates = self.stack.when_run(call.caller, call.executable)
        templates[0] = Template(templates[0].frame, templates[0].slotted | self.shown)

        def frames_in(lane: int | None) -> Iterator[Frame]:
            mapper = filler(lambda slot: arrival.value(slot, lane))
            return (template.filled(mapper) for template in templates)

        lanes, edit = None, None
        if batch.sizes:
            matching = arrival.matching_lanes(call.condition)
            lanes = Lanes(batch.sizes, matching, matching[0], frames_in)
        if self.token and self.token.names and call.can_edit:
            edit = Edit(self.token.names, functools.partial(self.token.assign, arrival))
        stop = replace(
            self.base or Stop(()),
            frames=tuple(frames_in(lanes.selected if lanes else None)),
            lanes=lanes,
            edit=edit,
            device=call.device,
            notices=notices.about_control_flow(batch),
            hints=call.notices,
            caller_ran_on=call.caller is None,
        )
        return self._with_reason(stop)

    def _with_reason(self, stop: Stop) -> Stop:
        """The device says only that the condition held. Name the variable."""
        text, frame = self.trigger.on_device, stop.frames[stop.opening_index]
        if stop.reason or text in ("", AN_ARRAY):
            return stop
        if text in TROUBLE_WORDS:
            verdict = judge(text, frame)
            return replace(stop, reason=verdict.reason or text, culprit=verdict.culprit)
        return replace(stop, reason=text, culprit=first_variable(text, frame))


def _shardings_once_compiled(arrays: Sequence[Any], placement: Placement) -> dict[int, str]:
    """XLA chooses the shardings. It reports them into this dict while it compiles."""
    shardings: dict[int, str] = {}

    def report(position: int, shape: tuple[int, ...], sharding: Any) -> None:
        with contextlib.suppress(Exception):
            shardings[position] = jax_arrays.sharding_label(sharding, shape)

    if placement.count > 1 and not placement.per_device:
        for position, array in enumerate(arrays):
            if array.ndim:
                callback = functools.partial(report, position, array.shape)
                jax.debug.inspect_array_sharding(array, callback=callback)
    return shardings
