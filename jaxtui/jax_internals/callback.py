"""Looks around from inside the callback of `jax.debug.breakpoint`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

import jax
import numpy as np
from jax._src import traceback_util
from jax._src.debugger import core as debugger_core
from jax._src.debugger.cli_debugger import CliDebugger as CliDebugger
from jax._src.debugger.core import DebuggerFrame as DebuggerFrame

from jaxtui.values.arrays import HostCopy


@dataclass(frozen=True)
class Origin:
    """How control got to a callback."""

    compiled: bool
    """XLA called it."""
    caller: FrameType | None
    """The frame on this thread that waits for it. XLA's own threads have none."""


@dataclass(frozen=True)
class BreakpointCall:
    origin: Origin
    frames: list[DebuggerFrame]
    carries_values: list[bool]
    """For each frame, whether it held tracers, whose values came with this call."""
    eager_frame: FrameType | None
    """The frame that called `breakpoint`, if that call is still running."""


def stack_from(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_hidden(filename: str) -> bool:
    """Whether JAX leaves this file out of tracebacks."""
    return not traceback_util.include_filename(filename)


def inspect_breakpoint_call(frames: list[DebuggerFrame]) -> BreakpointCall:
    """Recover from JAX's own stack frames what it does not hand to a backend."""
    stack = list(stack_from(sys._getframe()))
    callback = _jax_frame(stack, "_breakpoint_callback")
    structure = callback.f_locals["frames_tree"] if callback else None
    if callback is None or structure is None:
        return BreakpointCall(Origin(False, None), frames, [False] * len(frames), None)
    origin = find_origin(callback)
    if origin.compiled and structure.num_leaves and (entry := _jax_frame(stack, "_callback")):
        # JAX passes on a `device_put` of these, which may wait for the thread that we are pausing.
        # Any `token=` comes first.
        arguments = entry.f_locals["flat_args"][-structure.num_leaves :]
        frames = jax.tree.unflatten(structure, [host_copy(argument) for argument in arguments])
    call = _jax_frame(stack, "breakpoint")
    is_eager = call is not None and call.f_locals.get("frames_tree") is structure
    return BreakpointCall(
        origin,
        frames,
        [child.num_leaves > 0 for child in structure.children()],
        call.f_back if call and is_eager else None,
    )


def find_origin(frame: FrameType) -> Origin:
    entry = _jax_frame(list(stack_from(frame)), "_wrapped_callback")
    return Origin(entry is not None, (entry or frame).f_back)


def host_copy(argument: Any) -> HostCopy:
    array = np.asarray(argument)
    # On CPU a callback owns its arguments. Elsewhere their memory may be lent for the call only.
    return (array if array.flags.owndata else array.copy()).view(HostCopy)


@contextmanager
def debugger_lock_released() -> Iterator[None]:
    """Let go of the lock that JAX holds around a backend.

    An expression at the prompt may call code that has a breakpoint, and would wait for it for ever.
    """
    lock = debugger_core.debug_lock
    if not lock.locked():
        yield
        return
    lock.release()
    try:
        yield
    finally:
        lock.acquire()


def _jax_frame(stack: list[FrameType], function: str) -> FrameType | None:
    for frame in stack:
        module = frame.f_globals.get("__name__") or ""
        if frame.f_code.co_name == function and module.startswith("jax._src."):
            return frame
    return None
