"""`jaxtui run --checks`: examines each compiled call before it runs, and stops at what it finds.

Before the call, what it donates is still there, so nothing has to be copied.
"""

import atexit
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from jaxtui.analyses.checks.examiner import Examiner
from jaxtui.analyses.checks.mistake import Mistake
from jaxtui.analyses.checks.report import stop_for
from jaxtui.analyses.checks.tracing import note_everywhere
from jaxtui.base import progress
from jaxtui.base.faults import faults_reported
from jaxtui.base.log import log, warn_once
from jaxtui.base.text import counted
from jaxtui.capture.finished import show_finished
from jaxtui.capture.stack.callers import stop_in_callers
from jaxtui.engine.triggers import Trigger
from jaxtui.jax_internals.hooks.launch import Launch, TraceFacts
from jaxtui.jax_internals.hooks.launch_hook import Proceed
from jaxtui.jax_internals.ir.nodes import Unreplayable
from jaxtui.replay.attempt import replaying
from jaxtui.replay.call import Replayable, replayable
from jaxtui.replay.compiled_steps import observe_launches
from jaxtui.replay.recording.retrace import with_marks
from jaxtui.session.session import is_ignored

_examiners: WeakKeyDictionary[TraceFacts, Examiner | None] = WeakKeyDictionary()
"""None for a trace that cannot be examined."""
_found: dict[object, str] = {}
_calls: Counter[str] = Counter()


def check_everywhere() -> None:
    note_everywhere()
    observe_launches(_on_launch)
    atexit.register(_list_findings)


def _on_launch(launch: Launch, proceed: Proceed) -> Sequence[Any]:
    if not is_ignored() and _examiners.get(launch.facts, True):
        launch.is_watched = True
        _calls[launch.name] += 1
        with faults_reported("check this call"):
            _check(launch)
    return proceed()


def _check(launch: Launch) -> None:
    mistakes: list[Mistake] = []
    with progress.shown(f"checking {launch.name}"), replaying() as attempt:
        if launch.facts.has_io or launch.facts.has_refs:
            raise Unreplayable("it has effects, through an io_callback or a Ref")
        examiner = _examiners.get(launch.facts)
        call = replayable(launch, examiner.program if examiner else None)
        examiner = _examiners[launch.facts] = examiner or Examiner(call)
        mistakes += examiner.examine(call)
    if attempt.reason:
        _examiners[launch.facts] = None
        warn_once(f"--checks cannot examine {launch.name}: {attempt.reason}.")
    for mistake in mistakes:
        if mistake.identity not in _found and not is_ignored():
            _found[mistake.identity] = mistake.heading
            _show(mistake, call, launch)


def _show(mistake: Mistake, call: Replayable, launch: Launch) -> None:
    context = f"call {_calls[launch.name] - 1} of {launch.name}"
    base = replace(stop_in_callers(), context=(context,))
    with progress.shown(mistake.heading):
        stop = stop_for(mistake, call, base, lambda: with_marks(call, launch))
    show_finished(stop, Trigger(on_device=str(mistake.reason), kind="finding"))


def _list_findings() -> None:
    if not _calls:
        warn_once("--checks has seen no compiled call. For eager code, use jaxtui.check.")
    if _found:
        heading = f"jaxtui: --checks has found {counted(len(_found), 'mistake')}:"
        log([heading, *(f"   {line}" for line in _found.values())])
