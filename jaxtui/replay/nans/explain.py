"""Replays a call with bad outputs, and ends in a report whether that finds an origin or not."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from jaxtui.replay.nans import report
from jaxtui.replay.nans.blame import Earlier, Verdict, judge
from jaxtui.replay.nans.checks import Bad, word_for
from jaxtui.replay.nans.report import Report
from jaxtui.replay.running.attempt import reason_for, replaying
from jaxtui.replay.running.call import Replayable
from jaxtui.values.stop import Stop

_CLEAN = (
    "The compiled call returned {word}, but its replay, one operation at a time, is clean. XLA's"
    " fusion of operations changes their rounding: look for a difference that may come out just"
    " below zero, as in sqrt(a * b - c)."
)


@dataclass(frozen=True)
class Suspect:
    """A call that has returned a NaN or an inf."""

    name: str
    inputs: Mapping[str, Any]
    outputs: Mapping[int, tuple[str, Any]]
    """The bad ones by position, with their names."""
    replayable: Callable[[], Replayable]


def explain(
    suspect: Suspect,
    bad: Bad,
    base: Stop,
    tell: Callable[[Verdict, Replayable], Report | None],
    infs: bool = False,
    earlier: Earlier = lambda array: None,
) -> Report | None:
    """`tell` makes the report of a verdict, if that needs one. None if all is harmless."""
    try:
        with replaying():
            call = suspect.replayable()
            verdict = judge(call, {at: index for at, (index, _) in bad.items()}, infs, earlier)
            if found := tell(verdict, call):
                return found
        bad = {output: bad[output] for output in verdict.clean}
        why = _CLEAN.format(word=word_for(bad))
    except Exception as error:
        why = f"The call could not be replayed, so the origin is not known: {reason_for(error)}."
    if not bad:
        return None
    outputs = dict(suspect.outputs[output] for output in bad)
    return report.of_no_finding(suspect.name, suspect.inputs, outputs, word_for(bad), why, base)
