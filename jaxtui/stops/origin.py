"""Where a NaN was born, as `jaxtui.find_nan` reports it."""

from dataclasses import dataclass

from jaxtui.stops.reports import ElementReport


@dataclass(frozen=True, repr=False)
class NanOrigin(ElementReport):
    """The line, the operation and the element at which a NaN was born.

    Its `description` has the offending elements, such as "0 / 0 → NaN (float32) at [2]", and its
    `chain` leads from the birth to the output.
    """

    def __repr__(self) -> str:
        chain = (f"  {line}" for line in self.chain)
        return self._text(self._coordinates(), [self.description, self.hint, *chain])
