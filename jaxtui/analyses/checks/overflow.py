"""`integer overflow`: signed arithmetic that wraps round."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtui.analyses.checks.flow import PlacedOp
from jaxtui.analyses.checks.mistake import Reason
from jaxtui.analyses.checks.on_host import numpy_for
from jaxtui.analyses.checks.ranges import Ranges
from jaxtui.analyses.checks.watch import Choose, Watch, position_words
from jaxtui.jax_internals.ir.nodes import Op
from jaxtui.replay.walker.shortcuts import shortcut
from jaxtui.stops.summary import Index

_IN_FLOATS: dict[str, Any] = {
    "add": lambda x, y, **_: x + y,
    "sub": lambda x, y, **_: x - y,
    "mul": lambda x, y, **_: x * y,
    "integer_pow": lambda x, y: x**y,
    "square": lambda x, **_: x * x,
    "reduce_sum": lambda x, axes, **_: x.sum(axes),
    "reduce_prod": lambda x, axes, **_: x.prod(axes),
    "cumsum": lambda x, axis, reverse: jax.lax.cumsum(x, axis, reverse),
    "cumprod": lambda x, axis, reverse: jax.lax.cumprod(x, axis, reverse),
    "dot_general": lambda x, y, dimension_numbers, **_: jax.lax.dot_general(
        x, y, dimension_numbers, jax.lax.Precision.HIGHEST
    ),
    "convert_element_type": lambda x, **_: x,
}


@dataclass(frozen=True)
class _Arithmetic:
    op: Op
    dtype: Any
    reason = Reason.OVERFLOW

    @property
    def slots(self) -> Sequence[int]:
        return self.op.inputs

    def bad(self, operands: Sequence[Any]) -> tuple[Any, Any]:
        """Wrapping takes a result 2**bits away, and float32's rounding nowhere near as far."""
        known = shortcut(self.op, operands) if numpy_for(*operands) is np else None
        (result,) = known or self.op.bind(operands)
        floats = (x.astype(np.float32) for x in operands)
        exact = _IN_FLOATS[self.op.name](*floats, **self.op.params)
        info = jnp.iinfo(self.dtype)
        is_beyond = abs(exact) >= float(info.max)
        return is_beyond & (abs(exact - result.astype(np.float32)) > float(info.max)), result

    def put_right(self, operands: Sequence[Any], choose: Choose) -> Sequence[Any]:
        is_bad, result = self.bad(operands)
        return [jnp.where(choose(is_bad, result), ~result, result)]

    def words(self, number: int, at: Index, count: int) -> tuple[str, str]:
        where = position_words(at, count)
        outcome = "wraps round" + f" to {number}" * (self.dtype.itemsize <= 4)
        return (
            f"The result of {self.op.name}{where} does not fit {self.dtype}, and {outcome}.",
            "Use a wider integer or a float; int64 needs `jax_enable_x64`. For a hash, use an"
            " unsigned integer.",
        )


def overflow_watches(ops: Sequence[PlacedOp], ranges: Ranges) -> Iterator[Watch]:
    for placed in ops:
        op, types = placed.op, placed.program.types
        if op.name not in _IN_FLOATS or op not in ranges.may_wrap or placed.is_in_solver:
            continue
        if "randint" in op.site.functions:  # It gets from its lower bound to the upper by wrapping.
            continue
        if not all(_is_signed(types[slot].dtype) for slot in (*op.inputs, *op.outputs)):
            continue
        dtype = types[op.outputs[0]].dtype
        # To watch a loop's counter, the sentinel would have to run the loop.
        steps = (ranges.of(placed.program, slot) for slot in op.inputs)
        is_count = op.name in ("add", "sub") and any(-1 <= a <= b <= 1 for a, b in steps)
        if not (placed.is_in_loop and is_count and dtype.itemsize >= 4):
            yield _Arithmetic(op, dtype)


def _is_signed(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind == "i"
