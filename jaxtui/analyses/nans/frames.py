"""The frames of a stop at a NaN: recorded ones if there are marks, with the operands added."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from jaxtui.analyses.nans.blame import Finding
from jaxtui.analyses.nans.lane import lane_of
from jaxtui.analyses.nans.search import Link
from jaxtui.capture.stack.sources import globals_of, source_of
from jaxtui.jax_internals import arrays
from jaxtui.jax_internals.ir.sites import SourceLine, is_jax_file
from jaxtui.jax_internals.stack.callback import is_hidden
from jaxtui.replay.recording.line_writer import device_of
from jaxtui.replay.recording.marks import tags_of
from jaxtui.replay.recording.recorder import Focus, record
from jaxtui.stops.arrays import HostCopy
from jaxtui.stops.source import is_library
from jaxtui.stops.stop import Frame, Stop

RESULT = "op_out"


def recorded_stop(finding: Finding, link: Link, base: Stop) -> Stop | None:
    if not (tags := tags_of(link.op.site)):
        return None
    focus = Focus(tags[-1], link.iterations, device=link.machine.device or 0)
    recording = record(finding.call, focus, finding.tape.hand_over())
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


def bare_stop(link: Link, marked: Sequence[Frame], base: Stop, why: str) -> Stop:
    """With no recording, the marks or else the equation's traceback still give the frames."""
    places = [place for place in link.op.site.places if not is_hidden(place.filename)]
    places = list(itertools.dropwhile(lambda place: place != link.op.site.line, places))
    outer = [SourceLine(frame.filename, frame.lineno, frame.qualname) for frame in base.frames]
    inside = list(itertools.takewhile(lambda place: place not in outer, places))
    return replace(
        base,
        frames=(*(marked or map(_bare_frame, inside)), *base.frames),
        top=0 if inside else base.top,
        device=device_of(link.machine) if link.machine.device is not None else base.device,
        notices=(f"The variables inside the call are not shown: {why}.",) if inside else (),
    )


def with_library_frames(stop: Stop, link: Link) -> Stop:
    """Those between the user's line and the operation."""
    line, place = link.op.site.line, stop.place
    if stop.top or line is None or (line.filename, line.lineno) != (place.filename, place.lineno):
        return stop
    below = itertools.takewhile(lambda place: place != line, link.op.site.places)
    frames = tuple(_bare_frame(place) for place in below if _is_worth_a_frame(place))
    return _reframed(replace(stop, top=len(frames)), lambda old: (*frames, *old))


def _is_worth_a_frame(place: SourceLine) -> bool:
    """Of JAX's own frames, only those of its NumPy and `nn` functions tell something."""
    folders = place.filename.split(os.sep)
    return not is_hidden(place.filename) or (
        is_jax_file(place.filename)
        and not {"numpy", "scipy", "nn"}.isdisjoint(folders[-3:])
        and place.qualname.isidentifier()
        and folders[-1] != "array_methods.py"
    )


def with_variables(stop: Stop, variables: Mapping[str, Any]) -> Stop:
    def added(frames: Sequence[Frame]) -> Iterator[Frame]:
        for index, frame in enumerate(frames):
            if index == stop.top:
                notes = dict.fromkeys(variables, "all lanes") if stop.lanes else {}
                frame = replace(
                    frame, locals={**frame.locals, **variables}, notes={**frame.notes, **notes}
                )
            yield frame

    return _reframed(stop, added)


def _reframed(stop: Stop, change: Callable[[Sequence[Frame]], Iterable[Frame]]) -> Stop:
    lanes = stop.lanes
    if lanes:
        frames_in = lanes.frames_in
        lanes = replace(lanes, frames_in=lambda lane: iter(change(tuple(frames_in(lane)))))
    return replace(stop, frames=tuple(change(stop.frames)), lanes=lanes)


def operands(link: Link) -> dict[str, Any]:
    named = {f"op_in{i}": value for i, value in enumerate(link.operands)}
    named |= {} if link.result is None else {RESULT: link.result}
    return {
        name: value if arrays.is_key(value) else link.machine.local(value).view(HostCopy)
        for name, value in named.items()
    }


def _bare_frame(place: SourceLine) -> Frame:
    filename = place.filename
    return Frame(
        filename, place.lineno, place.qualname, {}, globals_of(filename), source_of(filename),
        library=is_library(filename),
    )  # fmt: skip
