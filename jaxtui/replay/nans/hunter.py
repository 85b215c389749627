"""Checks each call's outputs, and stops where a new NaN was born."""

import functools
import os
import weakref
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any

import jax

from jaxtui.capture.callers import stop_in_callers
from jaxtui.capture.stepping import show_finished
from jaxtui.engine.breakpoints import Breakpoint
from jaxtui.engine.triggers import Trigger
from jaxtui.jax_internals.interception import Launch, Traits, is_forward_half
from jaxtui.jax_internals.programs import Program
from jaxtui.link.log import warn
from jaxtui.replay import progress
from jaxtui.replay.lines.retrace import marked_program
from jaxtui.replay.nans import report
from jaxtui.replay.nans.blame import Finding, Verdict, judge
from jaxtui.replay.nans.checks import Bad, bad_elements, word_for
from jaxtui.replay.nans.explain import Suspect, explain
from jaxtui.replay.nans.report import Report
from jaxtui.replay.running.attempt import reason_for
from jaxtui.replay.running.call import Replayable
from jaxtui.replay.running.call import replayable as _replayable
from jaxtui.session import current_session
from jaxtui.values.stop import Stop
from jaxtui.values.text import printable

NAN_TRIGGER = Trigger(on_device="a NaN is born", kind="nan")


@dataclass
class Habits:
    """What is known of one function's calls."""

    harmless_outputs: set[int] = field(default_factory=set)
    harmless_inputs: set[int] = field(default_factory=set)
    """Their NaNs and infs were not what the last reported NaN was carried in by."""
    breakpoint: Breakpoint | None = None


@dataclass(frozen=True)
class _Kept:
    launch: Launch
    results: Sequence["weakref.ref[Any]"]


class Hunter:
    def __init__(self, infs: bool) -> None:
        self._infs = infs
        self._calls: Counter[str] = Counter()
        self._habits: weakref.WeakKeyDictionary[object, Habits] = weakref.WeakKeyDictionary()
        self._has_reported = False
        # A NaN may be made of the inf that the call before returned, or of a residual.
        self._made_inf: deque[_Kept] = deque(maxlen=1)
        self._halves: deque[_Kept] = deque(maxlen=64)

    def check(self, launch: Launch, results: Sequence[Any]) -> None:
        number = self.count(launch.name)
        try:
            bad = bad_elements(results)
        except jax.errors.JaxRuntimeError:
            return  # The program meets it when it reads the results.
        self._forget_the_dead()
        if not bad:
            return
        launch.keep_arguments()
        kept = _Kept(launch, [_weak(result) for result in results])
        if is_forward_half():
            self._halves.append(kept)
            return
        habits = self._habits.setdefault(launch.traits, Habits())
        if wanted := self.news(bad, launch.given, habits):
            with progress.shown(f"{word_for(wanted)} in {launch.name}"):
                found = self._explain(launch, results, wanted, habits, number)
            self.show(found, habits, launch.given)
        elif not all(is_nan for _, is_nan in bad.values()):
            self._made_inf.append(kept)

    def count(self, name: str) -> int:
        self._calls[name] += 1
        return self._calls[name] - 1

    def news(self, bad: Bad, arguments: Sequence[Any], habits: Habits) -> Bad:
        """The bad outputs that are worth a replay."""
        wanted = {
            output: element
            for output, element in bad.items()
            if (element[1] or self._infs) and output not in habits.harmless_outputs
        }
        if not wanted or (habits.breakpoint and not habits.breakpoint.enabled):
            return {}
        if not self._has_reported:
            return wanted
        # Until this function has been reported, an inf in its arguments may well be a mask.
        counts_inf = self._infs or habits.breakpoint is not None
        spoilt = {i for i, (_, is_nan) in bad_elements(arguments).items() if is_nan or counts_inf}
        return {} if spoilt - habits.harmless_inputs else wanted

    def show(self, found: Report | None, habits: Habits, arguments: Sequence[Any]) -> None:
        if found is None:
            return
        self._has_reported = True
        innocent = bad_elements(arguments) if found.origin.operation else ()
        habits.harmless_inputs = {i for i in innocent if i != found.carried_in}
        place = found.stop.place
        habits.breakpoint = current_session().breakpoints.at(
            place.filename, place.lineno, NAN_TRIGGER
        )
        show_finished(found.stop, NAN_TRIGGER)

    def settle(self, verdict: Verdict, call: Replayable, habits: Habits) -> None:
        """An output that holds a NaN by design would cost a replay at every call."""
        for finding in verdict.harmless:
            habits.harmless_outputs.add(finding.output)
        if names := [call.output_name(finding.output) for finding in verdict.harmless]:
            listed = ", ".join(names[:3]) + (", …" if names[3:] else "")
            warn(
                f"{call.name} only passes on a NaN or an inf, from an argument or a constant, in"
                f" {listed}. That is no longer checked; its other outputs are."
            )

    def _explain(
        self, launch: Launch, results: Sequence[Any], bad: Bad, habits: Habits, number: int
    ) -> Report | None:
        base = replace(
            stop_in_callers(results, launch.copies), context=(f"call {number} of {launch.name}",)
        )
        inputs = {launch.argument_name(i): array for i, array in enumerate(launch.given)}
        outputs = {output: (launch.output_name(output), results[output]) for output in bad}
        suspect = Suspect(
            launch.name, inputs, outputs, lambda: replace(_replayable(launch), results=results)
        )

        def tell(verdict: Verdict, call: Replayable) -> Report | None:
            if verdict.finding is None:
                self.settle(verdict, call, habits)
                return None
            # The variables take longer than the line, which may be enough.
            with progress.shown(_birthplace(verdict.finding)):
                return self._with_variables(launch, call, verdict.finding, base)

        return explain(
            suspect, bad, base, tell, self._infs, functools.partial(self._earlier, launch)
        )

    def _with_variables(
        self, launch: Launch, call: Replayable, finding: Finding, base: Stop
    ) -> Report:
        """The program's own trace has found the origin. A marked one adds lines and variables."""
        if finding.blamed is None:
            return report.of_finding(finding, call, base)

        def earlier(array: Any) -> tuple[Replayable, int] | None:
            return self._earlier(launch, array, {launch.traits: marked.program})

        finding.tape.hand_over()  # Two tapes might not fit into the device's memory.
        try:
            marked = replace(call, program=marked_program(launch, call.program))
            again = judge(marked, {finding.output: finding.index}, self._infs, earlier).finding
            if again and again.blamed and again.blamed.op.name == finding.blamed.op.name:
                return report.of_finding(again, marked, base)
            why = "a second trace of the function has another origin"
        except Exception as error:
            why = reason_for(error)
        return report.of_finding(finding, call, base, why)

    def _earlier(
        self, launch: Launch, array: Any, marked: Mapping[Traits, Program] = MappingProxyType({})
    ) -> tuple[Replayable, int] | None:
        """A call of the function that is being launched can use its marked trace."""
        calls = *self._halves, *self._made_inf
        for user in (launch, *(kept.launch for kept in calls)):
            array = user.original_of(array)
        for kept in calls:
            for position, result in enumerate(kept.results):
                if result() is array:
                    call = _replayable(kept.launch)
                    # An `io_callback` answered that call in its own way.
                    program = None if kept.launch.traits.has_io else marked.get(kept.launch.traits)
                    return replace(call, program=program or call.program), position
        return None

    def _forget_the_dead(self) -> None:
        for queue in (self._halves, self._made_inf):
            for kept in [k for k in queue if all(result() is None for result in k.results)]:
                queue.remove(kept)


def _birthplace(finding: Finding) -> str:
    line = finding.blamed and finding.blamed.op.site.line
    return printable(f"born at {os.path.basename(line.filename)}:{line.lineno}") if line else ""


def _weak(array: Any) -> Any:
    return weakref.ref(array) if hasattr(type(array), "__weakref__") else lambda: None
