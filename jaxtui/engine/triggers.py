"""When a breakpoint is to stop, as its call or its spec says. It imports no JAX."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from jaxtui.base.text import error_text
from jaxtui.engine.expressions import compile_expression
from jaxtui.stops.stop import Frame


class ConditionError(ValueError):
    """A condition cannot be tested. The message says why."""


@dataclass(frozen=True)
class Condition:
    """A condition in words: "nan", "inf" or "nonfinite", or a Python expression over a frame."""

    text: str

    @property
    def is_trouble_word(self) -> bool:
        return self.text in ("nan", "inf", "nonfinite")

    def check_syntax(self) -> None:
        try:
            compile_expression(self.text)
        except (SyntaxError, ValueError) as error:
            raise ConditionError(
                f"The condition `{self.text}` is not a Python expression ({error_text(error)})."
            ) from None

    def first_variable(self, frame: Frame) -> str | None:
        return next((n for n in compile_expression(self.text).co_names if n in frame.locals), None)


@dataclass(frozen=True)
class Trigger:
    """What makes a hit of a breakpoint a stop. It comes along with each hit."""

    when: Any = True
    """For the host to test: a `Condition`, a boolean, or what the user has passed in error."""
    name: str | None = None
    ignore: int = 0
    every: int = 1
    tested: Condition | None = None
    """The condition that the device has tested already, if it was given in words."""
    on_device: str = ""
    """What the list of breakpoints says of that test."""
    kind: Literal["breakpoint", "return", "finding", "step"] = "breakpoint"
    line: int | None = None
    """The one that the breakpoint goes by, if it stops on several, as a function's returns do."""
    problems: tuple[str, ...] = ()
    """What is wrong with the call's keywords. It is said at a stop, once."""
    jdb_keywords: Mapping[str, Any] | None = None
    """Set if the call asks for jdb's voice."""


STEP = Trigger(kind="step")
"""For a stop that belongs to no breakpoint."""


def as_condition(when: Any) -> Any:
    """A string becomes a `Condition`. Whatever else the user has passed stays as it is."""
    return Condition(when.strip()) if isinstance(when, str) else when
