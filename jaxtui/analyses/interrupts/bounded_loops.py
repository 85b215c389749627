"""Compiles the iterations of a `while` loop with a bound on it, and on every loop inside it."""

import functools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxtui.jax_internals.ir.nodes import PLACEMENTS, Cond, Op, Program, Scan, While
from jaxtui.replay.walker.decisions import TESTS
from jaxtui.replay.walker.staging import interpret, stage, with_finished_lanes

_MAX_TESTS = 4
_Seen = dict[Op, list[Any]]


class LoopState(NamedTuple):
    """Where a run of iterations has got to."""

    made: Any
    carry: list[Any]
    has_overrun: Any
    """A loop inside the next iteration has met its bound. That iteration is not made."""
    samples: list[list[Any]]
    """For each of the loop's `tests`, its operands and its result in the last iteration made."""


class BoundedLoop:
    """One `while` loop, compiled once for any number of iterations."""

    def __init__(self, op: While) -> None:
        self.op, self.tests = op, _deciding(op)[:_MAX_TESTS]
        self.advance = jax.jit(self._advance)
        """Takes the most iterations to make, the most for an inner loop, and its operands."""

    def _advance(self, steps: Any, limit: Any, *operands: Any) -> LoopState:
        op = self.op
        tested, constants, carry, _ = op.split(operands)

        def goes_on(state: LoopState) -> Any:
            (passes,), _ = _run(op.test, limit, *tested, *state.carry)
            return (state.made < steps) & passes.any() & ~state.has_overrun

        def step(state: LoopState) -> LoopState:
            seen: _Seen = {}
            carry, has_overrun = _iterate(op, limit, tested, constants, state.carry, seen)
            after = LoopState(state.made + 1, carry, has_overrun, [seen[x] for x in self.tests])
            before = state._replace(has_overrun=has_overrun)
            return LoopState(*jax.lax.cond(has_overrun, lambda: before, lambda: after))

        kinds = [(x, op.test if x in op.test.ops else op.body) for x in self.tests]
        samples = [
            [
                jnp.zeros(body.types[at].shape, body.types[at].dtype)
                for at in (*x.inputs, *x.outputs)
            ]
            for x, body in kinds
        ]
        return jax.lax.while_loop(goes_on, step, LoopState(np.int32(0), carry, np.False_, samples))


def has_while(op: Op) -> bool:
    return isinstance(op, While) or any(isinstance(inner, While) for inner in op.inner_ops())


def _iterate(
    op: While, limit: Any, tested: Any, constants: Any, carry: Any, seen: _Seen | None = None
) -> tuple[list[Any], Any]:
    (goes_on,), _ = _run(op.test, limit, *tested, *carry, seen=seen)
    results, has_overrun = _run(op.body, limit, *constants, *carry, seen=seen)
    return with_finished_lanes(goes_on, results, carry) if op.has_lanes else results, has_overrun


def _run(
    program: Program, limit: Any, *arguments: Any, seen: _Seen | None = None
) -> tuple[list[Any], Any]:
    """Also return whether a loop has met the limit. `seen` gets each operation's values."""
    overruns = [jnp.zeros((), bool)]

    def apply(op: Op, values: Sequence[Any]) -> Sequence[Any]:
        if has_while(op):
            results, has_overrun = _with_loops(op, limit, values)
            overruns.append(has_overrun)
        else:
            results = list(values if op.name in PLACEMENTS else stage(op, values))
        if seen is not None:
            seen[op] = [*values, *results]
        return results

    return interpret(program, arguments, apply), functools.reduce(jnp.logical_or, overruns)


def _with_loops(op: Op, limit: Any, values: Sequence[Any]) -> tuple[list[Any], Any]:
    if isinstance(op, Cond):
        branches = [functools.partial(_run, body, limit) for body in op.bodies]
        results, has_overrun = jax.lax.switch(values[0], branches, *values[1:])
        return results, has_overrun
    assert isinstance(op, Scan | While)
    tested, constants, carry, xs = op.split(values)
    if isinstance(op, While):

        def goes_on(state: Any) -> Any:
            return _run(op.test, limit, *tested, *state[1])[0][0].any() & ~state[2]

        def step(state: Any) -> Any:
            carry, has_overrun = _iterate(op, limit, tested, constants, state[1])
            return state[0] + 1, carry, has_overrun | (state[0] >= limit)

        _, carry, has_overrun = jax.lax.while_loop(goes_on, step, (np.int32(0), carry, np.False_))
        return carry, has_overrun

    def scan_step(state: Any, row: Any) -> Any:
        # After one overrun, the other steps' loops have nothing to add.
        results, has_overrun = _run(
            op.body, jnp.where(state[1], 0, limit), *constants, *state[0], *row
        )
        return (results[: len(carry)], state[1] | has_overrun), results[len(carry) :]

    (last, has_overrun), rows = jax.lax.scan(
        scan_step, (carry, np.False_), xs, op.length, op.is_reversed
    )
    return [*last, *rows], has_overrun


def _deciding(loop: While) -> list[Op]:
    """The comparisons in its test, and then those in its body that set a flag for the test."""
    test, body = loop.test, loop.body
    reached = list(_behind(test, test.outputs))
    carried = test.inputs[len(test.inputs) - len(body.outputs) :]
    flags = [body.outputs[carried.index(slot)] for slot, _ in reached if slot in carried]
    return [op for _, op in (*reached, *_behind(body, flags)) if op]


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
