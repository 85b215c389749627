"""Calls a function for real, and writes down what it takes to replay that call."""

import contextlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jaxtui.jax_internals import hide_our_frames, interception
from jaxtui.jax_internals.eager_trace import Recorder
from jaxtui.jax_internals.programs import as_type
from jaxtui.link.log import warn
from jaxtui.replay import progress
from jaxtui.replay.lines.marking import MarkingFailed, marking
from jaxtui.replay.nans.paths import arrays_by_path
from jaxtui.replay.running.call import Replayable
from jaxtui.replay.running.floats import as_array

Function = Callable[..., Any]


@dataclass(frozen=True)
class EagerRun:
    name: str
    result: Any
    inputs: Mapping[str, Any]
    outputs: Mapping[str, Any]
    """With the arrays that the call has put into its arguments."""
    trace: Recorder

    @property
    def output_arrays(self) -> list[Any]:
        return list(map(as_array, self.outputs.values()))

    def replayable(self) -> Replayable:
        program = self.trace.program(self.output_arrays)
        types = [program.types[slot] for slot in program.inputs]
        arguments = list(map(as_type, self.trace.arguments, types))
        names = list(self.inputs).__getitem__, list(self.outputs).__getitem__
        return Replayable(self.name, program, arguments, *names, self.output_arrays)


def run_eagerly(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> EagerRun:
    """Call the function once, for real."""
    hide_our_frames()
    named = _named_arguments(function, args, kwargs)
    inputs = dict(arrays_by_path(named))
    trace = Recorder(list(inputs.values()))
    progress.stage("running it")
    try:
        with interception.unwatched(), marking(is_repeated=True), trace.in_use():
            result = function(*args, **kwargs)
    except MarkingFailed as error:
        warn(f"not all lines of {name_of(function)} could be recorded ({error.__cause__}).")
    changed = {p: x for p, x in arrays_by_path(named) if inputs.get(p) is not x}
    outputs = dict(arrays_by_path({"result": result})) | changed
    return EagerRun(name_of(function), result, inputs, outputs, trace)


def _named_arguments(
    function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Mapping[str, Any]:
    with contextlib.suppress(TypeError, ValueError):
        return inspect.signature(function).bind(*args, **kwargs).arguments
    return {"args": args, **kwargs}


def name_of(function: Function) -> str:
    return str(getattr(function, "__name__", type(function).__name__))
