"""A stop: the frames of a paused program, and why it paused."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from jaxtui.values.source import Source
from jaxtui.values.text import printable

AS_TRACED = "as traced"


@dataclass(frozen=True, eq=False)
class Frame:
    filename: str
    lineno: int
    qualname: str
    locals: Mapping[str, Any] = field(repr=False)
    globals: Mapping[str, Any] = field(repr=False)
    source: Source = field(repr=False)
    span: tuple[int, int] | None = None
    """The first and last line of the function, if its source is known."""
    library: bool = False
    note: str = ""
    """What the frame's values are instead, if they are not those of this stop."""
    notes: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The same, for single variables."""

    @property
    def function(self) -> str:
        return self.qualname.rpartition(".")[2]

    @property
    def place(self) -> str:
        return printable(f"{os.path.basename(self.filename)}:{self.lineno}")

    @property
    def variables(self) -> dict[str, Any]:
        """The locals worth listing: a module's imports and definitions are not."""
        if self.qualname != "<module>":
            return {name: value for name, value in self.locals.items() if name != "__class__"}
        return {
            name: value
            for name, value in self.locals.items()
            if not str(name).startswith("__") and not is_definition(value)
        }

    def note_on(self, name: str) -> str:
        return self.notes.get(name, self.note)


@dataclass(frozen=True, eq=False)
class Stop:
    frames: tuple[Frame, ...]
    """Innermost first."""
    hit: int | None = None
    """How many times the condition has held, this time included."""
    name: str | None = None
    reason: str = ""
    culprit: str | None = None
    """The variable that met the condition."""
    notices: tuple[str, ...] = ()
    caller_ran_on: bool = False
    """The thread that launched this computation did not wait, so globals may be from later."""

    @property
    def opening_index(self) -> int:
        """The first frame that has variables, so that a bare `lambda` is passed over."""
        return next((i for i, frame in enumerate(self.frames) if frame.variables), 0)

    @property
    def locals(self) -> Mapping[str, Any]:
        return self.frames[self.opening_index].locals

    @property
    def cause(self) -> str:
        return printable(": ".join(filter(None, [self.name, self.reason])))

    @property
    def coordinates(self) -> tuple[str, ...]:
        return () if self.hit is None else (f"hit {self.hit}",)

    @property
    def header(self) -> str:
        """One line that scripts may parse; its form is fixed."""
        frame = self.frames[0]
        cause = f": {self.cause}" if self.cause else ""
        coordinates = f" ({', '.join(self.coordinates)})" if self.coordinates else ""
        return f"Stopped at {frame.place} in {printable(frame.function)}{cause}{coordinates}"


def is_definition(value: object) -> bool:
    """Whether this is a module, a class or a function, also one that `jit` has wrapped."""
    kind = type(value)
    if issubclass(kind, ModuleType | type | FunctionType | BuiltinFunctionType):
        return True
    return callable(value) and "__wrapped__" in own_attributes(value)


def own_attributes(value: object) -> dict[str, Any]:
    """Return `vars(value)` without running the object's `__getattr__`."""
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except Exception:
        return {}
    return attributes if isinstance(attributes, dict) else {}
