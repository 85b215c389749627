"""Replays a marked program for its recording, and holds it to what the compiled call really had."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from jaxtui.jax_internals import arrays
from jaxtui.jax_internals.programs import PROBE, Address, Op, Program
from jaxtui.replay import progress
from jaxtui.replay.lines.drift import Computation, Drift
from jaxtui.replay.lines.marks import Line
from jaxtui.replay.lines.recording import Recording
from jaxtui.replay.lines.scribe import Scribe, Whereabouts
from jaxtui.replay.lines.witness import Testimony
from jaxtui.replay.running.call import Replayable
from jaxtui.replay.running.evaluate import Loop, branch_index, cost, is_loop, run, run_op
from jaxtui.replay.running.machines import Machine, Shards
from jaxtui.replay.running.staging import has_lanes, interpret, loop_parts

LOOP_BUDGET = 20_000
"""How many operations of a loop are recorded. The rest of its iterations run compiled."""
_MIN_ITERATIONS = 4


@dataclass(frozen=True)
class Focus:
    """What must be in the recording: a line in some iteration, or the address of a stop."""

    tag: str = ""
    iterations: tuple[int, ...] = ()
    address: Address = ()
    device: int = 0
    testimony: Testimony = field(default_factory=Testimony)


def record(call: Replayable, focus: Focus, known: dict[int, Any] | None = None) -> Recording:
    """`known` has the values of slots that are computed already. It is emptied on the way."""
    # At a NaN the user is waiting for an answer, and has not asked to step.
    budget, program = LOOP_BUDGET // 10 if focus.tag else LOOP_BUDGET, call.program
    progress.stage("recording its lines", min(cost(program), len(program.ops) + budget))
    recorder = _Recorder(call, focus, known or {})
    arguments = [_Value(argument, None) for argument in call.arguments]
    recorder.run(program, arguments, Whereabouts(Machine()), budget)
    return Recording(recorder.scribe.entries, recorder.scribe.stops, recorder.drift.settle())


class _Value(NamedTuple):
    array: Any
    computation: Computation | None


def _arrays(values: Sequence[_Value]) -> list[Any]:
    return [value.array for value in values]


class _Recorder:
    def __init__(self, call: Replayable, focus: Focus, known: dict[int, Any]) -> None:
        self._focus, self._known = focus, known
        self._stops = sorted(focus.testimony.addresses.values())
        self.drift = Drift(call.program)
        place = focus.address or ((focus.tag, focus.iterations) if focus.tag else None)
        self.scribe = Scribe(call.arguments, set(self._stops), place)
        # A call whose results are gone has none.
        outputs = zip(call.program.outputs, call.results, strict=False)
        self._results = {slot: (x, call.output_name(i)) for i, (slot, x) in enumerate(outputs)}

    def run(
        self, program: Program, arguments: Sequence[_Value], where: Whereabouts, budget: int
    ) -> list[_Value]:
        held, machine = self._holder(program, where), where.machine

        def apply(op: Op, values: Sequence[_Value]) -> Sequence[_Value]:
            if op.name == PROBE:
                self.scribe.on_probe(op, values, where)
                return ()
            has_marks = any(inner.name == PROBE for body in op.bodies for inner in body.all_ops())
            entered = self._enter(op, values, where, budget) if has_marks else None
            return list(map(held, op.outputs, entered or self._computed(op, values, where)))

        inputs = list(map(held, program.inputs, arguments))
        return interpret(program, inputs, apply, lambda x: _Value(machine.spread(x), None))

    def _holder(self, program: Program, where: Whereabouts) -> Callable[[int, _Value], _Value]:
        """A function that gives a slot the value that the compiled call had, if that is known."""
        witnessed = self._focus.testimony.values.get(where.address, {})
        truth = {slot: (value, "a value of a stop") for slot, value in witnessed.items()}
        truth |= {} if where.address else self._results

        def held(slot: int, value: _Value) -> _Value:
            real, name = truth.get(slot, (None, ""))
            kind = program.types[slot]
            if not arrays.is_array(real) or (real.shape, real.dtype) != (kind.shape, kind.dtype):
                return value
            if arrays.is_key(real) or arrays.why_unreadable(real):
                return value
            contents = np.asarray(real)
            if self.drift.check(
                value.computation, where.machine.local(value.array), contents, name
            ):
                return _Value(value.array, None)
            return _Value(where.machine.with_local(value.array, contents.copy()), None)

        return held

    def _computed(self, op: Op, values: Sequence[_Value], where: Whereabouts) -> list[_Value]:
        if not where.address and self._known and all(slot in self._known for slot in op.outputs):
            results: Sequence[Any] = [self._known.pop(slot) for slot in op.outputs]
        else:
            results = run_op(op, _arrays(values), where.machine)
        return self._made_of(results, values, where)

    def _made_of(
        self, results: Sequence[Any], sources: Sequence[_Value], where: Whereabouts
    ) -> list[_Value]:
        origins = [where.choice, *(source.computation for source in sources)]
        if len(results) == 1:
            return [_Value(results[0], self.drift.computed(origins))]
        whole = self.drift.computed(origins)
        return [_Value(result, self.drift.computed([whole])) for result in results]

    def _enter(
        self, op: Op, values: Sequence[_Value], where: Whereabouts, budget: int
    ) -> list[_Value] | None:
        """Record a body, and return the operation's results if that yields them."""
        machine = where.machine
        if is_loop(op):
            return self._loop(op, values, where, budget)
        if op.name == "cond":
            which = branch_index(op, _arrays(values), machine)
            choice = self.drift.computed([where.choice, values[0].computation])
            inside = replace(where.inside(op, which), choice=choice)
            results = self.run(op.bodies[which], values[1:], inside, budget)
            # Other devices may take another branch.
            return self._passed_on(results, choice) if machine.device is None else None
        if machine.device is not None:
            return None
        shards = Shards(op)
        shards = shards.on(min(self._focus.device, shards.count - 1))
        blocks = zip(shards.enter(_arrays(values)), values, strict=True)
        inputs = [_Value(block, whole.computation) for block, whole in blocks]
        results = self.run(
            op.bodies[0], inputs, replace(where.inside(op, 0), machine=shards), budget
        )
        wholes = zip(shards.leave(_arrays(results)), results, strict=True)
        return self._passed_on([_Value(whole, block.computation) for whole, block in wholes], None)

    def _passed_on(self, values: Sequence[_Value], also: Computation | None) -> list[_Value]:
        return [_Value(x.array, self.drift.computed([x.computation, also])) for x in values]

    def _loop(
        self, op: Op, values: Sequence[_Value], where: Whereabouts, budget: int
    ) -> list[_Value]:
        loop, here = Loop(op, _arrays(values), where.machine), (*where.address, op.position)
        tested, constants, initial, xs = loop_parts(op, values)
        stops = [address[len(here)] for address in self._stops if address[: len(here)] == here]
        # A `while_loop` that has drifted may end before the last stop in it.
        length = max(loop.length, *(step + 1 for step in stops), 0)
        width = min(length, max(_MIN_ITERATIONS, budget // max(cost(loop.body), 1)))
        start = max(min(self._step_in_focus(loop, where) - width // 2, length - width), 0)

        def compiled(first: int, end: int, carry: Sequence[_Value]) -> list[_Value]:
            if first >= end:
                return list(carry)
            results = loop.carry_before(end, first, _arrays(carry))
            return self._made_of(results, [*tested, *constants, *carry, *xs], where)

        has_rows = len(op.outputs) > len(initial)
        rows = self._computed(op, values, where)[len(initial) :] if has_rows else []
        self.scribe.on_gap(loop, here, range(start))
        carry, step = compiled(0, start, initial), start
        while step < min(start + width, length):
            failures, inside = self.drift.failures, where.in_step(loop, step)
            sliced = loop.inputs(step, ())[len(constants) :]
            row = [_Value(part, x.computation) for part, x in zip(sliced, xs, strict=True)]
            inputs = self._passed_on([*carry, *row], None)
            inputs = list(
                map(self._holder(loop.body, inside), loop.body.inputs, [*constants, *inputs])
            )
            carry, since = inputs[len(constants) : len(constants) + len(carry)], self.drift.count
            if has_lanes(op):
                (goes_on,) = run(op.bodies[1], _arrays([*tested, *carry]), where.machine)
                inside = replace(inside, masks=(*inside.masks, where.machine.local(goes_on)))
            results = self.run(loop.body, inputs, inside, budget // width)
            if self.drift.failures > failures and not has_lanes(op):
                carry = results[: len(carry)]  # Only these have come from the real values.
            else:
                carry = compiled(step, step + 1, carry)
                self._check_step(loop, step, results, carry, rows, since)
            step += 1
            if self.drift.failures > failures and op.name == "while":
                rest = Loop(op, loop.with_carry(_arrays(carry)), where.machine).length
                length = max(step + rest, *(stop + 1 for stop in stops))
        self.scribe.on_gap(loop, here, range(step, length))
        return [*compiled(step, length, carry), *rows]

    def _check_step(
        self,
        loop: Loop,
        step: int,
        results: Sequence[_Value],
        carry: Sequence[_Value],
        rows: Sequence[_Value],
        since: int,
    ) -> None:
        """Each recorded iteration starts from a compiled one, so its drift cannot add up."""
        if has_lanes(loop.op):  # The lanes that have finished keep their old values.
            return
        local, iteration = loop.machine.local, loop.iteration(step)
        for position, (ours, theirs) in enumerate(zip(results, [*carry, *rows], strict=True)):
            if not arrays.is_key(theirs.array):
                whole = local(theirs.array)
                part = whole if position < len(carry) else whole[iteration, ...]
                name = f"a result of iteration {iteration}"
                self.drift.check(ours.computation, local(ours.array), part, name, since)

    def _step_in_focus(self, loop: Loop, where: Whereabouts) -> int:
        focus, here = self._focus, (*where.address, loop.op.position)
        if focus.address[: len(here)] == here:
            return focus.address[len(here)]
        probes = (op.params["probe"] for op in loop.body.all_ops() if op.name == PROBE)
        is_around = any(isinstance(probe, Line) and probe.tag == focus.tag for probe in probes)
        if is_around and len(where.iterations) < len(focus.iterations):
            return int(loop.iteration(focus.iterations[len(where.iterations)]))
        return 0
