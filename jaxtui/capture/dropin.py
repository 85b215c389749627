"""The "tui" backend of `jax.debug.breakpoint`: stops made from JAX's own capture."""

from typing import Any

import jax

from jaxtui.capture import notices
from jaxtui.capture.frames import frames_of, wait_for_arrays
from jaxtui.capture.lines import PLANTER
from jaxtui.capture.postponed import no_steps
from jaxtui.capture.stepping import LIVE
from jaxtui.engine.scope import PROMPT_FILENAME
from jaxtui.engine.triggers import read_keywords, take_jdb_keywords
from jaxtui.jax_internals.callback import (
    BreakpointCall,
    DebuggerFrame,
    debugger_lock_released,
    inspect_breakpoint_call,
    is_muted,
)
from jaxtui.session import Hit, current_session, faults_reported, is_ignored
from jaxtui.values.stop import Stop
from jaxtui.values.subnormals import subnormals_kept


def on_breakpoint(frames: list[DebuggerFrame], keywords: dict[str, Any]) -> None:
    if is_ignored() or is_muted(frames):
        return
    if any(frame.filename == PROMPT_FILENAME for frame in frames):
        return  # An expression at the prompt may call code that has a breakpoint.
    with debugger_lock_released(), subnormals_kept():
        hit = None
        with faults_reported():
            hit = _hit(inspect_breakpoint_call(frames), dict(keywords))
        if hit:
            current_session().handle(hit)


def _hit(call: BreakpointCall, keywords: dict[str, Any]) -> Hit:
    if not call.frames:
        raise ValueError("there is no frame to stop in: num_frames= must be 1 or more")
    jdb = take_jdb_keywords(keywords)
    trigger, problems = read_keywords(keywords)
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
        place.filename, place.lineno, trigger, capture, call.origin, problems,
        jdb, PLANTER, steps=no_steps(call.origin.caller) if call.origin.compiled else LIVE,
    )  # fmt: skip
