"""Where a function parts from its reference, as `jaxtui.find_divergence` reports it."""

from dataclasses import dataclass

from jaxtui.base.text import printable
from jaxtui.stops.comparison import Whereabouts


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
