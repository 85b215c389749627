"""Makes the stop, and the origin, that tell of a finding."""

import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxtui.capture.sources import globals_of, source_of
from jaxtui.jax_internals import arrays
from jaxtui.jax_internals.callback import is_hidden
from jaxtui.jax_internals.sites import Place, is_jax_file
from jaxtui.replay import causes, wording
from jaxtui.replay.blame import Finding, Replayable
from jaxtui.replay.marks import Line, module_of, tags_of
from jaxtui.replay.nan_lane import lane_of
from jaxtui.replay.paths import arrays_by_path
from jaxtui.replay.recorder import Focus, device_of, record
from jaxtui.replay.search import Link
from jaxtui.values.arrays import HostCopy
from jaxtui.values.origin import NanOrigin
from jaxtui.values.source import is_library
from jaxtui.values.stop import Frame, Stop
from jaxtui.values.summary import Index

RESULT = "op_out"


@dataclass(frozen=True, eq=False)
class Report:
    stop: Stop
    origin: NanOrigin


def of_finding(finding: Finding, call: Replayable, base: Stop, why_unmarked: str = "") -> Report:
    """`base` is the stop at the place of the call."""
    lines = {
        probe.tag: probe.frame
        for op in call.program.all_ops()
        if isinstance(probe := op.params.get("probe"), Line)
    }

    def line_of(link: Link) -> tuple[str, int]:
        known = [lines[tag] for tag in tags_of(link.op.site) if tag in lines]
        place = known[-1] if known else link.op.site.line or base.place
        return place.filename, place.lineno

    chain = [*_source_of(finding), *wording.chain(finding.links, line_of)]
    output = f"{call.output_name(finding.output)} of {call.name}{wording.at(finding.index)}"
    base = replace(base, why=(*chain, f"It is returned in {output}."))
    link = finding.blamed
    if link is None:
        return _of_argument(finding, base)
    stop = _recorded_stop(finding, link, finding.call, base)
    if stop is None:
        why = why_unmarked or "the replay has no line for it"
        known = [lines[tag] for tag in reversed(tags_of(link.op.site)) if tag in lines]
        stop = _bare_stop(
            link, known, base, why if finding.call is call else "its call has returned"
        )
    description, hint = _description(finding, link), causes.hint(link, finding.links)
    module = module_of(link.op.site)
    context = (*base.context, *([f"module {module}"] if module else []))
    told = f"{description} This is {', '.join(context)}." if context else description
    if finding.call is not call:
        told = f"{description} It was made in an earlier call of {finding.call.name}, and the"
        told += f" callers' frames are at {', '.join(base.context) or call.name}."
    stop = replace(
        _with_variables(_with_library_frames(stop, link), _operands(link)),
        reason=_reason(finding, link),
        culprit=RESULT if link.result is not None else None,
        backward=finding.is_backward,
        iterations=link.iterations,
        context=context,
        notices=tuple(filter(None, [told, hint, *stop.notices])),
    )
    origin = _origin(stop, description, operation=link.op.name, index=link.index, hint=hint)
    return Report(stop, replace(origin, module=module))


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
        _with_variables(base, {"call_inputs": dict(inputs), "bad_outputs": dict(outputs)}),
        reason=f"{word} in {next(iter(outputs))} of {name}",
        culprit="bad_outputs",
        notices=(description,),
        why=(why,),
    )
    return Report(stop, _origin(stop, why))


def _of_argument(finding: Finding, base: Stop) -> Report:
    element, call = finding.trail.argument, finding.call
    if element is None:
        why = "No JAX operation made it: it is a constant, or comes from NumPy or Python."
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
        _with_variables(base, {"bad_argument": array}),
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


def _recorded_stop(finding: Finding, link: Link, call: Replayable, base: Stop) -> Stop | None:
    if not (tags := tags_of(link.op.site)):
        return None
    focus = Focus(tags[-1], link.iterations, device=link.machine.device or 0)
    recording = record(call.program, call.arguments, focus)
    position = recording.position_of(link.op.site, link.iterations)
    if position is None:
        return None
    stop = recording.timeline(base, position).moved_to(position)
    if stop.lanes is None:
        return stop
    lane = lane_of(finding.links, link, recording, position)
    if lane is None:
        return stop.in_lane(None)
    return replace(stop, lanes=replace(stop.lanes, matching=(lane,))).in_lane(lane)


def _bare_stop(link: Link, marked: Sequence[Frame], base: Stop, why: str) -> Stop:
    """With no recording, the marks or else the equation's traceback still give the frames."""
    places = [place for place in link.op.site.places if not is_hidden(place.filename)]
    places = list(itertools.dropwhile(lambda place: place != link.op.site.line, places))
    outer = [Place(frame.filename, frame.lineno, frame.qualname) for frame in base.frames]
    inside = list(itertools.takewhile(lambda place: place not in outer, places))
    return replace(
        base,
        frames=(*(marked or map(_bare_frame, inside)), *base.frames),
        top=0 if inside else base.top,
        device=device_of(link.machine) if link.machine.device is not None else base.device,
        notices=(f"The variables inside the call are not shown: {why}.",) if inside else (),
    )


def _with_library_frames(stop: Stop, link: Link) -> Stop:
    """Those between the user's line and the operation."""
    line, place = link.op.site.line, stop.place
    if stop.top or line is None or (line.filename, line.lineno) != (place.filename, place.lineno):
        return stop
    below = itertools.takewhile(lambda place: place != line, link.op.site.places)
    frames = tuple(_bare_frame(place) for place in below if _is_worth_a_frame(place))
    return _reframed(replace(stop, top=len(frames)), lambda old: (*frames, *old))


def _is_worth_a_frame(place: Place) -> bool:
    """Of JAX's own frames, only those of its NumPy and `nn` functions tell something."""
    folders = place.filename.split(os.sep)
    return not is_hidden(place.filename) or (
        is_jax_file(place.filename)
        and not {"numpy", "scipy", "nn"}.isdisjoint(folders[-3:])
        and place.qualname.isidentifier()
        and folders[-1] != "array_methods.py"
    )


def _with_variables(stop: Stop, variables: Mapping[str, Any]) -> Stop:
    def added(frames: Sequence[Frame]) -> Iterator[Frame]:
        for index, frame in enumerate(frames):
            if index == stop.top:
                notes = dict.fromkeys(variables, "all lanes") if stop.lanes else {}
                frame = replace(frame, locals={**frame.locals, **variables}, notes=notes)
            yield frame

    return _reframed(stop, added)


def _reframed(stop: Stop, change: Any) -> Stop:
    lanes = stop.lanes
    if lanes:
        frames_in = lanes.frames_in
        lanes = replace(lanes, frames_in=lambda lane: iter(change(tuple(frames_in(lane)))))
    return replace(stop, frames=tuple(change(stop.frames)), lanes=lanes)


def _operands(link: Link) -> dict[str, Any]:
    named = {f"op_in{i}": value for i, value in enumerate(link.operands)}
    named |= {} if link.result is None else {RESULT: link.result}
    return {
        name: value if arrays.is_key(value) else link.machine.local(value).view(HostCopy)
        for name, value in named.items()
    }


def _bare_frame(place: Place) -> Frame:
    filename = place.filename
    return Frame(
        filename, place.lineno, place.qualname, {}, globals_of(filename), source_of(filename),
        library=is_library(filename),
    )  # fmt: skip


def _origin(stop: Stop, description: str, index: Index = (), **more: Any) -> NanOrigin:
    place = stop.place
    source = (place.source.line(place.lineno) or "").strip()
    return NanOrigin(
        place.filename, place.lineno, place.function, source, stop.reason, description,
        index=tuple(map(int, index)), backward=stop.backward, iterations=stop.iterations,
        lane=stop.lane, device=stop.device.number, chain=stop.why, **more,
    )  # fmt: skip
