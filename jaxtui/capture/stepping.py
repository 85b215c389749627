"""Steps the live program, where its Python runs for real: in eager code, or under `disable_jit`."""

import sys
import threading
from types import FrameType
from typing import Any

from jaxtui.capture.frames import visible_frames
from jaxtui.capture.lines import PLANTER
from jaxtui.engine.pause import Motion, Pause, Steps
from jaxtui.engine.triggers import Trigger
from jaxtui.jax_internals import tracing
from jaxtui.jax_internals.callback import Origin, is_hidden
from jaxtui.session import Hit, current_session, faults_reported
from jaxtui.values.running import is_generated
from jaxtui.values.source import is_library
from jaxtui.values.stop import Stop

_this_thread = threading.local()


def _step_live(motion: Motion) -> None:
    """Stop this thread again when its innermost frame of the user's has made the motion."""
    frames = visible_frames(sys._getframe(), filter_frames=True)
    stepper: _Stepper | None = getattr(_this_thread, "stopped", None)
    if stepper and stepper.frame in frames:  # It may be in a library, on request.
        frames = frames[frames.index(stepper.frame) :]
    own = [f for i, f in enumerate(frames) if _is_own(f) or (stepper and i == 0)]
    if own:
        has_returned = bool(stepper and stepper.has_returned and not motion.up)
        _Stepper(motion, own[min(motion.up, len(own) - 1)], has_returned).begin(own)


def _step_after_call(motion: Motion) -> None:
    """A recording has ended. Go on to the next line of the code that made the call."""
    if not motion.records_again:
        _step_live(Motion("step" if motion.kind == "step" else "next"))


def is_stepping_in() -> bool:
    """Whether this thread is to stop in the next function that it calls."""
    stepper: _Stepper | None = getattr(_this_thread, "stepper", None)
    return stepper is not None and stepper.is_due and stepper.motion.kind == "step"


def show_finished(
    stop: Stop, trigger: Trigger, motion: Motion | None = None, records: bool = False
) -> Pause | None:
    """Show a stop in a call that has returned."""
    place = stop.place
    hit = Hit(
        place.filename, place.lineno, trigger, lambda: stop, Origin(False, sys._getframe()),
        planter=PLANTER, steps=Steps(_step_after_call, records=records), motion=motion,
    )  # fmt: skip
    return current_session().handle(hit)


LIVE = Steps(_step_live, is_live=True)


class _Stepper:
    def __init__(self, motion: Motion, frame: FrameType, has_returned: bool) -> None:
        self.motion, self.frame, self.has_returned = motion, frame, has_returned
        self._depth = _depth(frame)
        self._line = motion.line or frame.f_lineno + 1
        self._raising: FrameType | None = None
        self._session = current_session()
        self._stops = self._session.memory.shown

    @property
    def is_due(self) -> bool:
        """A stop on the way, such as a breakpoint's, takes its place."""
        return self._session is current_session() and self._stops == self._session.memory.shown

    def begin(self, frames: list[FrameType]) -> None:
        if getattr(_this_thread, "stepper", None) is None:
            _this_thread.before = sys.gettrace()
        _this_thread.stepper = self
        for frame in frames:
            frame.f_trace = _on_event
        sys.settrace(_on_call)

    def wants(self, frame: FrameType) -> bool:
        if is_hidden(frame.f_code.co_filename) or tracing.is_staging():
            return False
        if _is_own(frame) or not self.motion.library:
            return _is_own(frame)
        # `--layers` puts frames of ours around a module's call.
        callers = visible_frames(frame.f_back, frame.f_code.co_name == "__call__")
        return callers[:1] == [self.frame]

    def on_event(self, frame: FrameType, event: str, value: Any) -> None:
        was_raising, self._raising = self._raising, frame if event == "exception" else None
        is_return = event == "return" and was_raising is not frame
        if (event == "line" or is_return) and self._has_arrived(frame, is_return):
            _end()
            if not (is_return and frame.f_code.co_name == "<module>"):
                self._stop(frame, {"__return__": value} if is_return else None)

    def _has_arrived(self, frame: FrameType, is_return: bool) -> bool:
        kind = "next" if self.has_returned and self.motion.kind != "step" else self.motion.kind
        if kind == "step":
            return True
        if frame is not self.frame or self.has_returned:
            return _depth(frame) < self._depth + (kind == "next")
        return kind == "next" or is_return or (kind == "until" and frame.f_lineno >= self._line)

    def _stop(self, frame: FrameType, returned: dict[str, Any] | None) -> None:
        from jaxtui.capture.breakpoint import break_at  # It imports this module.

        self.frame, self.has_returned = frame, returned is not None
        _this_thread.stopped = self
        try:
            with faults_reported():
                base = Stop((), reason="return" if returned else "")
                break_at(frame, {}, strict=False, shown=returned, base=base, is_step=True)
        finally:
            _this_thread.stopped = None


def _on_call(frame: FrameType, event: str, value: Any) -> Any:
    stepper = _due()
    return _on_event if stepper and stepper.wants(frame) else None


def _on_event(frame: FrameType, event: str, value: Any) -> Any:
    if stepper := _due():
        stepper.on_event(frame, event, value)
    return _on_event


def _due() -> _Stepper | None:
    stepper: _Stepper | None = getattr(_this_thread, "stepper", None)
    if stepper and not stepper.is_due:
        _end()
        return None
    return stepper


def _end() -> None:
    _this_thread.stepper = None
    sys.settrace(_this_thread.before)


def _is_own(frame: FrameType) -> bool:
    filename = frame.f_code.co_filename
    return not (is_library(filename) or is_hidden(filename) or is_generated(frame))


def _depth(frame: FrameType) -> int:
    return sum(map(_is_own, visible_frames(frame, filter_frames=True))) + (not _is_own(frame))
