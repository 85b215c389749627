"""The frames of a stop at an eager operation, which has long returned when its NaN does harm."""

import functools
import itertools
import sys
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from weakref import ref

import jax
import numpy as np

from jaxtui.analyses.nans.lineage import KeptCall
from jaxtui.base.live_frames import locals_of
from jaxtui.base.package import PACKAGE_FOLDER
from jaxtui.capture.stack.callers import TRACED, bare_frame, first_own
from jaxtui.capture.stack.frames import running_frame
from jaxtui.inspection.variables.mapper import ArrayMapper
from jaxtui.inspection.variables.structure import is_held_by_reference
from jaxtui.jax_internals import arrays
from jaxtui.jax_internals.ir.sites import Site
from jaxtui.jax_internals.stack.callback import is_hidden, visible_frames
from jaxtui.stops.arrays import HostCopy, Missing
from jaxtui.stops.source import is_library
from jaxtui.stops.stop import Frame, Stop

_MAX_LINES = 8
_LAUNCHER = f"{PACKAGE_FOLDER}/cli/launch.py"
_with_frames: dict[tuple[str, int], deque["ref[KeptCall]"]] = {}


def keep_frames(birth: KeptCall) -> None:
    """Frames hold on to a model's arrays, so only a line's first and latest birth have theirs."""
    if jax.config.values["jax_check_tracer_leaks"]:
        return
    own = [f for f in visible_frames(sys._getframe(), True) if not is_library(f.f_code.co_filename)]
    if not own:
        return
    birth.frames = [running_frame(frame, locals_of(frame)) for frame in own]
    line = birth.frames[0].filename, birth.frames[0].lineno
    alive = [held for held in _with_frames.pop(line, ()) if held()]
    _with_frames[line], dropped = deque([*alive[:1], ref(birth)]), alive[1:]
    if len(_with_frames) > _MAX_LINES:
        dropped += _with_frames.pop(next(iter(_with_frames)))
    for held in dropped:
        if call := held():
            call.frames = ()


def stop_around(kept: KeptCall, site: Site, base: Stop) -> Stop:
    """The stack of the operation. A frame that was not kept may still be at the same line."""
    known = [*map(_as_kept, kept.frames), *base.frames]
    places = itertools.takewhile(lambda place: place.filename != _LAUNCHER, site.places)
    frames, has_values = [], []
    for place in (place for place in places if not is_hidden(place.filename)):
        here = place.filename, place.lineno, place.qualname
        found = next((f for f in known if (f.filename, f.lineno, f.qualname) == here), None)
        if found and found in base.frames:
            found = replace(found, note="as it is now")
        frames.append(found or bare_frame(place))
        has_values.append(found is not None)
    if not frames:
        return base
    top = first_own(frames)
    lost = ("This eager function has returned, and its variables were not kept.",)
    return replace(base, frames=tuple(frames), top=top, notices=() if has_values[top] else lost)


def _as_kept(frame: Frame) -> Frame:
    variables, notes = dict(frame.locals), {}
    for name, value in frame.variables.items():
        stacked: list[bool] = []
        variables[name] = ArrayMapper(functools.partial(_untraced, stacked=stacked))(value)
        if any(stacked):
            notes[name] = "all lanes"
        elif is_held_by_reference(value):
            notes[name] = "it may have been changed in place since"
    return replace(frame, locals=variables, notes=notes)


def _untraced(array: Any, stacked: list[bool]) -> Any:
    """The primal of an eager differentiation, with the lanes of an eager `vmap` in front."""
    axes: Sequence[int] = ()
    while arrays.is_tracer(array):
        inner, taken = arrays.beneath_vmap(array)
        axes, inner = (*taken, *axes), getattr(inner, "primal", inner)
        if inner is array:
            return arrays.untraced(array, TRACED)
        array = inner
    if not axes or isinstance(contents := arrays.read(array), Missing):
        return array
    stacked.append(True)
    for done, axis in enumerate(axes):
        contents = np.moveaxis(contents, done + axis, done)
    return contents.view(HostCopy)
