"""How the layers beneath `capture` ask it for a hit. It imports no JAX."""

from collections.abc import Callable
from types import FrameType
from typing import Any

from jaxtui.engine.triggers import Trigger

BreakIn = Callable[[FrameType, Trigger, dict[str, Any] | None], None]
"""Makes a hit in a frame that is running, with more variables to show."""
