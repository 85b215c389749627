"""The parts of a loop that a replay compiles. They hold no values, so they can be used again."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtui.jax_internals.ir.nodes import Loop, While
from jaxtui.replay.walker.floats import is_float
from jaxtui.replay.walker.staging import stage_program, while_step


def sliced(op: Loop, step: Any, *xs: Any) -> list[Any]:
    return [jax.lax.dynamic_index_in_dim(x, op.iteration(step), keepdims=False) for x in xs]


def next_carry(op: Loop, values: Sequence[Any], step: Any, carry: list[Any]) -> list[Any]:
    tested, constants, _, xs = op.split(values)
    if isinstance(op, While):
        return while_step(op, tested, constants, carry)
    return stage_program(op.body, *constants, *carry, *sliced(op, step, *xs))[: len(carry)]


def counted(op: While, *values: Any) -> list[Any]:
    """How many steps a `while_loop` takes."""
    tested, _, carry, _ = op.split(values)
    count, _ = jax.lax.while_loop(
        lambda state: stage_program(op.test, *tested, *state[1])[0].any(),
        lambda state: (state[0] + 1, next_carry(op, values, state[0], state[1])),
        (np.int32(0), carry),
    )
    return [count]


def advanced(op: Loop, start: Any, end: Any, flat: Any, is_nan: Any, *values: Any) -> list[Any]:
    """The carry before `end`, and for each of its leaves the last step at which it was good."""

    def step(number: Any, state: tuple[list[Any], Any]) -> tuple[list[Any], Any]:
        carry = next_carry(op, values, number, state[0])
        bad = [is_bad(x, flat, is_nan, jnp) if can_be_bad(x) else False for x in carry]
        return carry, jnp.where(jnp.array(bad), state[1], number)

    carry = op.split(values)[2]
    last_good = jnp.full(len(carry), -1, np.int32)
    carry, last_good = jax.lax.fori_loop(start, end, step, (carry, last_good))
    return [*carry, last_good]


def can_be_bad(array: Any) -> bool:
    return bool(array.size) and (is_float(array) or array.dtype == bool)


def is_bad(array: Any, flat: Any, is_nan: Any, library: Any = np) -> Any:
    """Whether the element at `flat` is NaN, or inf, or true. With a negative one, any counts."""
    bad = library.ravel(array)
    if array.dtype != bool:
        bad = library.where(is_nan, library.isnan(bad), library.isinf(bad))
    return library.where(flat < 0, bad.any(), bad[library.clip(flat, 0, bad.size - 1)])
