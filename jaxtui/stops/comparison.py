"""Where two computations part: as a stop shows it, and as `jaxtui.find_divergence` reports it."""

import os
from dataclasses import dataclass

from jaxtui.base.text import printable


@dataclass(frozen=True)
class Whereabouts:
    """The line of one side at which a value was made."""

    filename: str = ""
    lineno: int = 0
    function: str = ""
    source: str = ""
    """The text of the line."""
    module: str = ""
    iterations: tuple[int, ...] = ()
    backward: bool = False
    operation: str = ""

    @property
    def place(self) -> str:
        return printable(f"{os.path.basename(self.filename)}:{self.lineno}")

    @property
    def coordinates(self) -> tuple[str, ...]:
        return (
            *["backward pass"] * self.backward,
            *(f"iteration {number}" for number in self.iterations),
            *([f"module {printable(self.module)}"] if self.module else []),
        )

    @property
    def title(self) -> str:
        more = f" ({', '.join(self.coordinates)})" if self.coordinates else ""
        return f"{self.place} in {printable(self.function)}{more}"


@dataclass(frozen=True)
class ErrorPoint:
    """One run of one line on the curve of the error. Both figures are relative to the value."""

    where: Whereabouts
    error: float | None
    """None if the reference has no value that can be held against this one."""
    allowed: float
    position: int | None = None
    """In the stop's recording."""


@dataclass(frozen=True)
class Comparison:
    """What a stop at a divergence has beside its frames."""

    ours: Whereabouts | None
    theirs: Whereabouts | None
    reference: str
    """The other side's name."""
    curve: tuple[ErrorPoint, ...] = ()
    blamed: int | None = None
    """The stop's own point on the curve."""


@dataclass(frozen=True, repr=False)
class Divergence:
    """The first line at which a function parts from its reference, and why."""

    filename: str
    lineno: int
    function: str
    source: str
    """The text of the line."""
    reason: str
    """It starts with "different maths", "amplified rounding", "compiler", "different inputs" or
    "cannot tell"."""
    description: str
    operation: str | None = None
    argument: str | None = None
    """The path of an input or a weight that differs already."""
    index: tuple[int, ...] = ()
    """Of the element that differs most."""
    backward: bool = False
    iterations: tuple[int, ...] = ()
    lane: int | None = None
    device: int | None = None
    module: str = ""
    hint: str = ""
    chain: tuple[str, ...] = ()
    """The error along the program, from the last lines that agree to the output."""
    reference: Whereabouts | None = None
    """The other side's line."""
    suspects: tuple[Whereabouts, ...] = ()
    """Other lines that may hold the mistake, since the reference has no value to check them by."""

    def __repr__(self) -> str:
        where = Whereabouts(
            self.filename, self.lineno, self.function, "", "", self.iterations, self.backward
        )
        named = [("lane", self.lane), ("device", self.device), ("module", self.module or None)]
        coordinates = [*where.coordinates, *(f"{w} {x}" for w, x in named if x is not None)]
        more = f" ({', '.join(coordinates)})" if coordinates else ""
        lines = [f"{where.place} in {self.function}: {self.reason}{more}"]
        lines += [f"    {self.source}"] * bool(self.source)
        if theirs := self.reference:
            lines += [f"against {theirs.title}", *[f"    {theirs.source}"] * bool(theirs.source)]
        return "\n".join(printable(x) for x in [*lines, self.description, self.hint] if x)
