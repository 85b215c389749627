"""Follows one NaN or inf of a program's output back to where it came from."""

import itertools
import weakref
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from jaxtui.analyses.nans.dependence import depend
from jaxtui.analyses.nans.loss import loss_before
from jaxtui.jax_internals.ir.nodes import Program
from jaxtui.replay.op_stop import SeenOp
from jaxtui.replay.walker.backward import Element, OpRun, follow
from jaxtui.replay.walker.floats import first_bad
from jaxtui.replay.walker.loops import LoopRun
from jaxtui.replay.walker.machines import Machine
from jaxtui.replay.walker.tape import Tape
from jaxtui.stops.arrays import Array
from jaxtui.stops.summary import Index

_SELECT_DEPTH = 6


@dataclass(frozen=True, eq=False, kw_only=True)
class Link(SeenOp):
    """One operation on the way, and the element of its result that is followed.

    The operands and the result are kept only where the value became what it is.
    """

    program: Program
    index: Index
    value: Any
    shape: Index
    terms: tuple[Any, ...] = ()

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
        slot = self.op.inputs[operand]
        levels = self.program.led_to(slot, lambda op: depth == 1 or op.site.is_backward)
        return any(op.name == name for ops in itertools.islice(levels, depth) for op in ops)


@dataclass
class Trail:
    """The way of one NaN or inf through a call."""

    links: list[Link] = field(default_factory=list)
    """From the output back."""
    end: Literal["made", "whole", "constant", "builtin constant", "argument"] = "made"
    """Its last link made the value; or holds it, but cannot be entered; or got it from these."""
    argument: Element | None = None
    spoils_the_loss: bool = False
    """It leads through a backward pass, but the differentiated value is not finite either."""


def search(tape: Tape, output: int, index: Index) -> Trail:
    trail = Trail()
    trail.argument = follow(tape, output, index, _NanFollower(trail))
    if trail.argument:
        trail.end = "argument"
    return trail


class _NanFollower:
    """A `Follower` that writes down its way."""

    def __init__(self, trail: Trail) -> None:
        self._trail = trail
        self._with_loss_seen: weakref.WeakSet[Tape] = weakref.WeakSet()

    def detour(self, tape: Tape, position: int, machine: Machine) -> tuple[int, Index] | None:
        """If the loss is NaN, its gradients only inherit that."""
        program = tape.program
        if not program.ops[position].site.is_backward or tape in self._with_loss_seen:
            return None
        self._with_loss_seen.add(tape)
        if (loss := loss_before(program, position)) is None:
            return None
        value = machine.local(tape.around(loss)[1][0])
        self._trail.spoils_the_loss |= not np.isfinite(value).all()
        at = first_bad(value, infs_too=False)
        return None if at is None else (program.ops[loss].outputs[0], at)

    def source_of(self, run: OpRun, index: Index, machine: Machine) -> Element | None:
        dependence = depend(run.op, run.values, run.result, index, machine)
        source, link = dependence.source, _link(run, index, machine, dependence.terms)
        is_turning = source is None or link.is_nan != np.isnan(
            source.machine.local(run.values[source.operand])[source.index]
        )
        if not (is_turning or link.has_dropped_gradient):
            link = replace(link, operands=(), result=None)
        self._trail.links.append(link)
        if source is None and run.op.is_opaque:
            self._trail.end = "whole"
        return source

    def element_in(self, contents: Array, expected: Index | None) -> Index | None:
        return (
            first_bad(contents) if expected is None or np.isfinite(contents[expected]) else expected
        )

    def step_that_made(
        self, loop: LoopRun, end: int, leaf: int, index: Index | None, value: Any
    ) -> int:
        return loop.first_of_streak(end, leaf, index, bool(np.isnan(value)))

    def on_whole(self, run: OpRun, index: Index | None, machine: Machine) -> None:
        at = first_bad(machine.local(run.results[run.result])) if index is None else index
        self._trail.links.append(_link(run, at or (), machine, ()))
        self._trail.end = "whole"

    def on_constant(self, program: Program, slot: int) -> None:
        self._trail.end = "builtin constant" if slot in program.builtin_constants else "constant"


def _link(run: OpRun, index: Index, on: Machine, terms: tuple[Any, ...]) -> Link:
    whole = run.results[run.result]
    contents = on.local(whole)
    return Link(
        run.op, on, run.iterations, run.values, whole,
        program=run.program, index=index, value=contents[index], shape=contents.shape, terms=terms,
    )  # fmt: skip
