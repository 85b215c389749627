"""Marks the calls of JAX's own breakpoint that one thread traces. They may be hit on any other."""

from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from jaxtui.base.per_thread import PerThread
from jaxtui.jax_internals.hooks.registry import patch
from jaxtui.jax_internals.stack.callback import DebuggerFrame

_MARK = "muted by jaxtui"
_is_muting = PerThread(False)


def muting() -> AbstractContextManager[None]:
    _marking.install()
    return _is_muting.set_to(True)


def is_muted(frames: list[DebuggerFrame]) -> bool:
    return any(frame.code_context is _MARK for frame in frames)


@patch("jax._src.debugger.core:DebuggerFrame.from_frameinfo")
def _marking(describe: Any) -> Any:
    def from_frameinfo(info: Any) -> Any:
        frame = describe(info)
        return replace(frame, code_context=_MARK) if _is_muting.value else frame

    return staticmethod(from_frameinfo)
