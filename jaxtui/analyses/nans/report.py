"""Makes the stop, and the origin, that tell of a finding."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxtui.analyses.nans import causes, wording
from jaxtui.analyses.nans.blame import Finding
from jaxtui.analyses.nans.lane import lanes_of
from jaxtui.analyses.nans.search import Link
from jaxtui.inspection.variables.paths import arrays_by_path
from jaxtui.replay.call import Replayable
from jaxtui.replay.op_stop import stop_at, with_variables
from jaxtui.replay.recording.marks import lines_of, module_of
from jaxtui.stops.origin import NanOrigin
from jaxtui.stops.stop import Stop, StopKind
from jaxtui.stops.summary import Index


@dataclass(frozen=True, eq=False)
class Report:
    """What a search has found, for the user and for `find_nan`."""

    stop: Stop
    origin: NanOrigin
    carried_in: int | None = None
    """The argument that brought it from an earlier call."""


def of_finding(finding: Finding, call: Replayable, base: Stop, why_unmarked: str = "") -> Report:
    """`base` is the stop at the place of the call."""

    def line_of(link: Link) -> tuple[str, int]:
        known = lines_of(link.op.site, call.program)
        place = known[-1] if known else link.op.site.line or base.place
        return place.filename, place.lineno

    chain = [*_source_of(finding), *wording.chain(finding.links, line_of)]
    output = f"{call.output_name(finding.output)} of {call.name}{wording.at(finding.index)}"
    base = replace(base, kind=StopKind.FINDING, why=(*chain, f"It is returned in {output}."))
    link = finding.blamed
    if link is None:
        return _of_argument(finding, base)
    why = why_unmarked if finding.call is call else "its call has returned"
    lanes = functools.partial(lanes_of, finding.links, link)
    stop = stop_at(link, finding.call, base, lanes, finding.tape.hand_over(), why)
    description, hint = _description(finding, link), causes.hint(link, finding.links)
    module = module_of(link.op.site)
    context = (*base.context, *([f"module {module}"] if module else []))
    told = f"{description} This is {', '.join(context)}." if context else description
    if finding.call is not call:
        told = f"{description} It was made in an earlier call of {finding.call.name}, and the"
        told += f" callers' frames are at {', '.join(base.context) or call.name}."
    stop = replace(
        stop,
        reason=_reason(finding, link),
        backward=finding.is_backward,
        context=context,
        notices=tuple(filter(None, [told, hint, *stop.notices])),
    )
    origin = _origin(stop, description, operation=link.op.name, index=link.index, hint=hint)
    return Report(stop, replace(origin, module=module), finding.carried_in)


def of_no_finding(
    name: str,
    inputs: Mapping[str, Any],
    outputs: Mapping[str, Any],
    word: str,
    why: str,
    base: Stop,
) -> Report:
    """The outputs are bad, and a replay could not tell why."""
    description = f"{why} Its bad outputs are in `bad_outputs`, and its inputs in `call_inputs`."
    stop = replace(
        with_variables(base, {"call_inputs": dict(inputs), "bad_outputs": dict(outputs)}),
        kind=StopKind.FINDING,
        reason=f"{word} in {next(iter(outputs))} of {name}",
        culprit="bad_outputs",
        notices=(description,),
        why=(why,),
    )
    return Report(stop, _origin(stop, why))


def _of_argument(finding: Finding, base: Stop) -> Report:
    element, call = finding.trail.argument, finding.call
    if element is None:
        why = "It is a constant, or comes from code that a replay cannot see, such as NumPy."
        stop = replace(base, reason=f"NaN in {call.output_name(finding.output)}", notices=(why,))
        return Report(stop, _origin(stop, why, finding.index))
    name, array = call.argument_name(element.operand), call.arguments[element.operand]
    word = wording.word_for(np.asarray(array)[element.index])
    description = f"The {word} came in with the argument {name} of {call.name}"
    description += f"{wording.at(element.index)}."
    paths = (path for path, one in arrays_by_path(base.place.variables) if one is array)
    if base.place.qualname != "<module>" and (path := next(paths, name)) != name:
        description += f" Here that is {path}."  # A library's wrapper may have renamed it.
    stop = replace(
        with_variables(base, {"bad_argument": array}),
        reason=f"{word} in argument {name}",
        culprit="bad_argument",
        notices=(description,),
    )
    return Report(stop, _origin(stop, description, argument=name, index=element.index))


def _source_of(finding: Finding) -> list[str]:
    if element := finding.trail.argument:
        name = finding.call.argument_name(element.operand)
        return [f"It comes in with {name} of {finding.call.name}{wording.at(element.index)}."]
    is_constant = finding.trail.end.endswith("constant")
    return ["It starts as a constant, or in an array that the function closes over."] * is_constant


def _reason(finding: Finding, link: Link) -> str:
    is_nan = any(one.is_nan for one in finding.links)
    if link.result is None:
        builtin = link.op.site.builtins[0].strip("_") if finding.trail.end != "constant" else ""
        return f"NaN from {builtin or 'a constant'}"
    if is_nan and not link.is_nan:
        return f"NaN from {link.op.name}, which made {wording.word_for(link.value)}"
    return f"{'NaN' if is_nan else 'inf'} from {link.op.name}"


def _description(finding: Finding, link: Link) -> str:
    # A gradient is made of other operations than its line shows, such as 0.5 / sqrt(x).
    is_slope = link.op.site.is_backward or (finding.is_backward and causes.is_slope(link))
    parts = [("In the gradient, " if is_slope else "") + wording.operation(link)]
    first_nan = next((one for one in finding.links if one.is_nan), link)
    if not link.is_nan and first_nan is not link:
        parts.append(f"later {wording.operation(first_nan)}")
    if element := finding.trail.argument:
        name = finding.call.argument_name(element.operand)
        word = wording.word_for(np.asarray(finding.call.arguments[element.operand])[element.index])
        parts.append(f"the {word} came in with the argument {name}{wording.at(element.index)}")
    if finding.trail.end == "whole":
        reason = "rounds differently one step at a time" if link.op.bodies else "cannot be entered"
        parts.append(f"{link.op.name} {reason}, so it is blamed as a whole")
    return "; ".join(parts) + "."


def _origin(stop: Stop, description: str, index: Index = (), **more: Any) -> NanOrigin:
    place = stop.place
    source = (place.source.line(place.lineno) or "").strip()
    return NanOrigin(
        place.filename, place.lineno, place.function, source, stop.reason, description,
        index=tuple(map(int, index)), backward=stop.backward, iterations=stop.iterations,
        lane=stop.lane, device=stop.device.number, chain=stop.why, **more,
    )  # fmt: skip
