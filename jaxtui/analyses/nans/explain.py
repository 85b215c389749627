"""Replays a call with bad outputs, and ends in a report whether that finds an origin or not."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jaxtui.analyses.nans import report
from jaxtui.analyses.nans.blame import Earlier, Finding, judge
from jaxtui.analyses.nans.outputs import Bad, word_for
from jaxtui.analyses.nans.report import Report
from jaxtui.base import progress
from jaxtui.base.text import printable
from jaxtui.jax_internals.hooks.launch import Launch
from jaxtui.replay.attempt import replaying
from jaxtui.replay.call import Replayable
from jaxtui.replay.eager_run import EagerRun
from jaxtui.replay.recording.retrace import with_marks
from jaxtui.stops.stop import Stop

_CLEAN = (
    "The compiled call returned {word}, but its replay, one operation at a time, is clean. XLA's"
    " fusion of operations changes their rounding: look for a difference that may come out just"
    " below zero, as in sqrt(a * b - c)."
)


Settle = Callable[[Sequence[Finding]], None]
"""Takes note of outputs that only pass a NaN on. Without one, those are reported too."""


@dataclass(frozen=True)
class Suspect:
    """A call that has returned a NaN or an inf."""

    name: str
    inputs: Mapping[str, Any]
    outputs: Mapping[int, tuple[str, Any]]
    """The bad ones by position, with their names."""
    replayable: Callable[[], Replayable]
    launch: Launch | None = None
    """None if it ran eagerly, and so has its marks already."""
    earlier: Earlier = lambda array, marked: None

    @staticmethod
    def of(run: EagerRun) -> "Suspect":
        return Suspect(run.name, run.inputs, dict(enumerate(run.outputs.items())), run.replayable)


def explain(
    suspect: Suspect, bad: Bad, base: Stop, infs: bool = False, settle: Settle | None = None
) -> Report | None:
    """None if all is harmless."""
    with replaying() as attempt:
        call = suspect.replayable()
        verdict = judge(call, {at: index for at, (index, _) in bad.items()}, infs, suspect.earlier)
        if verdict.finding:
            return _with_variables(suspect, call, verdict.finding, base, infs)
        # In eager code a NaN that comes from nowhere may have been made by NumPy.
        is_seen = all(one.trail.links or one.trail.argument for one in verdict.harmless)
        if settle and (suspect.launch or is_seen):
            settle(verdict.harmless)
        elif not verdict.clean:
            return report.of_finding(verdict.harmless[0], call, base)
        bad = {output: bad[output] for output in verdict.clean}
    if not bad:
        return None
    word, outputs = word_for(bad), dict(suspect.outputs[output] for output in bad)
    why = attempt.excuse(suspect.name) if attempt.reason else _CLEAN.format(word=word)
    return report.of_no_finding(suspect.name, suspect.inputs, outputs, word, why, base)


def _with_variables(
    suspect: Suspect, call: Replayable, finding: Finding, base: Stop, infs: bool
) -> Report:
    """The program's own trace has found the origin. A marked one adds lines and variables."""
    if finding.blamed is None or suspect.launch is None:
        return report.of_finding(finding, call, base)
    finding.tape.hand_over()  # Two tapes might not fit into the device's memory.
    # The variables take longer than the line, which may be enough.
    with progress.shown(_birthplace(finding)), replaying() as attempt:
        marked = with_marks(call, suspect.launch)
        verdict = judge(marked, {finding.output: finding.index}, infs, suspect.earlier)
        again = verdict.finding
        if again and again.blamed and again.blamed.op.name == finding.blamed.op.name:
            return report.of_finding(again, marked, base)
    why = attempt.reason or "a second trace of the function has another origin"
    return report.of_finding(finding, call, base, why)


def _birthplace(finding: Finding) -> str:
    line = finding.blamed and finding.blamed.op.site.line
    return printable(f"born at {os.path.basename(line.filename)}:{line.lineno}") if line else ""
