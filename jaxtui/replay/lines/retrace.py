"""Traces a call again with marks, and makes sure that it is still the same computation."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxtui.jax_internals import arrays
from jaxtui.jax_internals.interception import Launch, trace_again
from jaxtui.jax_internals.programs import PROBE, Program, Unreplayable
from jaxtui.replay import progress
from jaxtui.replay.lines.marking import MarkingFailed, marking
from jaxtui.replay.lines.marks import Line
from jaxtui.replay.lines.unnoticed import unnoticed
from jaxtui.replay.running.evaluate import run
from jaxtui.replay.running.machines import Machine
from jaxtui.values.text import error_line

_CHANGED = (
    "the function now traces to another computation; it may read a global that has changed, or"
    " draw from Python's or NumPy's random numbers"
)


def marked_program(
    launch: Launch,
    original: Program,
    results: Sequence[Any],
    library_at: tuple[str, int] | None = None,
) -> Program:
    """Call this while the launch is on the stack. It may raise Unreplayable."""
    progress.stage("tracing it again")
    try:
        with unnoticed(), marking(library_at=library_at):
            again = trace_again(launch)
    except Unreplayable:
        raise
    except Exception as error:
        cause = error.__cause__ if isinstance(error, MarkingFailed) and error.__cause__ else error
        raise Unreplayable(f"tracing it again raised {error_line(cause)}") from error
    program = again.program()
    if _interface(program) != _interface(original):
        raise Unreplayable(_CHANGED)
    if not any(isinstance(op.params.get("probe"), Line) for op in program.all_ops()):
        raise Unreplayable("it is all library code, or its library keeps traces of its own")
    if _outline(program) != _outline(original):
        outputs = run(program, launch.arguments, Machine())
        if not all(map(_is_close, outputs, results)):
            raise Unreplayable(_CHANGED)
    return program


def _interface(program: Program) -> object:
    types = [program.types[slot] for slot in (*program.inputs, *program.outputs)]
    return len(program.inputs), [
        (getattr(t, "shape", None), getattr(t, "dtype", None)) for t in types
    ]


def _outline(program: Program) -> set[object]:
    """The kinds of operations and the constants that the outputs depend on."""
    needed: set[int] = set(program.outputs)
    outline: set[object] = set()
    for op in reversed(program.ops):
        if op.name != PROBE and not needed.isdisjoint(op.outputs):
            needed.update(op.inputs)
            outline.add((op.name, op.params.get("length")))
            outline.update(*map(_outline, op.bodies))
    constants = (arrays.read(program.constants[s]) for s in needed & program.constants.keys())
    return outline | {hash(np.asarray(constant).tobytes()) for constant in constants}


def _is_close(ours: Any, theirs: Any) -> bool:
    ours, theirs = (np.asarray(arrays.read(x)) for x in (ours, theirs))
    if ours.dtype.kind in "iub":
        return bool(np.array_equal(ours, theirs))
    return bool(np.allclose(ours.astype(complex), theirs.astype(complex), 1e-4, 1e-7, True))
