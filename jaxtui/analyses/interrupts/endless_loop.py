"""Replays a call for a bounded time, to show the test of the `while` loop that does not end.

The program's devices are busy with that very loop, so this runs on the workbench.
"""

import functools
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp

from jaxtui.inspection.workbench import workbench
from jaxtui.jax_internals.ir.nodes import (
    PLACEMENTS,
    Cond,
    Op,
    Program,
    Scan,
    ShardMap,
    Unreplayable,
    While,
)
from jaxtui.replay.walker.decisions import TESTS
from jaxtui.replay.walker.floats import is_float
from jaxtui.replay.walker.forward import branch_taken, run_op
from jaxtui.replay.walker.loops import LoopRun, bytes_of
from jaxtui.replay.walker.machines import Machine
from jaxtui.replay.walker.staging import interpret

_MAX_ITERATIONS = 100_000
_LOOP_SECONDS = 0.15
"""After which a loop that has made `_MIN_ITERATIONS` counts as the one."""
_MIN_ITERATIONS = 1000
_MAX_SECONDS = 3.0
_MAX_TESTS = 4
_Values = dict[int, Any]


@dataclass(frozen=True, eq=False)
class LoopTest:
    """A comparison that decides whether the loop goes on."""

    op: Op
    samples: Sequence[tuple[int, Sequence[Any], Any]]
    """For a few iterations, the last one last: its number, the operands and the result."""


@dataclass(frozen=True, eq=False)
class EndlessLoop:
    """One that is still going when the replay ends."""

    op: While
    iterations: int
    tests: Sequence[LoopTest]
    carry: Sequence[Any]
    is_stuck: bool
    """Its last iteration has changed nothing at all, so no later one can."""
    are_floats_stuck: bool


class _Found(Exception):
    def __init__(self, loop: EndlessLoop | None) -> None:
        self.loop = loop


def find_endless_loop(program: Program, arguments: Sequence[Any]) -> EndlessLoop | None:
    """None if no loop has failed to end so far. Call it on the workbench."""
    if any(isinstance(op, ShardMap) for op in program.all_ops()):
        raise Unreplayable("it has a shard_map, and its devices are busy")
    for body in (program, *(body for op in program.all_ops() for body in op.bodies)):
        body.constants = {slot: workbench().adopt(x) for slot, x in body.constants.items()}
    try:
        _Replay().run(program, list(map(workbench().adopt, arguments)))
    except _Found as found:
        return found.loop
    return None


class _Replay:
    def __init__(self) -> None:
        self._machine = Machine()
        self._deadline = time.monotonic() + _MAX_SECONDS

    def run(self, program: Program, arguments: Sequence[Any], seen: _Values | None = None) -> Any:
        """`seen` gets the value of each slot."""

        def apply(op: Op, values: Sequence[Any]) -> Sequence[Any]:
            results = self._apply(op, values)
            if seen is not None:
                seen.update(zip((*op.inputs, *op.outputs), (*values, *results), strict=True))
            return results

        return interpret(program, arguments, apply)

    def _apply(self, op: Op, values: Sequence[Any]) -> Sequence[Any]:
        if op.name in PLACEMENTS:
            return values
        if isinstance(op, While):
            return self._while(op, values)
        if isinstance(op, Cond) and _has_while(op):
            results: Sequence[Any] = self.run(
                op.body_at(branch_taken(op, values[0], self._machine)), values[1:]
            )
            return results
        if isinstance(op, Scan) and op.length and _has_while(op):
            return self._scan(op, values)
        return run_op(op, values, self._machine)

    def _scan(self, op: Scan, values: Sequence[Any]) -> Sequence[Any]:
        loop = LoopRun(op, values, self._machine)
        carry, rows = loop.initial, []
        for step in range(loop.length):
            if time.monotonic() > self._deadline:
                raise _Found(None)
            results = self.run(op.body, loop.inputs(step, carry))
            carry = results[: len(carry)]
            rows.append(results[len(carry) :])
        columns = zip(*(rows[::-1] if op.is_reversed else rows), strict=True)
        return [*carry, *(jnp.stack(column) for column in columns)]

    def _while(self, op: While, values: Sequence[Any]) -> Sequence[Any]:
        loop = LoopRun(op, values, self._machine)
        carry: Sequence[Any] = loop.initial
        done, began = 0, time.monotonic()
        while self._goes_on(loop, carry):
            is_long = done >= _MIN_ITERATIONS and time.monotonic() > began + _LOOP_SECONDS
            is_late = done > 0 and time.monotonic() > self._deadline
            if done >= _MAX_ITERATIONS or is_long or is_late:
                raise _Found(self._endless(loop, done, carry))
            if _has_while(op):  # Compiled, an inner loop would have no bound.
                made, carry = 1, self._step(loop, carry)
            else:
                made, carry = loop.advance(min(max(9 * done, 1), _MAX_ITERATIONS - done), carry)
                began = began if done else time.monotonic()  # That one has compiled it.
            done += made
        return carry

    def _goes_on(self, loop: LoopRun, carry: Sequence[Any]) -> bool:
        assert isinstance(loop.op, While)
        return bool(self._machine.local(self.run(loop.op.test, [*loop.tested, *carry])[0]).any())

    def _step(self, loop: LoopRun, carry: Sequence[Any], seen: _Values | None = None) -> Any:
        assert isinstance(loop.op, While)
        results = self.run(loop.op.body, [*loop.constants, *carry], seen)
        if not loop.op.has_lanes:
            return results
        (goes_on,) = self.run(loop.op.test, [*loop.tested, *carry])
        spread = functools.partial(jnp.reshape, goes_on)
        return [
            jnp.where(spread((*goes_on.shape, *[1] * (new.ndim - goes_on.ndim))), new, old)
            for new, old in zip(results, carry, strict=True)
        ]

    def _endless(self, loop: LoopRun, done: int, carry: Sequence[Any]) -> EndlessLoop:
        op = loop.op
        assert isinstance(op, While)
        self._deadline = time.monotonic() + _MAX_SECONDS
        after = self._step(loop, carry) if _has_while(op) else loop.advance(1, carry)[1]
        in_test, in_body = _deciding(op)
        tests: dict[Op, list[tuple[int, Sequence[Any], Any]]] = {}
        for number, state in ((0, loop.initial), (done, carry), (done + 1, after)):
            tested: _Values = {}
            computed: _Values = {}
            self.run(op.test, [*loop.tested, *state], tested)
            if in_body:
                self._step(loop, state, computed)
            for ops, seen in ((in_test, tested), (in_body, computed)):
                for one in ops:
                    sample = number, [seen[slot] for slot in one.inputs], seen[one.outputs[0]]
                    tests.setdefault(one, []).append(sample)
        same = [bytes_of(old) == bytes_of(new) for old, new in zip(carry, after, strict=True)]
        floats = [is_same for is_same, x in zip(same, carry, strict=True) if is_float(x)]
        found = [LoopTest(one, samples) for one, samples in tests.items()][:_MAX_TESTS]
        return EndlessLoop(op, done + 1, found, after, all(same), bool(floats) and all(floats))


def _has_while(op: Op) -> bool:
    return any(isinstance(inner, While) for inner in op.inner_ops())


def _deciding(loop: While) -> tuple[list[Op], list[Op]]:
    """The comparisons in its test, and those in its body that set a flag which the test reads."""
    test, body = loop.test, loop.body
    reached = list(_behind(test, test.outputs))
    carried = test.inputs[len(test.inputs) - len(body.outputs) :]
    flags = [body.outputs[carried.index(slot)] for slot, _ in reached if slot in carried]
    return [op for _, op in reached if op], [op for _, op in _behind(body, flags) if op]


def _behind(program: Program, slots: Sequence[int]) -> Iterator[tuple[int, Op | None]]:
    """Go back through logic, to each comparison and each input."""
    pending, seen = deque(slots), set()
    while pending:
        if (slot := pending.popleft()) in seen or program.types[slot].dtype != bool:
            continue
        seen.add(slot)
        op = program.producer(slot)
        if op is None or op.name in TESTS:
            yield slot, op
        else:
            pending += op.inputs
