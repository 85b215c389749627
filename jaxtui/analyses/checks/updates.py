"""`update lost`: what is added to a state is rounded away, call after call."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtui.analyses.checks.flow import behind
from jaxtui.analyses.checks.mistake import Mistake, Reason
from jaxtui.analyses.checks.observing import Observation, in_first_steps
from jaxtui.base.text import number
from jaxtui.jax_internals.ir.nodes import Op, Program
from jaxtui.replay.call import Replayable
from jaxtui.replay.walker.floats import is_float

CALLS = 3
_NEARLY_ALL = 0.95
_PRODUCTS = ("dot_general", "conv_general_dilated")
_CASTS = ("convert_element_type", "sharding_constraint")


class UpdateCheck:
    """Each look runs the call once more, so it looks at three calls in a row, ever more rarely."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._states = dict(_updates_in(program))
        slots = {op: op.inputs for op in self._states}
        self._observe = Observation(program, slots, self._measure, in_first_steps(1))
        self._first_sizes: dict[Op, float] = {}
        self._streaks: defaultdict[Op, list[float]] = defaultdict(list)

    def examine(self, call: Replayable, count: int) -> Iterator[Mistake]:
        """`count` is that of the calls before this one."""
        since = count if count < 16 else count - (1 << count.bit_length() - 1)
        if since >= CALLS:
            self._streaks.clear()
            return
        for seen in self._observe(call.arguments):
            op, (share, size, state_size) = seen.op, map(float, seen.arrays)
            first = self._first_sizes.setdefault(op, size)
            # One that has shrunk has converged, as has one that a float twice as long would lose.
            is_short = self._program.types[self._states[op][0]].dtype.itemsize < 4
            least = max(first / 2, (1e-6 if is_short else 1e-14) * state_size)
            if not (share >= _NEARLY_ALL and size >= least):
                self._streaks[op].clear()
                continue
            (streak := self._streaks[op]).append(size)
            if len(streak) == CALLS and streak[-1] < 1.2 * streak[0]:  # Else it is warming up.
                yield self._mistake(call, op, share, size, state_size)

    def _measure(self, op: Op, operands: Sequence[Any]) -> Sequence[Any]:
        slot, side = self._states[op]
        info, (result,) = jnp.finfo(self._program.types[slot].dtype), op.bind(operands)
        # XLA may keep more digits than the dtype has, until the result is stored.
        state, update, result = (
            jnp.broadcast_to(x, result.shape).astype(np.float32)
            for x in (operands[side], operands[1 - side], result)
        )
        moves, is_same = (
            update != 0,
            jax.lax.reduce_precision(result, info.nexp, info.nmant) == state,
        )
        count = jnp.maximum(moves.sum(dtype=np.float32), 1)
        parts = is_same.astype(np.float32), jnp.abs(update), jnp.abs(state)
        return [jnp.where(moves, part, 0).sum() / count for part in parts]

    def _mistake(
        self, call: Replayable, op: Op, share: float, size: float, state_size: float
    ) -> Mistake:
        slot = self._states[op][0]
        name = call.argument_name(self._program.inputs.index(slot))
        return Mistake(
            Reason.UPDATE,
            op,
            f"{share:.0%} of the update to {name} vanishes in {self._program.types[slot].dtype}: it"
            f" is about {number(size, 2)}, beside values of about {number(state_size, 2)}.",
            "Keep the state in a longer float, and cast it down only where it is used."
            " Count with an integer.",
        )


def _updates_in(program: Program) -> Iterator[tuple[Op, tuple[int, int]]]:
    """Each sum that gives an output, with the argument that it adds to and that one's side."""
    costly = set[int]()
    for one in program.ops:
        if (
            one.bodies
            or one.site.is_backward
            or one.name in _PRODUCTS
            or costly.intersection(one.inputs)
        ):
            costly.update(one.outputs)
    for output in program.outputs:
        kind, op = program.types[output], program.producer(behind(program, output, _CASTS))
        if not (is_float(kind) and op and op.name in ("add", "sub")):
            continue
        # In float32, the steps of training vanish only when it is over. A clock's ticks may not.
        if kind.dtype.itemsize > (4 if op.outputs[0] not in costly else 2):
            continue
        for side in (0, 1)[: 1 + (op.name == "add")]:
            slot = behind(program, op.inputs[side], _CASTS)
            state = program.types[slot]
            if slot in program.inputs and (state.shape, state.dtype) == (kind.shape, kind.dtype):
                yield op, (slot, side)
                break
