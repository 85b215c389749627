"""`broadcast`: a column (n, 1) meets a vector (n,), and a sum is taken over all n × n pairs."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from jaxtui.analyses.checks.flow import PlacedOp
from jaxtui.analyses.checks.mistake import Mistake, Reason
from jaxtui.jax_internals.ir.nodes import Op, Program

_PAIRING = frozenset(
    {"add", "sub", "mul", "div", "max", "min", "pow", "eq", "ne", "lt", "le", "gt", "ge"}
)
_ADD_AN_AXIS = ("broadcast_in_dim", "reshape")
_SUMS = ("reduce_sum",)
_MIX_ELEMENTS = frozenset({"dot_general", "conv_general_dilated", "gather", "transpose", "sort"})


def accidental_broadcasts(ops: Sequence[PlacedOp], live: Collection[Op]) -> Iterator[Mistake]:
    for placed in ops:
        op, program = placed.op, placed.program
        if op.name not in _PAIRING or op not in live or op.site.is_backward:
            continue
        for column, row in (op.inputs, op.inputs[::-1]):
            shape = program.types[column].shape
            if len(shape) < 2 or shape[-1] != 1 or (n := shape[-2]) == 1:
                continue
            is_pair = program.types[row].shape[-2:] == (1, n) and _is_promoted(program, row, op)
            if is_pair and not _has_axis_put_in(program, column) and _is_summed(program, op):
                yield Mistake(
                    Reason.BROADCAST,
                    op,
                    f"Shapes ({n}, 1) and ({n},) become ({n}, {n}) in {op.name}: each row meets"
                    " every element of the other, and not only its own.",
                    "Drop the axis with `.squeeze(-1)`. If all pairs are meant, write"
                    " `y[None, :]`.",
                )


def _is_promoted(program: Program, slot: int, user: Op) -> bool:
    """The very call that pairs the two has given it its rank."""
    op = program.producer(slot)
    if op is None or op.name != "broadcast_in_dim":
        return False
    return op.site.places == user.site.places or "promote_shapes" in op.site.functions


def _has_axis_put_in(program: Program, slot: int) -> bool:
    """As by `x[:, None]` or `keepdims`, also before elementwise operations."""
    shape, pending, seen = program.types[slot].shape[-2:], [slot], {slot}
    while pending:
        op = program.producer(pending.pop())
        source = program.types[op.inputs[0]] if op and op.name in _ADD_AN_AXIS else None
        if source is not None and source.size > 1 and source.shape[-2:] != shape:
            return True
        if op and op.name not in _MIX_ELEMENTS and not op.bodies:
            alike = {x for x in op.inputs if program.types[x].shape[-2:] == shape} - seen
            seen |= alike
            pending += alike
    return False


def _is_summed(program: Program, first: Op) -> bool:
    """Over both axes, with no more than elementwise operations on the way."""
    users = defaultdict(list)
    for op in program.ops[first.position :]:
        for slot in op.inputs:
            users[slot].append(op)
    rank = len(program.types[first.outputs[0]].shape)
    pending, seen = [first.outputs[0]], set[int]()
    while pending:
        slot = pending.pop()
        shape = program.types[slot].shape
        if len(shape) <= rank - 2:
            return True
        for op in users[slot]:
            results = (x for x in op.outputs if x not in seen)
            kept = [x for x in results if op.name in _SUMS or program.types[x].shape == shape]
            if op.name not in _MIX_ELEMENTS and not (op.bodies or op.site.is_backward):
                seen.update(kept)
                pending += kept
    return False
