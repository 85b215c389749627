"""A mistake that stays finite, as `jaxtui.check` reports it."""

import os
from dataclasses import dataclass

from jaxtui.base.text import printable


@dataclass(frozen=True, repr=False)
class CheckFinding:
    """The line of a mistake, what is wrong there, and the usual fix."""

    filename: str
    lineno: int
    function: str
    source: str
    """The text of the line."""
    reason: str
    """Such as "key reused"."""
    description: str
    hint: str
    iterations: tuple[int, ...] = ()
    """Of the loops around it, outermost first."""

    def __repr__(self) -> str:
        where = f"{os.path.basename(self.filename)}:{self.lineno} in {self.function}"
        loops = ", ".join(f"iteration {number}" for number in self.iterations)
        heading = f"{where}: {self.reason}" + f" ({loops})" * bool(loops)
        lines = heading, f"    {self.source}", *self.description.split("\n"), self.hint
        return "\n".join(map(printable, lines))
