"""Makes the steps that were asked for in a compiled call, in a recording of it."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jaxtui.capture.callers import stop_in_callers
from jaxtui.capture.postponed import Firing, Postponed
from jaxtui.capture.stepping import show_finished
from jaxtui.engine.pause import Motion
from jaxtui.engine.triggers import STEP
from jaxtui.jax_internals.callback import Origin
from jaxtui.jax_internals.interception import Launch
from jaxtui.jax_internals.programs import Unreplayable
from jaxtui.link.log import warn
from jaxtui.replay import progress
from jaxtui.replay.lines.recorder import Focus, record
from jaxtui.replay.lines.recording import Recording
from jaxtui.replay.lines.retrace import marked_program
from jaxtui.replay.lines.witness import Testimony, testimony
from jaxtui.replay.running.attempt import reason_for, replaying
from jaxtui.replay.running.call import replayable
from jaxtui.session import Hit, current_session
from jaxtui.values.text import counted

_EDITED = "This recording does not include what was assigned to a token."


class Walk:
    def __init__(self, launch: Launch, results: Sequence[Any], postponed: Postponed) -> None:
        self._launch, self._results, self._postponed = launch, results, postponed
        self._testimony = Testimony()

    def run(self) -> None:
        postponed, session = self._postponed, current_session()
        while postponed.request or postponed.hits:
            if request := postponed.request:
                postponed.request = None
                self._step(*request)
            else:
                _, hit = postponed.hits.pop(0)
                session.handle(replace(hit, origin=Origin(False, sys._getframe())))
        if postponed.dropped:
            warn(f"{counted(postponed.dropped, 'later hit')} in this call had no room to wait.")

    def _step(self, firing: Firing | None, motion: Motion) -> None:
        base = stop_in_callers(self._results, self._launch.copies)
        base = replace(base, notices=(_EDITED,) if self._postponed.is_edited else ())
        device = firing.device if firing else 0
        library_at: tuple[str, int] | None = None
        ordinal: int | None = None
        asked: Motion | None = motion if firing else None
        while True:
            try:
                recording = self._record(firing, device, library_at)
                own = [at for at, entry in enumerate(recording.entries) if not entry.moment.library]
                start = self._position(recording, firing) if ordinal is None else own[ordinal]
            except Exception as error:
                reason = reason_for(error)
                notice = (
                    f"{self._launch.name} has returned. It cannot be stepped through: {reason}."
                )
                show_finished(replace(base, notices=(notice,)), STEP)
                return
            later = [(self._fired_at(recording, one), hit) for one, hit in self._postponed.hits]
            stops_at = [at[0] for at, hit in later if at and at[1] and _is_sure_to_stop(hit)]
            timeline = replace(recording.timeline(base, start, stops_at), library_at=library_at)
            pause = show_finished(timeline.moved_to(start), STEP, asked, records=True)
            position = ((pause and pause.live.timeline) or timeline).position
            if not (pause and pause.motion and pause.motion.records_again):
                break
            asked = replace(pause.motion, records_again=False)
            library_at = pause.live.place.filename, pause.live.place.lineno
            ordinal = sum(not moment.library for moment in timeline.moments[:position])
        if pause and pause.motion:  # The last step has left the call.
            position = len(timeline.moments)
        self._pass_over([at is not None and at[0] <= position for at, _ in later])

    def _record(
        self, firing: Firing | None, device: int, library_at: tuple[str, int] | None
    ) -> Recording:
        launch = self._launch
        with progress.shown(f"stepping into {launch.name}"), replaying():
            original = replayable(launch)
            marked = marked_program(launch, original.program, library_at)
            call = replace(original, program=marked, results=self._results)
            held = [one for one, _ in self._postponed.hits if one.device == device]
            counts = self._postponed.counts[device]
            self._testimony = testimony(original.program, call, firing, held, counts)
            address = self._testimony.addresses.get(firing, ()) if firing else ()
            return record(call, Focus(address=address, device=device, testimony=self._testimony))

    def _position(self, recording: Recording, firing: Firing | None) -> int:
        fired_at = self._fired_at(recording, firing) if firing else (0, True)
        if not (fired_at and fired_at[1] and recording.entries):
            raise Unreplayable("its replay does not come to this stop with these values")
        return fired_at[0]

    def _fired_at(self, recording: Recording, firing: Firing) -> tuple[int, bool] | None:
        return recording.stops.get(self._testimony.addresses.get(firing, ()))

    def _pass_over(self, passed: list[bool]) -> None:
        """The steps have gone past these hits, which count all the same."""
        hits = self._postponed.hits
        for is_passed, (_, hit) in zip(passed, hits, strict=True):
            if is_passed:
                point = current_session().breakpoints.at(hit.filename, hit.lineno, hit.trigger)
                point.consider(hit.capture)
        hits[:] = [held for is_passed, held in zip(passed, hits, strict=True) if not is_passed]


def _is_sure_to_stop(hit: Hit) -> bool:
    point = current_session().breakpoints.at(hit.filename, hit.lineno, hit.trigger)
    counts = point.skips or point.trigger.every > 1 or point.hits < point.trigger.ignore
    return point.enabled and point.when is True and not counts
