"""A mistake that stays finite, as `jaxtui.check` reports it."""

from dataclasses import dataclass

from jaxtui.stops.reports import LineReport


@dataclass(frozen=True, repr=False)
class CheckFinding(LineReport):
    """The line of a mistake, what is wrong there, and the usual fix."""

    hint: str
    iterations: tuple[int, ...] = ()
    """Of the loops around it, outermost first."""

    def __repr__(self) -> str:
        loops = (f"iteration {number}" for number in self.iterations)
        return self._text(loops, [*self.description.split("\n"), self.hint])
