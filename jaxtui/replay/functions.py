"""`find_nan`, `stop_on_nan` and `record`: the replay of one function, jitted or not."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax

from jaxtui.capture.callers import stop_in_callers
from jaxtui.capture.stepping import show_finished
from jaxtui.engine.triggers import STEP
from jaxtui.engine.variables.mapper import ArrayMapper
from jaxtui.jax_internals import interception, tracing
from jaxtui.jax_internals.cache_keys import traced_apart
from jaxtui.jax_internals.eager_trace import is_recorded
from jaxtui.jax_internals.old_pmap import is_old_pmap
from jaxtui.jax_internals.probe import bind_probe
from jaxtui.jax_internals.programs import Unreplayable
from jaxtui.link.log import warn_once
from jaxtui.replay import guard, progress
from jaxtui.replay.eager_run import EagerRun, Function, name_of, run_eagerly
from jaxtui.replay.lines import recorder
from jaxtui.replay.lines.marks import Guarded
from jaxtui.replay.nans import report
from jaxtui.replay.nans.blame import Verdict
from jaxtui.replay.nans.checks import Bad, bad_elements
from jaxtui.replay.nans.explain import Suspect, explain
from jaxtui.replay.nans.hunter import Habits, Hunter
from jaxtui.replay.nans.report import Report
from jaxtui.replay.running.attempt import reason_for, replaying
from jaxtui.replay.running.call import Replayable
from jaxtui.session import breakpoints_ignored, faults_reported, is_ignored
from jaxtui.values.origin import NanOrigin
from jaxtui.values.stop import Stop


def find_nan(
    function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> NanOrigin | None:
    _check(function, "find_nan")
    if tracing.is_transformed():
        raise TypeError("find_nan needs real arrays. Call it outside jit, vmap and grad.")
    # A training step updates its modules, and must not fill the caller's with NaN.
    args, kwargs = ArrayMapper(lambda array: array, copies_all=True)((tuple(args), dict(kwargs)))
    with progress.shown(f"looking for a NaN in {name_of(function)}"):
        with breakpoints_ignored():
            run = run_eagerly(function, args, kwargs)
        bad = {i: element for i, element in bad_elements(run.output_arrays).items() if element[1]}
        found = _explain(run, bad, stop_in_callers()) if bad else None
    return found.origin if found else None


def stop_on_nan(function: Function) -> Function:
    _check(function, "stop_on_nan")
    hunter, habits = Hunter(infs=False), Habits()
    is_jitted = hasattr(function, "lower") and not is_old_pmap(function)
    guard.start()

    @functools.wraps(function, updated=())
    def guarded(*args: Any, **kwargs: Any) -> Any:
        if is_ignored() or is_recorded():
            return function(*args, **kwargs)
        if tracing.is_staging():
            bind_probe(Guarded(hunter), True, [])
            return function(*args, **kwargs)
        if is_jitted and not jax.config.values["jax_disable_jit"]:
            with guard.guarding(guard.Policy(hunter)), traced_apart("guard"):
                return function(*args, **kwargs)
        if tracing.is_transformed():
            warn_once(
                f"stop_on_nan cannot check {name_of(function)} under vmap or grad; wrap those."
            )
            return function(*args, **kwargs)
        run = run_eagerly(function, args, kwargs)
        with faults_reported(), interception.unwatched():
            _stop_if_bad(run, hunter, habits)
        return run.result

    return guarded


def record(function: Function) -> Function:
    _check(function, "record")

    @functools.wraps(function, updated=())
    def recorded(*args: Any, **kwargs: Any) -> Any:
        if is_ignored():
            return function(*args, **kwargs)
        if tracing.is_transformed():
            raise TypeError(
                "record needs real arrays. Put it around the outermost jit, vmap or grad."
            )
        with progress.shown(f"recording {name_of(function)}"):
            run = run_eagerly(function, args, kwargs)
            stop = _first_line(run)
        show_finished(stop, STEP)
        return run.result

    return recorded


def _explain(
    run: EagerRun, bad: Bad, base: Stop, settles: Callable[[Verdict], bool] = lambda verdict: False
) -> Report | None:
    """A NaN that is only passed on is reported too, unless that `settles` the matter."""

    def tell(verdict: Verdict, call: Replayable) -> Report | None:
        if verdict.finding:
            return report.of_finding(verdict.finding, call, base)
        if verdict.clean or settles(verdict):
            return None
        return report.of_finding(verdict.harmless[0], call, base)

    outputs = dict(enumerate(run.outputs.items()))
    return explain(Suspect(run.name, run.inputs, outputs, run.replayable), bad, base, tell)


def _stop_if_bad(run: EagerRun, hunter: Hunter, habits: Habits) -> None:
    def settles(verdict: Verdict) -> bool:
        is_seen = all(one.trail.links or one.trail.argument for one in verdict.harmless)
        if is_seen:
            hunter.settle(verdict, verdict.harmless[0].call, habits)
        return is_seen

    number, arguments = hunter.count(run.name), list(run.inputs.values())
    if bad := hunter.news(bad_elements(run.output_arrays), arguments, habits):
        base = replace(
            stop_in_callers(run.output_arrays), context=(f"call {number} of {run.name}",)
        )
        with progress.shown(f"NaN in {run.name}"):
            found = _explain(run, bad, base, settles)
        hunter.show(found, habits, arguments)


def _first_line(run: EagerRun) -> Stop:
    base = stop_in_callers(run.output_arrays)
    try:
        with replaying():
            recording = recorder.record(run.replayable(), recorder.Focus())
        if not recording.entries:
            raise Unreplayable("it is all library code")
    except Exception as error:
        notice = f"{run.name} has returned. It has no recording: {reason_for(error)}."
        return replace(base, notices=(notice,))
    return recording.timeline(base, 0).moved_to(0)


def _check(function: object, ours: str) -> None:
    if not callable(function):
        raise TypeError(f"{ours} takes a function, not {type(function).__name__}. Do not call it.")
