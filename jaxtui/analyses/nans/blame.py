"""Decides which step of a trail is to blame for a bad output, if any is."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from jaxtui.analyses.nans import causes
from jaxtui.analyses.nans.dependence import MOVES
from jaxtui.analyses.nans.search import Link, Trail, search
from jaxtui.base import progress
from jaxtui.jax_internals.ir.nodes import Program
from jaxtui.replay.call import Replayable
from jaxtui.replay.walker.cost import cost
from jaxtui.replay.walker.floats import first_bad
from jaxtui.replay.walker.machines import Machine
from jaxtui.replay.walker.tape import Tape
from jaxtui.stops.summary import Index

Earlier = Callable[[Any, Program], tuple[Replayable, int] | None]
"""The call that returned an array, and its position among the outputs, if that call was kept.

It also gets the program that is being searched, which a call of the same function can use too.
"""


@dataclass(frozen=True, eq=False)
class Finding:
    """Where one bad element of an output has come from."""

    output: int
    index: Index
    trail: Trail
    blamed: Link | None
    """None if it came with the argument."""
    call: Replayable
    """The one in which the trail ends."""
    tape: Tape
    carried_in: int | None = None
    """The argument that the trail leads through, if that is an earlier call."""

    @property
    def links(self) -> list[Link]:
        """From the birth to the output."""
        return self.trail.links[::-1]

    @property
    def is_backward(self) -> bool:
        """Also for a value of the forward pass that only the gradient makes use of."""
        if self.blamed is None:
            return False
        is_used_backward = any(link.op.site.is_backward for link in self.trail.links)
        return self.blamed.op.site.is_backward or (
            is_used_backward and not self.trail.spoils_the_loss
        )

    @property
    def is_passing_through(self) -> bool:
        """The value was put there, as a mask or a missing entry is, and nothing was made of it."""
        trail = self.trail
        if trail.end not in ("argument", "constant", "builtin constant"):
            return False
        is_nan = any(link.is_nan for link in trail.links)
        if trail.end == "builtin constant" or (trail.end == "constant" and not is_nan):
            return not is_nan
        return all(link.op.name in MOVES for link in trail.links)


@dataclass
class Verdict:
    """What a replay says of a call's bad outputs: the first harmful one, or why none is."""

    finding: Finding | None = None
    harmless: list[Finding] = field(default_factory=list)
    clean: list[int] = field(default_factory=list)
    """The bad outputs that are not bad in the replay."""


def judge(call: Replayable, bad: Mapping[int, Index], infs: bool, earlier: Earlier) -> Verdict:
    """`bad` has an element of each output in question."""
    progress.stage("replaying the call", cost(call.program))
    program, verdict = call.program, Verdict()
    tape = Tape(program, call.arguments, Machine())
    # The loss comes before its gradients, and they before the parameters.
    for output in sorted(
        bad, key=lambda output: program.producers.get(program.outputs[output], -1)
    ):
        indices = _elements(np.asarray(tape.output(output)), bad[output], infs)
        findings = (_finding(call, tape, output, index, earlier) for index in indices)
        for finding in findings:
            if not finding.is_passing_through:
                return replace(verdict, finding=finding)
        if indices:
            verdict.harmless.append(finding)
        else:
            verdict.clean.append(output)
    return verdict


def _elements(contents: Any, known: Index, infs: bool) -> list[Index]:
    """The element that the program got, and a few others in case that one is harmless."""
    is_bad = np.isnan(contents) | (np.isinf(contents) if infs else False)
    flat = np.flatnonzero(is_bad)
    spread = flat[np.linspace(0, flat.size - 1, min(flat.size, 8)).astype(int)]
    others = [tuple(map(int, np.unravel_index(position, contents.shape))) for position in spread]
    return list(dict.fromkeys([*([known] if is_bad[known] else []), *others]))


def _finding(call: Replayable, tape: Tape, output: int, index: Index, earlier: Earlier) -> Finding:
    trail, first = search(tape, output, index), call
    argument = trail.argument.operand if trail.argument else None
    while trail.argument and (
        found := earlier(call.arguments[trail.argument.operand], first.program)
    ):
        before = Tape(found[0].program, found[0].arguments, Machine())
        if np.isfinite(np.asarray(before.output(found[1]))[trail.argument.index]):
            break
        call, tape, more = found[0], before, search(before, found[1], trail.argument.index)
        is_spoilt = first_bad(np.asarray(tape.output(0))) is not None
        trail = Trail(trail.links + more.links, more.end, more.argument, is_spoilt)
    carried_in = None if call is first else argument
    return Finding(output, index, trail, _blamed(trail, call), call, tape, carried_in)


def _blamed(trail: Trail, call: Replayable) -> Link | None:
    links = trail.links[::-1]
    first_nan = next((link for link in links if link.is_nan), None)
    if trail.argument:
        came_as = np.asarray(call.arguments[trail.argument.operand])[trail.argument.index]
        if not np.isnan(came_as):
            return first_nan
        # A missing value that `where` keeps out of the loss is not to blame. Its gradient is.
        backward = next((link for link in links if link.op.site.is_backward), None)
        is_masked = backward and backward.has_dropped_gradient and not trail.spoils_the_loss
        return backward if is_masked else None
    if trail.end in ("made", "whole"):
        # `log(mask)` is a mask too.
        is_mask = links[0].op.name == "log" and first_nan and causes.is_masked_row(first_nan)
        return first_nan if is_mask else links[0]
    return first_nan or next(iter(links), None)
