"""The "tui" backend of `jax.debug.breakpoint`: stops made from JAX's own capture."""

from typing import Any

import jax

from jaxtui.base.faults import faults_reported
from jaxtui.base.subnormals import subnormals_kept
from jaxtui.capture import notices
from jaxtui.capture.keywords import read_keywords
from jaxtui.capture.on_demand import break_in
from jaxtui.capture.stack.frames import frames_of, wait_for_arrays
from jaxtui.engine.expressions import PROMPT_FILENAME
from jaxtui.jax_internals.hooks.muting import is_muted
from jaxtui.jax_internals.stack.callback import (
    BreakpointCall,
    DebuggerFrame,
    debugger_lock_released,
    inspect_breakpoint_call,
)
from jaxtui.session.hit import CodeState, Hit
from jaxtui.session.session import current_session, is_ignored
from jaxtui.stops.stop import Stop


def on_breakpoint(frames: list[DebuggerFrame], keywords: dict[str, Any]) -> None:
    if is_ignored() or is_muted(frames):
        return
    if any(frame.filename == PROMPT_FILENAME for frame in frames):
        return  # An expression at the prompt may call code that has a breakpoint.
    with debugger_lock_released(), subnormals_kept():
        hit = None
        with faults_reported("stop here"):
            hit = _hit(inspect_breakpoint_call(frames), keywords)
        if hit:
            current_session().handle(hit)


def _hit(call: BreakpointCall, keywords: dict[str, Any]) -> Hit:
    if not call.frames:
        raise ValueError("there is no frame to stop in: num_frames= must be 1 or more")
    if not call.origin.compiled:
        wait_for_arrays([(frame.filename, frame.locals) for frame in call.frames])

    def capture() -> Stop:
        is_afar = call.origin.caller is None
        hints: tuple[str, ...] = (notices.ONE_STOP_PER_LANE,) if call.is_one_of_many_lanes() else ()
        if is_afar:
            hints += notices.about_long_pauses(jax.default_backend(), jax.local_device_count())
        return Stop(tuple(frames_of(call)), caller_ran_on=is_afar, hints=hints)

    place = call.frames[0]
    return Hit(
        filename=place.filename,
        lineno=place.lineno,
        trigger=read_keywords(keywords),
        capture=capture,
        origin=call.origin,
        state=CodeState.COMPILED if call.origin.compiled else CodeState.LIVE,
        break_in=break_in,
        caller=call.origin.caller,
    )
