"""`index out of range`: the operations that clamp, drop or wrap an index without a word."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtui.analyses.checks.flow import MOVES, PlacedOp, behind
from jaxtui.analyses.checks.mistake import Reason
from jaxtui.analyses.checks.on_host import numpy_for
from jaxtui.analyses.checks.ranges import Ranges, is_within
from jaxtui.analyses.checks.watch import Choose, Watch, position_words
from jaxtui.jax_internals.hooks.intentions import ASKED_SCOPE
from jaxtui.jax_internals.ir.nodes import Op, Program
from jaxtui.jax_internals.stack.files import is_hidden, is_jax_file
from jaxtui.stops.summary import Index

_MODE = jax.lax.GatherScatterMode
_TAKING = frozenset({"_take", "take_along_axis"})
_INDEXING = _TAKING | {"_one_hot", "_where", "_gather", "_scatter_impl"}
_NORMALISING = frozenset(
    {"rewriting_take", "scatter_update", "dynamic_slice", "dynamic_update_slice"}
)
_ROUTINES, _OF_ARRAYS = frozenset({"numpy", "scipy", "image"}), ("indexing", "array_methods")
_FIX = (
    "Check the data against the size. If this is padding, mask the result, or say what you mean"
    ' with `mode="clip"`, `"drop"`, or `"fill"` and a `fill_value`.'
)


@dataclass(frozen=True)
class _Bounded:
    """A gather, a scatter or a dynamic slice. Its indices have one column for each axis."""

    op: Op
    sizes: tuple[int, ...]
    highest: tuple[int, ...]
    first: int | None
    """The position of the first index, if each is an operand of its own."""
    outcome: str
    is_normalised: bool
    """A negative index has had the axis's size added to it."""
    reason = Reason.INDEX

    @property
    def slots(self) -> Sequence[int]:
        return self.op.inputs[1:2] if self.first is None else self.op.inputs[self.first :]

    def bad(self, operands: Sequence[Any]) -> tuple[Any, Any]:
        indices = self._indices(operands)
        return (indices < 0) | (indices > np.array(self.highest, np.int32)), indices

    def put_right(self, operands: Sequence[Any], choose: Choose) -> Sequence[Any]:
        """To the other end of the axis than clamping goes to."""
        is_bad, indices = self.bad(operands)
        far_end = jnp.where(indices < 0, np.array(self.highest, np.int32), 0)
        moved = jnp.where(choose(is_bad, indices), far_end, indices)
        if self.first is None:
            return self.op.bind([operands[0], moved.astype(operands[1].dtype), *operands[2:]])
        dtype = operands[self.first].dtype
        return self.op.bind([*operands[: self.first], *moved.astype(dtype)])

    def words(self, number: int, at: Index, count: int) -> tuple[str, str]:
        size, highest = self.sizes[at[-1]], self.highest[at[-1]]
        index = number - size if number < 0 and self.is_normalised else number
        room = f"an axis of {size}" + f", where a slice can start up to {highest}" * (
            highest < size - 1
        )
        where = position_words(at[:-1], count)
        return f"Index {index}{where} is outside {room}. {self.outcome}.", _FIX

    def _indices(self, operands: Sequence[Any]) -> Any:
        starts = operands[self.first :]
        indices = operands[1] if self.first is None else numpy_for(*starts).stack(starts)
        return indices.astype(np.int64 if indices.dtype == np.int64 else np.int32)


@dataclass(frozen=True)
class _OneHot:
    op: Op
    classes: int
    axis: int
    reason = Reason.INDEX

    @property
    def slots(self) -> Sequence[int]:
        return self.op.inputs[:1]

    def bad(self, operands: Sequence[Any]) -> tuple[Any, Any]:
        labels = operands[0].astype(np.int32)
        return (labels < 0) | (labels >= self.classes), labels

    def put_right(self, operands: Sequence[Any], choose: Choose) -> Sequence[Any]:
        labels = jnp.where(choose(*self.bad(operands)), jnp.zeros_like(operands[0]), operands[0])
        return self.op.bind([labels, operands[1]])

    def words(self, number: int, at: Index, count: int) -> tuple[str, str]:
        where = position_words(at[: self.axis] + at[self.axis + 1 :], count)
        return (
            f"Label {number}{where} is outside {self.classes} classes. Its row is all zeros.",
            "Check the labels against the number of classes. If this is padding, mask the result.",
        )


@dataclass(frozen=True)
class _Wrapped:
    """The choice between an index and its sum with the size, for an array that was passed in."""

    op: Op
    size: int
    reason = Reason.INDEX

    @property
    def slots(self) -> Sequence[int]:
        return self.op.inputs

    def bad(self, operands: Sequence[Any]) -> tuple[Any, Any]:
        is_negative, index, from_the_end = operands
        return is_negative & (from_the_end >= 0), index

    def put_right(self, operands: Sequence[Any], choose: Choose) -> Sequence[Any]:
        (index,) = self.op.bind(operands)
        return [jnp.where(choose(*self.bad(operands)), (index + 1) % self.size, index)]

    def words(self, number: int, at: Index, count: int) -> tuple[str, str]:
        return (
            f"Index {number}{position_words(at, count)} comes from the data, and wraps round to"
            f" {number + self.size} on an axis of {self.size}.",
            "If this is padding, mask the result. If it means the end, pass a positive index.",
        )


def index_watches(ops: Sequence[PlacedOp], top: Program, ranges: Ranges) -> Iterator[Watch]:
    for placed in ops:
        op, program = placed.op, placed.program
        if placed.is_in_solver or ASKED_SCOPE in op.site.scopes:
            continue
        if not _is_plain_indexing(op):
            continue
        if op.name == "eq" and "_one_hot" in op.site.builtins:
            shapes = [program.types[slot].shape for slot in op.inputs]
            axis = int(np.argmax(shapes[1]))
            if not is_within(ranges.of(program, op.inputs[0]), (0, shapes[1][axis] - 1)):
                yield _OneHot(op, shapes[1][axis], axis)
        elif watch := _bounded(op, program):
            slots = watch.slots
            columns = [_columns(program, slot, len(watch.sizes) // len(slots)) for slot in slots]
            sources = [slot for some in columns for slot in some]
            pairs = zip(sources, watch.highest, strict=True)
            if not all(is_within(ranges.of(program, x), (0, highest)) for x, highest in pairs):
                yield watch
            for slot, size in zip(sources, watch.sizes, strict=True):
                if program is top and (choice := _wrapping_data(top, slot)) and size > 1:
                    yield _Wrapped(choice, size)


def eager_index_watches(ops: Sequence[PlacedOp], top: Program, ranges: Ranges) -> Iterator[Watch]:
    """For one eager operation, whose program does not show where its indices have come from."""
    for watch in index_watches(ops, top, ranges):
        if isinstance(watch, _Bounded):
            is_normalised = watch.is_normalised or not _NORMALISING.isdisjoint(
                watch.op.site.functions
            )
            yield replace(watch, is_normalised=is_normalised)
        elif not isinstance(watch, _Wrapped):
            yield watch


def _is_plain_indexing(op: Op) -> bool:
    """Not a part of one of JAX's routines, such as `bincount`: they go out of range by design."""
    files = itertools.takewhile(_is_machinery, (place.filename for place in op.site.places))
    routines = (
        path for path in map(PurePath, files) if not _ROUTINES.isdisjoint(path.parts[-3:-1])
    )
    return _INDEXING.issuperset(op.site.builtins) and all(x.stem in _OF_ARRAYS for x in routines)


def _is_machinery(filename: str) -> bool:
    return is_jax_file(filename) or is_hidden(filename)


def _bounded(op: Op, program: Program) -> _Bounded | None:
    shapes, params = [program.types[slot].shape for slot in op.inputs], op.params
    first, outcome = None, "It is clamped"
    if op.name == "gather":
        is_filled, filler = params["mode"] == _MODE.FILL_OR_DROP, params["fill_value"]
        # Only `take` and `take_along_axis` fill if they are told nothing.
        is_unasked = bool(_TAKING & {*op.site.builtins}) and _is_default(filler, op, program)
        if params["mode"] == _MODE.CLIP or (is_filled and not is_unasked):
            return None
        axes, window = params["dimension_numbers"].start_index_map, params["slice_sizes"]
        outcome = f"The result is {filler} there" if is_filled else outcome
    elif op.name.startswith("scatter"):
        numbers = params["dimension_numbers"]
        is_clipped = params["mode"] == _MODE.CLIP
        # Under `vmap`, `dynamic_update_slice` becomes a scatter that clips.
        if is_clipped and "dynamic_update_slice" not in op.site.functions:
            return None
        if _is_sent_away(program, op.inputs[1]):
            return None
        flat = {*numbers.inserted_window_dims, *numbers.operand_batching_dims}
        lengths = (shapes[2][axis] for axis in numbers.update_window_dims)
        axes = numbers.scatter_dims_to_operand_dims
        window = [1 if axis in flat else next(lengths) for axis in range(len(shapes[0]))]
        outcome = outcome if is_clipped else "The update is dropped"
    elif op.name in ("dynamic_slice", "dynamic_update_slice"):
        first = 1 + (op.name == "dynamic_update_slice")
        axes, window = range(len(shapes[0])), params.get("slice_sizes") or shapes[1]
    else:
        return None
    sizes = tuple(shapes[0][axis] for axis in axes)
    highest = tuple(shapes[0][axis] - window[axis] for axis in axes)
    slots = _columns(program, op.inputs[1], len(sizes)) if first is None else op.inputs[first:]
    is_normalised = any(_normalising(program, slot) for slot in slots)
    return (
        _Bounded(op, sizes, highest, first, outcome, is_normalised)
        if sizes and all(sizes)
        else None
    )


def _is_default(filler: Any, op: Op, program: Program) -> bool:
    """JAX fills with NaN, or with an integer's extreme, if it is told nothing."""
    dtype = program.types[op.outputs[0]].dtype
    if not isinstance(dtype, np.dtype) or filler is None:
        return True
    if jnp.issubdtype(dtype, jnp.integer):
        return bool(filler == (jnp.iinfo(dtype).min or jnp.iinfo(dtype).max))
    return bool(filler != filler)


def _columns(program: Program, slot: int, count: int) -> Sequence[int]:
    """For each column of these indices, a slot that has it, or has all."""
    op = program.producer(behind(program, slot))
    is_joined = op and op.name == "concatenate" and len(op.inputs) == count
    return op.inputs if op and is_joined else [slot] * count


def _normalising(program: Program, slot: int) -> Op | None:
    """The `select(i < 0, i + size, i)` that has made this index."""
    op = program.producer(behind(program, slot))
    if op and op.name == "select_n" and len(op.inputs) == 3:
        test, added = program.producer(op.inputs[0]), program.producer(op.inputs[2])
        if test and added and (test.name, added.name) == ("lt", "add"):
            return op if behind(program, added.inputs[0]) == behind(program, op.inputs[1]) else None
    return None


def _wrapping_data(program: Program, slot: int) -> Op | None:
    """A negative index that is computed, or is a single number, is Python's ordinary one."""
    if (choice := _normalising(program, slot)) is None:
        return None
    is_array = program.types[choice.inputs[1]].size > 1
    return choice if is_array and behind(program, choice.inputs[1]) in program.inputs else None


def _is_sent_away(program: Program, slot: int) -> bool:
    """`x.at[jnp.where(keep, i, len(x))]` drops on purpose."""
    op = program.producer(behind(program, slot))
    if op and op.name == "concatenate":
        return any(_is_sent_away(program, part) for part in op.inputs)
    if choice := _normalising(program, slot):
        return _is_sent_away(program, choice.inputs[1])
    is_choice = op is not None and op.name == "select_n"
    cases = op.inputs[1:] if op and is_choice else ()
    return any(behind(program, case, MOVES) in program.constants for case in cases)
