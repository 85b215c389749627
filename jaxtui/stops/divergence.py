"""Where a function parts from its reference, as `jaxtui.find_divergence` reports it."""

from dataclasses import dataclass

from jaxtui.stops.comparison import Whereabouts
from jaxtui.stops.reports import ElementReport


@dataclass(frozen=True, repr=False)
class Divergence(ElementReport):
    """The first line at which a function parts from its reference, and why.

    Its `reason` starts with "different maths", "amplified rounding", "compiler", "different inputs"
    or "cannot tell". `index` is that of the element that differs most, and `chain` has the error
    along the program, from the last lines that agree to the output.
    """

    reference: Whereabouts | None = None
    """The other side's line."""
    suspects: tuple[Whereabouts, ...] = ()
    """Other lines that may hold the mistake, since the reference has no value to check them by."""

    def __repr__(self) -> str:
        against = []
        if theirs := self.reference:
            against = [f"against {theirs.title}", theirs.source and f"    {theirs.source}"]
        return self._text(self._coordinates(), [*against, self.description, self.hint])
