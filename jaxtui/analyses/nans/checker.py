"""Checks each call's outputs, and stops where a new NaN was born."""

import functools
import weakref
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax

from jaxtui.analyses.nans.blame import Finding
from jaxtui.analyses.nans.explain import Suspect, explain
from jaxtui.analyses.nans.outputs import Bad, bad_elements, word_for
from jaxtui.analyses.nans.report import Report
from jaxtui.base import progress
from jaxtui.base.log import warn
from jaxtui.capture.finished import show_finished
from jaxtui.capture.stack.callers import stop_in_callers
from jaxtui.engine.breakpoints import BREAKPOINTS, Breakpoint
from jaxtui.engine.triggers import Trigger
from jaxtui.jax_internals.hooks.launch import Launch, is_forward_half
from jaxtui.jax_internals.ir.nodes import Program
from jaxtui.replay.call import Replayable
from jaxtui.replay.call import replayable as _replayable

NAN_TRIGGER = Trigger(on_device="a NaN is born", kind="finding")


@dataclass
class CallHistory:
    """What the checker has learnt from one function's earlier calls, so as not to stop again."""

    harmless_outputs: set[int] = field(default_factory=set)
    harmless_inputs: set[int] = field(default_factory=set)
    """Their NaNs and infs were not what the last reported NaN was carried in by."""
    breakpoint: Breakpoint | None = None


@dataclass(frozen=True)
class _EarlierCall:
    launch: Launch
    results: Sequence["weakref.ref[Any]"]


class NanChecker:
    """Looks at each call's outputs, and has a NaN explained unless it has stopped for it before."""

    def __init__(self, infs: bool) -> None:
        self._infs = infs
        self._calls: Counter[str] = Counter()
        self._histories: weakref.WeakKeyDictionary[object, CallHistory] = (
            weakref.WeakKeyDictionary()
        )
        self._has_reported = False
        # A NaN may be made of the inf that the call before returned, or of a residual.
        self._made_inf: deque[_EarlierCall] = deque(maxlen=1)
        self._halves: deque[_EarlierCall] = deque(maxlen=64)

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
        kept = _EarlierCall(launch, [_weak(result) for result in results])
        if is_forward_half():
            self._halves.append(kept)
            return
        history = self._histories.setdefault(launch.facts, CallHistory())
        suspect = Suspect(
            launch.name,
            {launch.argument_name(i): array for i, array in enumerate(launch.given)},
            {output: (launch.output_name(output), results[output]) for output in bad},
            lambda: replace(_replayable(launch), results=results),
            launch,
            functools.partial(self._earlier, launch),
        )
        is_looked_into = self.look_into(suspect, number, bad, launch.given, results, history)
        if not (is_looked_into or all(is_nan for _, is_nan in bad.values())):
            self._made_inf.append(kept)

    def look_into(
        self,
        suspect: Suspect,
        number: int,
        bad: Bad,
        arguments: Sequence[Any],
        results: Sequence[Any],
        history: CallHistory,
    ) -> bool:
        """Stop if there is a reason to. Return whether that took a replay to tell."""
        if not (wanted := self._worth_a_replay(bad, arguments, history)):
            return False
        base = stop_in_callers(results, suspect.launch.copies if suspect.launch else ())
        base = replace(base, context=(f"call {number} of {suspect.name}",))
        with progress.shown(f"{word_for(wanted)} in {suspect.name}"):
            settle = functools.partial(_settle, suspect, history)
            found = explain(suspect, wanted, base, self._infs, settle)
        if found:
            self._show(found, history, arguments)
        return True

    def count(self, name: str) -> int:
        self._calls[name] += 1
        return self._calls[name] - 1

    def _worth_a_replay(self, bad: Bad, arguments: Sequence[Any], history: CallHistory) -> Bad:
        wanted = {
            output: element
            for output, element in bad.items()
            if (element[1] or self._infs) and output not in history.harmless_outputs
        }
        if not wanted or (history.breakpoint and not history.breakpoint.is_enabled):
            return {}
        if not self._has_reported:
            return wanted
        # Until this function has been reported, an inf in its arguments may well be a mask.
        counts_inf = self._infs or history.breakpoint is not None
        spoilt = {i for i, (_, is_nan) in bad_elements(arguments).items() if is_nan or counts_inf}
        return {} if spoilt - history.harmless_inputs else wanted

    def _show(self, found: Report, history: CallHistory, arguments: Sequence[Any]) -> None:
        self._has_reported = True
        innocent = bad_elements(arguments) if found.origin.operation else ()
        history.harmless_inputs = {i for i in innocent if i != found.carried_in}
        place = found.stop.place
        history.breakpoint = BREAKPOINTS.at(place.filename, place.lineno, NAN_TRIGGER)
        show_finished(found.stop, NAN_TRIGGER)

    def _earlier(
        self, launch: Launch, array: Any, program: Program
    ) -> tuple[Replayable, int] | None:
        calls = *self._halves, *self._made_inf
        for user in (launch, *(kept.launch for kept in calls)):
            array = user.original_of(array)
        for kept in calls:
            for position, result in enumerate(kept.results):
                if result() is array:
                    call = _replayable(kept.launch)
                    # An `io_callback` answered that call in its own way.
                    is_alike = kept.launch.facts is launch.facts and not launch.facts.has_io
                    return replace(call, program=program) if is_alike else call, position
        return None

    def _forget_the_dead(self) -> None:
        for queue in (self._halves, self._made_inf):
            for kept in [k for k in queue if all(result() is None for result in k.results)]:
                queue.remove(kept)


def _settle(suspect: Suspect, history: CallHistory, harmless: Sequence[Finding]) -> None:
    """An output that holds a NaN by design would cost a replay at every call."""
    history.harmless_outputs.update(finding.output for finding in harmless)
    if names := [suspect.outputs[finding.output][0] for finding in harmless]:
        listed = ", ".join(names[:3]) + (", …" if names[3:] else "")
        warn(
            f"{suspect.name} only passes on a NaN or an inf, from an argument or a constant, in"
            f" {listed}. That is no longer checked; its other outputs are."
        )


def _weak(array: Any) -> Any:
    return weakref.ref(array) if hasattr(type(array), "__weakref__") else lambda: None
