"""`key reused`: two draws get the same key. That is told from the keys' values, typed or raw."""

import linecache
import weakref
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from jaxtui.analyses.checks.flow import PlacedOp
from jaxtui.analyses.checks.mistake import Mistake, Reason
from jaxtui.analyses.checks.observing import Observation, ObservedOp, in_first_steps
from jaxtui.jax_internals.ir.nodes import Op, Program, Scan
from jaxtui.jax_internals.ir.sites import SourceLine
from jaxtui.jax_internals.stack.files import is_hidden

_STEPS = 3
_SPLIT = "Give each draw a key of its own: `key, fresh = jax.random.split(key)`."


@dataclass
class KeyHistory:
    """Of a function's last call. Each call of an eager one has a program of its own."""

    draws: set[tuple[SourceLine | None, bytes]] = field(default_factory=set)
    arguments: list[weakref.ref[Any]] = field(default_factory=list)


class KeyCheck:
    """For the first few calls of one trace."""

    def __init__(self, program: Program, ops: Sequence[PlacedOp], live: Collection[Op]) -> None:
        self._draws = {x.op: x for x in ops if x.op in live and _is_first_draw(x)}
        keys = {op: op.inputs for op in self._draws}
        self._observe = Observation(program, keys, _key_bits, in_first_steps(_STEPS))
        self._hoisted = [op for op, placed in self._draws.items() if _is_hoisted(placed)]
        self.trains = any(x.op.site.is_backward and x.op in live for x in ops)

    def examine(self, arguments: Sequence[Any], last: KeyHistory) -> Iterator[Mistake]:
        yield from (_in_each_iteration(op, ()) for op in self._hoisted)
        first_uses: dict[tuple[bytes, bool], ObservedOp] = {}
        # With the very same arguments, a call is being timed or tested.
        own = [x for x in arguments if isinstance(x, jax.Array)]
        is_repeat = own and [id(ref()) for ref in last.arguments] == list(map(id, own))
        before = last.draws if self.trains and not is_repeat else set()
        last.draws, last.arguments = set(), list(map(weakref.ref, own))
        for seen in self._observe(arguments):
            (bits,) = seen.arrays
            for key in dict.fromkeys(row.tobytes() for row in bits.reshape(-1, bits.shape[-1])):
                last.draws.add((seen.op.site.line, key))
                # A loss and its gradient, computed apart, have to share their draws.
                first = first_uses.setdefault((key, seen.op.site.is_differentiated), seen)
                if first is not seen and not self._are_one_draw(first, seen):
                    yield _within_a_call(first, seen)
                    break
                if (seen.op.site.line, key) in before:
                    yield _in_each_call(seen)
                    break

    def _are_one_draw(self, first: ObservedOp, second: ObservedOp) -> bool:
        """Each device of a `shard_map` reports. Or only one of the two is ever chosen."""
        if first.op is second.op:
            return first.steps == second.steps
        program = self._draws[first.op].program
        return program is self._draws[second.op].program and _are_alternatives(
            program, first.op, second.op
        )


def _is_first_draw(placed: PlacedOp) -> bool:
    site = placed.op.site
    is_repeat = "(transpose)" in site.scopes or "rematted_computation" in site.scopes
    return placed.op.name == "random_bits" and not (is_repeat or placed.is_in_solver)


def _is_hoisted(draw: PlacedOp) -> bool:
    """Differentiation moves what is the same in each iteration out of its `scan`.

    Its traceback still begins with the function that is the body.
    """
    fed = set(draw.op.outputs)
    for op in draw.program.ops[draw.op.position :]:
        if fed.isdisjoint(op.inputs):
            continue
        if not op.bodies:
            fed.update(op.outputs)
        elif isinstance(op, Scan) and op.length != 1 and _is_forward_pass(op):
            own = _entry(draw.op, op)
            if own and any(_entry(inner, op) == own for inner in op.body.ops):
                return True
    return False


def _is_forward_pass(op: Op) -> bool:
    """Linen moves draws too, as it initializes the parameters that all iterations share."""
    return op.site.is_differentiated and not op.site.is_backward


def _entry(op: Op, scan: Op) -> object:
    """The outermost function in its traceback that is not in the scan's."""
    own = (x for x in reversed(op.site.places) if not is_hidden(x.filename))
    return next(((x.filename, x.qualname) for x in own if x not in scan.site.places), None)


def _key_bits(op: Op, operands: Sequence[Any]) -> Sequence[Any]:
    return [jax.random.key_data(operands[0])]


def _are_alternatives(program: Program, one: Op, other: Op) -> bool:
    """Under `vmap`, a `cond` runs all its branches, and a select chooses among their results."""
    sources: dict[int, frozenset[Op]] = {op.outputs[0]: frozenset([op]) for op in (one, other)}
    has_met = False
    for op in program.ops:
        parts = [sources.get(slot, frozenset()) for slot in op.inputs]
        if not (joined := frozenset[Op]().union(*parts)):
            continue
        if len(joined) == 2:
            if op.name != "select_n" or parts[0]:
                return False
            has_met = True
        else:
            sources.update(dict.fromkeys(op.outputs, joined))
    return has_met


def _within_a_call(first: ObservedOp, second: ObservedOp) -> Mistake:
    if first.op is second.op:
        return _in_each_iteration(second.op, second.steps)
    line = first.op.site.line
    source = linecache.getline(line.filename, line.lineno).strip() if line else ""
    is_same_line = line == second.op.site.line
    earlier = "an earlier one of this line" if is_same_line else f"the one at {first.op.site.where}"
    text = f"This draw has the same key as {earlier}, so their numbers are correlated."
    return Mistake(
        Reason.KEY, second.op, text + f"\n    {source}" * (not is_same_line), _SPLIT, second.steps
    )


def _in_each_iteration(op: Op, steps: tuple[int, ...]) -> Mistake:
    text = "This draw gets the same key in each iteration, so they all draw the same numbers."
    fix = "Split the key in the loop's carry, or use `jax.random.fold_in(key, i)`."
    return Mistake(Reason.KEY, op, text, fix, steps)


def _in_each_call(seen: ObservedOp) -> Mistake:
    return Mistake(
        Reason.KEY,
        seen.op,
        "This draw has the same key as in the call before, so each training step draws the same.",
        "Pass a new key to each call, such as `jax.random.fold_in(key, step)`.",
        seen.steps,
    )
