"""Runs a program compiled, only to learn what some of its operations get."""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtui.jax_internals.ir.nodes import Loop, Op, Program
from jaxtui.jax_internals.workbench import without_mesh
from jaxtui.replay.walker.staging import Listener, Route, stage_program
from jaxtui.replay.walker.stand_ins import send
from jaxtui.stops.arrays import Array


@dataclass(frozen=True)
class ObservedOp:
    """One run of an operation."""

    op: Op
    steps: tuple[int, ...]
    arrays: Sequence[Array]


class Observation(Listener):
    """XLA leaves out whatever these operations do not depend on."""

    def __init__(
        self,
        program: Program,
        ops: Collection[Op],
        read: Callable[[Op, Sequence[Any]], Sequence[Any]],
        steps: int,
    ) -> None:
        """`read` is traced on an operation's operands. Of a loop, the first `steps` are seen."""
        self._ops, self._read, self._steps = ops, read, steps
        self._order = {op: position for position, op in enumerate(program.all_ops())}
        self._seen: list[ObservedOp] = []

        def run(*arguments: Any) -> None:
            stage_program(program, *arguments, route=Route(self))

        self._compiled = compiled_quickly(run)

    def __call__(self, arguments: Sequence[Any]) -> list[ObservedOp]:
        """In the order of the program's text, and then by step."""
        self._seen = []
        if self._ops:
            self._compiled(*arguments)
        return sorted(self._seen, key=lambda seen: (self._order[seen.op], seen.steps))

    def follows(self, op: Op) -> bool:
        return any(inner in self._ops for inner in op.inner_ops())

    def apply(self, op: Op, values: Sequence[Any], route: Route) -> Sequence[Any]:
        self.on_probe(op, values, route)
        return op.bind(values)

    def on_probe(self, op: Op, values: Sequence[Any], route: Route) -> None:
        if op in self._ops:
            with without_mesh(keeps_manual_axes=True):
                steps, note = steps_along(route), functools.partial(self._note, op)
                send((steps < self._steps).all(), [steps, *self._read(op, values)], note)

    def _note(self, op: Op, steps: Array, *arrays: Array) -> None:
        self._seen.append(ObservedOp(op, tuple(steps.tolist()), list(map(np.array, arrays))))


def compiled_quickly(function: Callable[..., Any]) -> Callable[..., Any]:
    """For what runs only a few times."""
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})


def steps_along(route: Route) -> Any:
    pairs = zip(route.ops, route.address[1::2], strict=True)
    return jnp.array([step for op, step in pairs if isinstance(op, Loop)], np.int32)
