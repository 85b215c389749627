"""Traces a call again with marks, and makes sure that it is still the same computation."""

from jaxtui.jax_internals.interception import Launch, trace_again
from jaxtui.jax_internals.programs import Program, Unreplayable
from jaxtui.replay import progress
from jaxtui.replay.lines.marking import MarkingFailed, marking
from jaxtui.replay.lines.marks import Line
from jaxtui.replay.lines.sameness import is_same_computation
from jaxtui.replay.lines.unnoticed import unnoticed
from jaxtui.values.text import error_line

_CHANGED = (
    "the function now traces to another computation; it may read a global that has changed, or"
    " draw from Python's or NumPy's random numbers"
)


def marked_program(
    launch: Launch, original: Program, library_at: tuple[str, int] | None = None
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
    if not is_same_computation(original, program):
        raise Unreplayable(_CHANGED)
    if not any(isinstance(op.params.get("probe"), Line) for op in program.all_ops()):
        raise Unreplayable("it is all library code, or its library keeps traces of its own")
    return program
