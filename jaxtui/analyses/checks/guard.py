"""`jaxtui run --checks`: examines each compiled call before it runs, and stops at what it finds.

Before the call, what it donates is still there, so nothing has to be copied.
"""

import atexit
import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from jaxtui.analyses.checks import findings
from jaxtui.analyses.checks.eager import gradients
from jaxtui.analyses.checks.eager.integers import IntegerListener
from jaxtui.analyses.checks.eager.suspects import SUSPECTS, HandOn
from jaxtui.analyses.checks.examiner import Examiner
from jaxtui.analyses.checks.mistake import Mistake
from jaxtui.analyses.checks.report import stop_for
from jaxtui.analyses.checks.tracing import note_everywhere, note_no_more
from jaxtui.base import progress
from jaxtui.base.faults import faults_reported
from jaxtui.base.log import warn_once
from jaxtui.capture.stack.callers import stop_in_callers
from jaxtui.inspection.variables.paths import arrays_by_path
from jaxtui.jax_internals.hooks import eager_ops, launch_hook
from jaxtui.jax_internals.hooks.launch import Launch, TraceFacts
from jaxtui.jax_internals.hooks.launch_hook import Proceed
from jaxtui.jax_internals.ir.nodes import Unreplayable
from jaxtui.replay.attempt import replaying
from jaxtui.replay.call import Replayable, replayable
from jaxtui.replay.compiled_steps import observe_launches
from jaxtui.replay.eager_frames import own_frames
from jaxtui.replay.recording.retrace import with_marks
from jaxtui.session.session import is_ignored
from jaxtui.stops.stop import Stop

_examiners: WeakKeyDictionary[TraceFacts, Examiner | None] = WeakKeyDictionary()
"""None for a trace that cannot be examined."""
_calls: Counter[str] = Counter()


def check_everywhere() -> None:
    """A running program may ask for this, and again after `check_no_more`."""
    _start_once()
    atexit.unregister(_at_exit)
    atexit.register(_at_exit)
    note_everywhere()
    observe_launches(_on_launch)
    gradients.start()
    IntegerListener().start()


def check_no_more() -> None:
    launch_hook.forget(_on_launch)
    eager_ops.forget("checks")
    atexit.unregister(_at_exit)
    note_no_more()
    gradients.end()
    SUSPECTS.end()


@functools.cache
def _start_once() -> None:
    SUSPECTS.start()


def _on_launch(launch: Launch, proceed: Proceed) -> Sequence[Any]:
    if is_ignored():
        return proceed()
    launch.is_watched = True
    hand_on: HandOn | None = None
    if _examiners.get(launch.facts, True):
        _calls[launch.name] += 1
        with faults_reported("check this call"):
            hand_on = _check(launch)
    results = proceed()
    if hand_on:
        with faults_reported("check this call"):
            hand_on(results)
    return results


def _check(launch: Launch) -> HandOn | None:
    mistakes: list[Mistake] = []
    with progress.shown(f"checking {launch.name}"), replaying() as attempt:
        if launch.facts.has_io or launch.facts.has_refs:
            raise Unreplayable("it has effects, through an io_callback or a Ref")
        examiner = _examiners.get(launch.facts)
        call = replayable(launch, examiner.program if examiner else None)
        call = replace(call, argument_name=functools.partial(_callers_name, launch))
        examiner = _examiners[launch.facts] = examiner or Examiner(call)
        mistakes += examiner.examine(call)
    if attempt.reason:
        _examiners[launch.facts] = None
        warn_once(f"--checks cannot examine {launch.name}: {attempt.reason}.")
    for mistake in mistakes:
        findings.stop_once(mistake, functools.partial(_stop_for, call, launch))
    if attempt.reason or not examiner:
        return None
    return SUSPECTS.follow_into_call(call.arguments, examiner.sentinel.trial, examiner.keys.trains)


def _callers_name(launch: Launch, position: int) -> str:
    """JAX knows a weight only as NNX or Equinox has wrapped it, as in `states[0][3]`."""
    array = launch.original_of(launch.given[position])
    paths = (pair for frame in own_frames()[:1] for pair in arrays_by_path(frame.variables))
    return next((path for path, x in paths if x is array), launch.argument_name(position))


def _stop_for(call: Replayable, launch: Launch, mistake: Mistake) -> Stop:
    context = f"call {_calls[launch.name] - 1} of {launch.name}"
    base = replace(stop_in_callers(), context=(context,))
    return stop_for(mistake, call, base, lambda: with_marks(call, launch))


def _at_exit() -> None:
    if not (_calls or gradients.has_told_limits()):
        warn_once(f"--checks has seen no compiled call. {gradients.LIMITS}")
    findings.list_findings()
