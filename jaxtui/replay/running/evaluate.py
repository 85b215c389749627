"""Runs a program operation by operation. A loop is compiled, to round as the program's did."""

import functools
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from jaxtui.jax_internals.programs import PROBE, Op, Program
from jaxtui.replay.running import staged_loops
from jaxtui.replay.running.machines import Machine, Shards
from jaxtui.replay.running.staged_loops import is_bad
from jaxtui.replay.running.staging import interpret, loop_parts, stage
from jaxtui.values.summary import Index

_GUESSED_LENGTH = 16
_costs: WeakKeyDictionary[Program, int] = WeakKeyDictionary()


def run(program: Program, arguments: Sequence[Any], machine: Machine) -> list[Any]:
    return interpret(program, arguments, functools.partial(run_op, machine=machine), machine.spread)


def run_op(op: Op, values: Sequence[Any], machine: Machine) -> Sequence[Any]:
    if not op.outputs:
        return ()
    if not op.bodies:
        return machine.apply(op, values)
    if op.name == "cond" and np.ptp(np.asarray(values[0])) == 0:
        return run(branch_of(op, values, machine), values[1:], machine)
    if op.name == "shard_map" and machine.device is None:
        shards = Shards(op)
        return shards.leave(run(op.bodies[0], shards.enter(values), shards))
    return machine.compile_once(_whole, op)(*values)


def _whole(op: Op, *values: Any) -> Sequence[Any]:
    return stage(op, values)


def branch_of(op: Op, values: Sequence[Any], machine: Machine) -> Program:
    return op.bodies[branch_index(op, values, machine)]


def branch_index(op: Op, values: Sequence[Any], machine: Machine) -> int:
    return min(max(int(machine.local(values[0])), 0), len(op.bodies) - 1)


def cost(program: Program) -> int:
    """About how many operations a run takes."""
    if program not in _costs:
        _costs[program] = sum(_op_cost(op) for op in program.ops if op.name != PROBE)
    return _costs[program]


def _op_cost(op: Op) -> int:
    repeats = op.params["length"] if op.name == "scan" else _GUESSED_LENGTH if is_loop(op) else 1
    return int(repeats) * max(map(cost, op.bodies), default=1)


def is_loop(op: Op) -> bool:
    return op.name in ("scan", "while")


class Loop:
    """One run of a `scan` or a `while_loop`. It keeps one carry at a time, however long it is.

    A step counts the iterations as they run. An iteration is a position in what is scanned over.
    """

    def __init__(self, op: Op, values: Sequence[Any], machine: Machine) -> None:
        self.op, self.body, self.machine = op, op.bodies[0], machine
        self._values = list(values)
        self.tested, self.constants, self.initial, self.xs = loop_parts(op, values)

    @functools.cached_property
    def length(self) -> int:
        if self.op.name == "scan":
            return int(self.op.params["length"])
        (count,) = self.machine.compile_once(staged_loops.counted, self.op)(*self._values)
        return int(self.machine.local(count))

    def iteration(self, step: Any) -> Any:
        """It also turns an iteration into its step."""
        return staged_loops.iteration(self.op, step)

    def inputs(self, step: int, carry: Sequence[Any]) -> list[Any]:
        sliced = self.machine.compile_once(staged_loops.sliced, self.op)
        x = sliced(self._number(step), *self.xs) if self.xs else ()
        return [*self.constants, *carry, *x]

    def carry_before(self, step: int, start: int = 0, carry: Sequence[Any] = ()) -> Sequence[Any]:
        """`carry` is that before `start`, if that is not the first step."""
        return self._run(start, step, carry or self.initial, 0, False)[0]

    def first_of_streak(self, end: int, leaf: int, index: Index | None, is_nan: bool) -> int:
        """The step since which a carry's element has been NaN, or inf, until just before `end`.

        It is -1 if the element came in like that. With no index, any element counts.
        """
        shape = self.machine.local(self.initial[leaf]).shape
        flat = -1 if index is None else int(np.ravel_multi_index(index, shape)) if shape else 0
        found = self._run(0, end, self.initial, flat, is_nan)[1]
        last_good = -1 if found is None else int(self.machine.local(found)[leaf])
        was_bad = is_bad(self.machine.local(self.initial[leaf]), flat, is_nan)
        return -1 if last_good < 0 and was_bad else last_good + 1

    def with_carry(self, carry: Sequence[Any]) -> list[Any]:
        return [*self.tested, *self.constants, *carry, *self.xs]

    def _run(
        self, start: int, end: int, carry: Sequence[Any], flat: int, is_nan: bool
    ) -> tuple[Sequence[Any], Any]:
        if start >= end or not carry:
            return carry, None
        numbers = map(self._number, (start, end, flat, is_nan))
        advanced = self.machine.compile_once(staged_loops.advanced, self.op)
        *carry, last_good = advanced(*numbers, *self.with_carry(carry))
        return carry, last_good

    def _number(self, number: int) -> Any:
        return self.machine.spread(np.int32(number))
