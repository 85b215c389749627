"""Walks from one element of a program's output back to its source, for a follower."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from jaxtui.jax_internals.ir.nodes import Cond, Loop, Op, Program, ShardMap
from jaxtui.replay.walker.forward import branch_taken
from jaxtui.replay.walker.loops import LoopRun
from jaxtui.replay.walker.machines import Machine, Shards
from jaxtui.replay.walker.tape import Tape
from jaxtui.stops.arrays import Array
from jaxtui.stops.summary import Index, unravel

# A value that moves along a carry, one element a step, would take a run of the loop for each.
_JUMPS_BY_ELEMENT = 12
_MAX_JUMPS = 40


@dataclass(frozen=True)
class Element:
    """A place in an operand, on the device that `machine` looks at."""

    operand: int
    index: Index
    machine: Machine


@dataclass(frozen=True)
class OpRun:
    """The operation that the walk has come to. `result` is the position of the one it follows."""

    op: Op
    program: Program
    values: Sequence[Any]
    results: Sequence[Any]
    result: int
    iterations: tuple[int, ...]


class Follower(Protocol):
    """Knows what is being followed, such as a NaN, and nothing of control flow."""

    def detour(self, tape: Tape, position: int, machine: Machine) -> tuple[int, Index] | None:
        """A slot and an element to follow instead of the result of this operation."""

    def source_of(self, run: OpRun, index: Index, machine: Machine) -> Element | None:
        """For an operation with no body. None ends the walk."""

    def element_in(self, contents: Array, expected: Index | None) -> Index | None:
        """Where to go on in a body's result, which may not round as it did when it ran compiled."""

    def step_that_made(
        self, loop: LoopRun, end: int, leaf: int, index: Index | None, value: Any
    ) -> int:
        """The step since which a carry's element has been like `value`; -1 if it came in so."""

    def on_whole(self, run: OpRun, index: Index | None, machine: Machine) -> None:
        """The walk ends at an operation whose body it cannot follow."""

    def on_constant(self, program: Program, slot: int) -> None:
        """The walk ends at a constant."""


def follow(tape: Tape, output: int, index: Index, follower: Follower) -> Element | None:
    """Return the element of an argument that the walk leads to, if it does not end before."""
    return _Walk(follower).follow(tape, tape.program.outputs[output], index, Machine(), ())


class _Walk:
    """Each method returns the operand that the value came in with, or None if it found the end."""

    def __init__(self, follower: Follower) -> None:
        self._follower = follower

    def follow(
        self, tape: Tape, slot: int, index: Index, machine: Machine, iterations: tuple[int, ...]
    ) -> Element | None:
        program = tape.program
        while op := program.producer(slot):
            if detour := self._follower.detour(tape, op.position, machine):
                slot, index = detour
                continue
            here = OpRun(op, program, *tape.around(op.position), op.outputs.index(slot), iterations)
            if (element := self._through(here, index, machine)) is None:
                return None
            slot, index, machine = op.inputs[element.operand], element.index, element.machine
        if slot in program.inputs:
            return Element(program.inputs.index(slot), index, machine)
        self._follower.on_constant(program, slot)
        return None

    def _through(self, here: OpRun, index: Index, machine: Machine) -> Element | None:
        op, values = here.op, here.values
        if isinstance(op, Cond):
            tape = Tape(op.body_at(branch_taken(op, values[0], machine)), values[1:], machine)
            found = self._enter(here, tape, here.result, index, machine)
            return found and replace(found, operand=found.operand + 1)
        if isinstance(op, Loop):
            return self._through_loop(op, here, index, machine)
        if not isinstance(op, ShardMap):
            return self._follower.source_of(here, index, machine)
        if machine.device is None:
            return self._through_shards(op, here, index)
        self._follower.on_whole(here, index, machine)
        return None

    def _enter(
        self,
        here: OpRun,
        tape: Tape,
        output: int,
        index: Index | None,
        machine: Machine,
        steps: tuple[int, ...] = (),
    ) -> Element | None:
        at = self._follower.element_in(machine.local(tape.output(output)), index)
        if at is None:
            self._follower.on_whole(
                here, None, Machine() if isinstance(here.op, ShardMap) else machine
            )
            return None
        slot = tape.program.outputs[output]
        return self.follow(tape, slot, at, machine, (*here.iterations, *steps))

    def _through_shards(self, op: ShardMap, here: OpRun, index: Index) -> Element | None:
        shards, shape = Shards(op), here.results[here.result].shape
        places = shards.positions(shape, op.out_specs[here.result])
        flat = int(np.ravel_multi_index(index, shape)) if shape else 0
        machine, at = shards.split_index(unravel(int((places == flat).argmax()), places.shape))
        tape = Tape(op.body, shards.enter(here.values), machine)
        if (found := self._enter(here, tape, here.result, at, machine)) is None:
            return None
        shape = np.shape(here.values[found.operand])
        places = shards.positions(shape, op.in_specs[found.operand])
        flat = int(places[found.machine.whole_index(found.index)])
        return Element(found.operand, unravel(flat, shape), Machine())

    def _through_loop(
        self, op: Loop, here: OpRun, start: Index, machine: Machine
    ) -> Element | None:
        loop = LoopRun(op, here.values, machine)
        first_carry = len(loop.tested) + len(loop.constants)
        leaf, carried, step = here.result, len(loop.initial), loop.length
        value = machine.local(here.results[leaf])[start]
        index: Index | None = start
        for jumps in range(_MAX_JUMPS):
            loop.machine = machine
            if leaf >= carried:
                step, index = op.iteration(start[0]), start[1:]
            else:
                index = index if jumps < _JUMPS_BY_ELEMENT else None
                first = self._follower.step_that_made(loop, step, leaf, index, value)
                # It was so from the start. One exact step tells whether that is why it still is.
                if first < 0 and (jumps or not step or op.has_lanes):
                    if index is None:
                        index = self._follower.element_in(machine.local(loop.initial[leaf]), None)
                    return Element(first_carry + leaf, index or (), machine)
                step = step - 1 if first < 0 else min(first, step - 1)
            inputs = loop.inputs(step, loop.carry_before(step))
            tape = Tape(op.body, inputs, machine)
            if (found := self._enter(here, tape, leaf, index, machine, loop.counted(step))) is None:
                return None
            leaf, index, machine = found.operand - len(loop.constants), found.index, found.machine
            if not 0 <= leaf < carried:
                index = index if leaf < 0 else (op.iteration(step), *index)
                return Element(len(loop.tested) + found.operand, index, machine)
            value = machine.local(inputs[found.operand])[index]
        self._follower.on_whole(here, start, machine)
        return None
