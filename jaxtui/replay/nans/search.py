"""Follows one NaN or inf of a program's output back to where it came from."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from jaxtui.jax_internals.programs import Op, Program
from jaxtui.replay.nans.dependence import Element, depend
from jaxtui.replay.nans.loss import loss_before
from jaxtui.replay.running.evaluate import Loop, branch_of, is_loop
from jaxtui.replay.running.floats import first_bad
from jaxtui.replay.running.machines import Machine, Shards
from jaxtui.replay.running.staging import has_lanes
from jaxtui.replay.running.tape import Tape
from jaxtui.values.summary import Index, unravel

# A value that moves along a carry, one element a step, would take a run of the loop for each.
_JUMPS_BY_ELEMENT = 12
_MAX_JUMPS = 40
_SELECT_DEPTH = 6


@dataclass(frozen=True, eq=False)
class Link:
    """One operation on the way, and the element of its result that is followed."""

    op: Op
    program: Program
    machine: Machine
    iterations: tuple[int, ...]
    index: Index
    value: Any
    shape: Index
    terms: tuple[Any, ...] = ()
    operands: Sequence[Any] = ()
    """Kept, with the result, where the value became what it is."""
    result: Any = None

    @property
    def is_nan(self) -> bool:
        return bool(np.isnan(self.value))

    @property
    def has_dropped_gradient(self) -> bool:
        """It works on the zero gradient of a value that `where` did not choose."""
        is_product = self.op.site.is_backward and self.op.name in ("mul", "div")
        return is_product and any(
            term == 0 and self.comes_from(operand, "select_n", _SELECT_DEPTH)
            for operand, term in enumerate(self.terms)
        )

    def comes_from(self, operand: int, name: str, depth: int = 1) -> bool:
        """Whether an operation of this name is among the last that led to an operand.

        Beyond the very last, only those of the backward pass count.
        """
        slots = {self.op.inputs[operand]}
        for _ in range(depth):
            found = filter(None, map(self.program.producer, slots))
            ops = [op for op in found if depth == 1 or op.site.is_backward]
            if any(op.name == name for op in ops):
                return True
            slots = {slot for op in ops for slot in op.inputs}
        return False


@dataclass
class Trail:
    links: list[Link] = field(default_factory=list)
    """From the output back."""
    end: Literal["made", "whole", "constant", "builtin constant", "argument"] = "made"
    """Its last link made the value; or holds it, but cannot be entered; or got it from these."""
    argument: Element | None = None
    spoils_the_loss: bool = False
    """It leads through a backward pass, but the differentiated value is not finite either."""


def search(tape: Tape, output: int, index: Index) -> Trail:
    trail = Trail()
    trail.argument = _Search(trail).follow(tape, tape.program.outputs[output], index, Machine(), ())
    if trail.argument:
        trail.end = "argument"
    return trail


class _Search:
    """Each method returns the operand that the value came in with, or None if it found the end."""

    def __init__(self, trail: Trail) -> None:
        self._trail = trail

    def follow(
        self, tape: Tape, slot: int, index: Index, machine: Machine, iterations: tuple[int, ...]
    ) -> Element | None:
        program, has_seen_loss = tape.program, False
        while slot in program.producers:
            position = program.producers[slot]
            op = program.ops[position]
            if op.site.is_backward and not has_seen_loss:
                has_seen_loss = True
                loss = loss_before(program, position)
                value = np.zeros(()) if loss is None else machine.local(tape.around(loss)[1][0])
                self._trail.spoils_the_loss |= not np.isfinite(value).all()
                # Its gradients only inherit a NaN.
                if loss is not None and (at := first_bad(value, infs_too=False)) is not None:
                    slot, index = program.ops[loss].outputs[0], at
                    continue
            values, results = tape.around(position)
            here = _Here(op, program, values, results, op.outputs.index(slot), iterations)
            element = self._through(here, index, machine)
            if element is None:
                return None
            slot, index, machine = op.inputs[element.operand], element.index, element.machine
        if slot in program.inputs:
            return Element(program.inputs.index(slot), index, machine)
        self._trail.end = "builtin constant" if slot in program.builtin_constants else "constant"
        return None

    def _through(self, here: "_Here", index: Index, machine: Machine) -> Element | None:
        op, values = here.op, here.values
        if op.name == "cond":
            tape = Tape(branch_of(op, values, machine), values[1:], machine)
            found = self._enter(here, tape, here.result, index, machine, here.iterations)
            return found and Element(found.operand + 1, found.index, found.machine)
        if is_loop(op):
            return self._through_loop(here, index, machine)
        if op.name == "shard_map":
            if machine.device is not None:
                return self._blame_whole(here, index, machine)
            return self._through_shards(here, index)
        dependence = depend(op, values, here.result, index, machine)
        source = dependence.source
        is_nan = np.isnan(machine.local(here.results[here.result])[index])
        is_turning = source is None or is_nan != np.isnan(
            source.machine.local(values[source.operand])[source.index]
        )
        link = here.link(index, machine, dependence.terms, keeps_arrays=True)
        if not (is_turning or link.has_dropped_gradient):
            link = replace(link, operands=(), result=None)
        self._trail.links.append(link)
        if source is None and op.is_opaque:
            self._trail.end = "whole"
        return source

    def _enter(
        self,
        here: "_Here",
        tape: Tape,
        output: int,
        index: Index | None,
        machine: Machine,
        iterations: tuple[int, ...],
    ) -> Element | None:
        """Go on inside a body, which may not round as it did when it ran compiled."""
        contents = machine.local(tape.output(output))
        at = first_bad(contents) if index is None or np.isfinite(contents[index]) else index
        if at is None:
            return self._blame_whole(here, None, machine)
        return self.follow(tape, tape.program.outputs[output], at, machine, iterations)

    def _through_shards(self, here: "_Here", index: Index) -> Element | None:
        op, shards = here.op, Shards(here.op)
        shape = here.results[here.result].shape
        places = shards.positions(shape, op.params["out_specs"][here.result])
        flat = int(np.ravel_multi_index(index, shape)) if shape else 0
        machine, at = shards.split_index(unravel(int((places == flat).argmax()), places.shape))
        tape = Tape(op.bodies[0], shards.enter(here.values), machine)
        found = self._enter(here, tape, here.result, at, machine, here.iterations)
        if found is None:
            return None
        shape = np.shape(here.values[found.operand])
        places = shards.positions(shape, op.params["in_specs"][found.operand])
        flat = int(places[found.machine.whole_index(found.index)])
        return Element(found.operand, unravel(flat, shape), Machine())

    def _through_loop(self, here: "_Here", start: Index, machine: Machine) -> Element | None:
        loop = Loop(here.op, here.values, machine)
        first_carry = len(loop.tested) + len(loop.constants)
        leaf, carried = here.result, len(loop.initial)
        is_nan = bool(np.isnan(machine.local(here.results[leaf])[start]))
        index: Index | None = start
        step = loop.length
        for jumps in range(_MAX_JUMPS):
            loop.machine = machine
            if leaf >= carried:
                step, index = loop.iteration(start[0]), start[1:]
            else:
                index = index if jumps < _JUMPS_BY_ELEMENT else None
                first = loop.first_of_streak(step, leaf, index, is_nan)
                # It was bad from the start. One exact step tells whether that is why it still is.
                if first < 0 and (jumps or not step or has_lanes(here.op)):
                    at = first_bad(machine.local(loop.initial[leaf])) if index is None else index
                    return Element(first_carry + leaf, at or (), machine)
                step = step - 1 if first < 0 else min(first, step - 1)
            inputs = loop.inputs(step, loop.carry_before(step))
            own = () if here.op.site.builtins else (loop.iteration(step),)
            tape = Tape(loop.body, inputs, machine)
            found = self._enter(here, tape, leaf, index, machine, (*here.iterations, *own))
            if found is None:
                return None
            leaf, index, machine = found.operand - len(loop.constants), found.index, found.machine
            if not 0 <= leaf < carried:
                index = index if leaf < 0 else (loop.iteration(step), *index)
                return Element(len(loop.tested) + found.operand, index, machine)
            is_nan = bool(np.isnan(machine.local(inputs[found.operand])[index]))
        return self._blame_whole(here, start, machine)

    def _blame_whole(self, here: "_Here", index: Index | None, machine: Machine) -> Element | None:
        if here.op.name == "shard_map" and index is None:
            machine = Machine()
        at = first_bad(machine.local(here.results[here.result])) if index is None else index
        self._trail.links.append(here.link(at or (), machine, (), keeps_arrays=True))
        self._trail.end = "whole"
        return None


@dataclass(frozen=True)
class _Here:
    """The operation that the search has come to."""

    op: Op
    program: Program
    values: Sequence[Any]
    results: Sequence[Any]
    result: int
    iterations: tuple[int, ...]

    def link(self, index: Index, on: Machine, terms: tuple[Any, ...], keeps_arrays: bool) -> Link:
        whole = self.results[self.result]
        contents = on.local(whole)
        return Link(
            self.op, self.program, on, self.iterations, index, contents[index], contents.shape,
            terms, self.values if keeps_arrays else (), whole if keeps_arrays else None,
        )  # fmt: skip
