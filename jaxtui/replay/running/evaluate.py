"""Runs a program operation by operation. A long loop is compiled instead."""

import functools
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from jaxtui.jax_internals.programs import PROBE, Op, Program
from jaxtui.replay.running import staged_loops
from jaxtui.replay.running.machines import Machine, Shards
from jaxtui.replay.running.staged_loops import can_be_bad, is_bad
from jaxtui.replay.running.staging import interpret, loop_parts, stage
from jaxtui.values.summary import Index

# Compiled code rounds differently, so a short scan is better run as its body will be searched.
_SHORT_LENGTH = 64
_SHORT_COST = 20_000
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
    if _is_short(op):
        return Loop(op, values, machine).results()
    return machine.compile_once(_whole, op)(*values)


def _whole(op: Op, *values: Any) -> Sequence[Any]:
    return stage(op, values)


def branch_of(op: Op, values: Sequence[Any], machine: Machine) -> Program:
    return op.bodies[min(max(int(machine.local(values[0])), 0), len(op.bodies) - 1)]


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


def _is_short(op: Op) -> bool:
    is_scan = op.name == "scan"
    return is_scan and 0 < op.params["length"] <= _SHORT_LENGTH and _op_cost(op) <= _SHORT_COST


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

    def results(self) -> list[Any]:
        carry, rows = self.initial, []
        for step in range(self.length):
            results = run(self.body, self.inputs(step, carry), self.machine)
            carry = results[: len(carry)]
            rows.append(results[len(carry) :])
        columns = zip(*(rows[::-1] if self.op.params["reverse"] else rows), strict=True)
        stack = self.machine.compile(staged_loops.stacked)
        return [*carry, *(stack(*column)[0] for column in columns)]

    def carry_before(self, step: int, start: int = 0, carry: Sequence[Any] = ()) -> Sequence[Any]:
        """`carry` is that before `start`, if that is not the first step."""
        return self._run(start, step, carry or self.initial, 0, 0, False)[0]

    def first_of_streak(self, end: int, leaf: int, index: Index | None, is_nan: bool) -> int:
        """The step since which a carry's element has been NaN, or inf, until just before `end`.

        It is -1 if the element came in like that. With no index, any element counts.
        """
        shape = self.machine.local(self.initial[leaf]).shape
        flat = -1 if index is None else int(np.ravel_multi_index(index, shape)) if shape else 0
        last_good = self._run(0, end, self.initial, leaf, flat, is_nan)[1]
        was_bad = is_bad(self.machine.local(self.initial[leaf]), flat, is_nan)
        return -1 if last_good < 0 and was_bad else last_good + 1

    def with_carry(self, carry: Sequence[Any]) -> list[Any]:
        return [*self.tested, *self.constants, *carry, *self.xs]

    def _run(
        self, start: int, end: int, carry: Sequence[Any], leaf: int, flat: int, is_nan: bool
    ) -> tuple[Sequence[Any], int]:
        if start >= end or not carry:
            return carry, -1
        if not _is_short(self.op):
            numbers = map(self._number, (start, end, flat, is_nan))
            advanced = self.machine.compile_once(staged_loops.advanced, self.op)
            *carry, last_good = advanced(*numbers, *self.with_carry(carry))
            return carry, int(self.machine.local(last_good)[leaf])
        last = -1
        for step in range(start, end):
            carry = run(self.body, self.inputs(step, carry), self.machine)[: len(carry)]
            watched = carry[leaf]
            if not (can_be_bad(watched) and is_bad(self.machine.local(watched), flat, is_nan)):
                last = step
        return carry, last

    def _number(self, number: int) -> Any:
        return self.machine.spread(np.int32(number))
