"""Runs a program through any way of applying its operations, such as a JAX trace."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxtui.jax_internals.programs import PROBE, Op, Program
from jaxtui.replay.running.machines import shard_like

Apply = Callable[[Op, Sequence[Any]], Sequence[Any]]


def interpret(
    program: Program,
    arguments: Sequence[Any],
    apply: Apply,
    spread: Callable[[Any], Any] = lambda constant: constant,
) -> list[Any]:
    """Each value is let go after its last use."""
    values = {slot: spread(constant) for slot, constant in program.constants.items()}
    values.update(zip(program.inputs, arguments, strict=True))
    last_uses = program.last_uses
    for position, op in enumerate(program.ops):
        values.update(zip(op.outputs, apply(op, [values[s] for s in op.inputs]), strict=True))
        for slot in (*op.inputs, *op.outputs):
            if last_uses.get(slot, position) == position:
                values.pop(slot, None)
    return [values[slot] for slot in program.outputs]


def stage(op: Op, values: Sequence[Any], on_probe: Apply | None = None) -> Sequence[Any]:
    """Trace one operation. Control flow is built anew, from bodies that have no side effects."""
    if op.name == PROBE:
        return on_probe(op, values) if on_probe else ()
    if not op.bodies:
        return op.bind(values)
    run = functools.partial(stage_program, on_probe=on_probe)
    bodies = [functools.partial(run, body) for body in op.bodies]
    if op.name == "cond":
        return list(jax.lax.switch(values[0], bodies, *values[1:]))
    if op.name == "shard_map":
        specs = tuple(op.params["in_specs"]), list(op.params["out_specs"])
        return shard_like(op, bodies[0], *specs)(*values)
    tested, constants, carry, xs = loop_parts(op, values)
    if op.name == "while":
        return list(
            jax.lax.while_loop(
                # Under vmap each lane has a predicate, and the body keeps the finished ones.
                lambda carry: bodies[1](*tested, *carry)[0].any(),
                lambda carry: while_step(op, run, tested, constants, carry),
                carry,
            )
        )

    def step(carry: list[Any], x: list[Any]) -> tuple[list[Any], list[Any]]:
        results = bodies[0](*constants, *carry, *x)
        return results[: len(carry)], results[len(carry) :]

    carry, ys = jax.lax.scan(step, carry, xs, op.params["length"], op.params["reverse"])
    return [*carry, *ys]


def stage_program(program: Program, *arguments: Any, on_probe: Apply | None = None) -> list[Any]:
    return interpret(program, arguments, functools.partial(stage, on_probe=on_probe))


def while_step(
    op: Op, run: Callable[..., list[Any]], tested: list[Any], constants: list[Any], carry: list[Any]
) -> list[Any]:
    """One iteration, in which the lanes that have finished keep their values."""
    results = run(op.bodies[0], *constants, *carry)
    if not has_lanes(op):
        return results
    (goes_on,) = run(op.bodies[1], *tested, *carry)
    return [
        jax.numpy.where(goes_on.reshape(goes_on.shape + (1,) * (new.ndim - goes_on.ndim)), new, old)
        for new, old in zip(results, carry, strict=True)
    ]


def has_lanes(op: Op) -> bool:
    """Whether this is a `while_loop` whose predicate is batched."""
    return op.name == "while" and bool(op.bodies[1].types[op.bodies[1].outputs[0]].shape)


def loop_parts(op: Op, values: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any], list[Any]]:
    """The constants of the test, those of the body, the carry, and what is scanned over."""
    tested, used, carried = op.loop_counts()
    first, last = tested + used, tested + used + carried
    return [*values[:tested]], [*values[tested:first]], [*values[first:last]], [*values[last:]]
