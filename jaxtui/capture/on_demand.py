"""Loads our own capture, and JAX with it, only when a step or a hook first needs it."""

from types import FrameType
from typing import Any

from jaxtui.engine.triggers import Trigger
from jaxtui.jax_internals.needs import Part, works


def break_in(frame: FrameType, trigger: Trigger, shown: dict[str, Any] | None) -> None:
    if works(Part.PROBES):
        from jaxtui.capture.breakpoint import break_with

        break_with(frame, trigger, shown)
