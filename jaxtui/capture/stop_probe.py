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

from jaxtui.base.faults import faults_reported
from jaxtui.base.subnormals import subnormals_kept
from jaxtui.capture import notices
from jaxtui.capture.arrival import ArrivedArrays
from jaxtui.capture.budget import CopyPlan
from jaxtui.capture.stack.templates import Template, filler
from jaxtui.capture.stack.traced_stack import TracedStack
from jaxtui.capture.token import Token
from jaxtui.engine.judging import judge
from jaxtui.engine.triggers import Trigger
from jaxtui.jax_internals import arrays as jax_arrays
from jaxtui.jax_internals.ir.passes import is_in_eager_backward_pass
from jaxtui.jax_internals.probes.host_call import Placement, call_host
from jaxtui.jax_internals.probes.lanes import Batch
from jaxtui.jax_internals.probes.probe import Lowering
from jaxtui.jax_internals.stack.callback import CallbackOrigin, find_origin, host_copy
from jaxtui.jax_internals.workbench import own_arithmetic
from jaxtui.session.break_in import BreakIn
from jaxtui.session.held_call import held_by
from jaxtui.session.hit import CodeState, Hit
from jaxtui.session.session import current_session
from jaxtui.stops.arrays import Array
from jaxtui.stops.stop import Device, Edit, Frame, Lanes, Stop, StopKind


@dataclass(frozen=True)
class _ProbeRun:
    """One run of a probe whose condition held."""

    arrival: ArrivedArrays
    condition: Array
    origin: CallbackOrigin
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
    """The `Probe` of a breakpoint. It lives in JAX's caches, and gives the session its hits."""

    stack: TracedStack
    place: Frame
    trigger: Trigger
    limit: int
    break_in: BreakIn
    ordered: bool = False
    token: Token | None = None
    shown: dict[str, Any] = field(default_factory=dict)
    """Templates of variables that the innermost frame gets besides its own."""
    base: Stop | None = None
    """What the stop says besides its frames, if that is known beforehand."""
    absent: frozenset[int] = frozenset()
    is_programs: bool = True
    as_traced: "StopProbe | None" = None
    """Set on the copy that is compiled into a backward pass."""

    def __repr__(self) -> str:
        return f"the breakpoint at {self.place.place}"

    @property
    def returns(self) -> int:
        return self.token.count if self.token else 0

    def without(self, positions: frozenset[int]) -> "StopProbe":
        return replace(self, absent=self.absent | positions)

    def in_backward_pass(self) -> "StopProbe":
        return replace(self, as_traced=self.as_traced or self)

    def run(self, batch: Batch, condition: Any, arrays: Sequence[Any]) -> Sequence[Any]:
        returned = list(arrays[: self.returns])
        if not np.asarray(condition).any() or current_session().is_off:
            return returned
        plan = self._plan(batch, arrays)
        with own_arithmetic(arrays):
            packed = [np.asarray(array) for array in plan.pack(arrays)]
        shardings = dict(enumerate(map(jax_arrays.sharding_of, arrays)))
        arrival = self._arrival(batch, plan, packed, shardings)
        before = list(arrival.arrays)
        here = sys._getframe()
        origin = CallbackOrigin(find_origin(here).compiled, here)
        can_edit = self._has_whole_token(plan)
        device = notices.device_holding(arrays)
        self._stop(
            _ProbeRun(arrival, np.asarray(condition), origin, device, here, can_edit=can_edit)
        )
        return [
            old if new is unchanged else jax_arrays.placed_like(old, new)
            for old, new, unchanged in zip(returned, arrival.arrays, before, strict=False)
        ]

    def stage(
        self, batch: Batch, condition: Any, arrays: Sequence[Any], where: Lowering
    ) -> Sequence[Any]:
        placement, launches, executable = where.placement, where.launches(), where.name
        plan = self._plan(batch, arrays)
        shardings = _shardings_once_compiled(arrays, placement)
        returned = list(arrays[: self.returns])
        can_edit = bool(self.token and self.token.names and not placement.automatic_axes)
        can_edit = can_edit and self._has_whole_token(plan)
        count = self.returns if can_edit else 0
        receipt = [np.array(True)] * where.follows_receipt
        unchanged = [*returned[:count], *receipt]

        def receive(position: int, condition: Array, packed: Sequence[Array]) -> _ProbeRun:
            copies = [np.asarray(host_copy(array)) for array in packed]
            origin = find_origin(sys._getframe())
            warnings = notices.about_long_pauses(placement.platform, placement.count)
            return _ProbeRun(
                self._arrival(batch, plan, copies, shardings), condition, origin,
                notices.device_at(placement, position), origin.caller or launches.caller(),
                executable, can_edit, warnings, launches.current, position,
            )  # fmt: skip

        @subnormals_kept()
        def on_host(position: Array, condition: Array, *packed: Array) -> Sequence[Any]:
            call = None
            with faults_reported("stop here"):
                if not current_session().is_off:
                    call = receive(int(position), condition, packed)
            if call is None:
                return [*packed[:count], *receipt]
            self._stop(call)
            return [*call.arrival.arrays[:count], *receipt]

        def call() -> list[Any]:
            arguments = [condition, *plan.pack(arrays)]
            return call_host(on_host, arguments, unchanged, placement, self.ordered)

        edited = jax.lax.cond(condition.any(), call, lambda: unchanged)
        return edited if can_edit else [*returned, *edited]

    def _has_whole_token(self, plan: CopyPlan) -> bool:
        return all(plan.is_whole(i) and i not in self.absent for i in range(self.returns))

    def _plan(self, batch: Batch, arrays: Sequence[Any]) -> CopyPlan:
        return CopyPlan(arrays, [sum(mapped) for mapped in batch.mapped[1:]], self.limit)

    def _arrival(
        self, batch: Batch, plan: CopyPlan, packed: Sequence[Array], shardings: dict[int, str]
    ) -> ArrivedArrays:
        arrays = enumerate(plan.unpack(packed))
        return ArrivedArrays(batch, [None if i in self.absent else x for i, x in arrays], shardings)

    def _stop(self, call: _ProbeRun) -> None:
        is_compiled, before = call.origin.compiled, list(call.arrival.arrays)
        held = held_by(call.caller) if is_compiled else None
        whole = [array if isinstance(array, np.ndarray) else None for array in before]
        if not is_compiled:
            with faults_reported("wait for the arrays"):
                self.stack.wait_for_arrays(call.caller)
        hit = Hit(
            filename=self.place.filename,
            lineno=self.place.lineno,
            trigger=self.trigger,
            capture=lambda: self._capture(call),
            origin=call.origin,
            state=CodeState.COMPILED if is_compiled else CodeState.LIVE,
            break_in=self.break_in,
            launch=call.launch,
            firing=held.firing(self.as_traced or self, call.position, whole) if held else None,
            caller=call.caller,
        )
        current_session().handle(hit)
        if held:
            held.is_edited |= any(map(operator.is_not, before, call.arrival.arrays))

    def _capture(self, call: _ProbeRun) -> Stop:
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
            backward=bool(self.base and self.base.backward)
            or bool(self.as_traced)
            or is_in_eager_backward_pass(call.caller),
            hints=call.notices,
            caller_ran_on=call.caller is None,
        )
        return self._with_reason(stop)

    def _with_reason(self, stop: Stop) -> Stop:
        """The device says only that the condition held. Name the variable."""
        tested, frame = self.trigger.tested, stop.frames[stop.opening_index]
        if stop.reason or tested is None:
            return stop
        if not tested.is_trouble_word:
            return replace(stop, reason=tested.text, culprit=tested.first_variable(frame))
        return judge(tested, frame).applied_to(
            replace(stop, reason=tested.text, kind=StopKind.NONFINITE)
        )


def _shardings_once_compiled(arrays: Sequence[Any], placement: Placement) -> dict[int, str]:
    """XLA chooses the shardings. It reports them into this dict while it compiles."""
    shardings: dict[int, str] = {}

    def report(position: int, shape: tuple[int, ...], sharding: Any) -> None:
        with contextlib.suppress(ValueError):  # Its shards are uneven.
            shardings[position] = jax_arrays.sharding_label(sharding, shape)

    if placement.count > 1 and not placement.per_device:
        for position, array in enumerate(arrays):
            if array.ndim:
                callback = functools.partial(report, position, array.shape)
                jax.debug.inspect_array_sharding(array, callback=callback)
    return shardings
