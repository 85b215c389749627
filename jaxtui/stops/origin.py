"""Where a NaN was born, as `jaxtui.find_nan` reports it."""

import os
from dataclasses import dataclass

from jaxtui.base.text import printable


@dataclass(frozen=True, repr=False)
class NanOrigin:
    """The line, the operation and the element at which a NaN was born."""

    filename: str
    lineno: int
    function: str
    source: str
    """The text of the line."""
    reason: str
    """Such as "NaN from div"."""
    description: str
    """The operation with the offending elements, such as "0 / 0 → NaN (float32) at [2]"."""
    operation: str | None = None
    """The primitive's name. None if the NaN came with an argument, or a replay did not find it."""
    argument: str | None = None
    """The path of the argument that brought it."""
    index: tuple[int, ...] = ()
    """In the operation's result, or in the argument."""
    backward: bool = False
    iterations: tuple[int, ...] = ()
    """Of the loops around it, outermost first."""
    lane: int | None = None
    device: int | None = None
    module: str = ""
    hint: str = ""
    """The usual cause and its fix, if it is a well-known one."""
    chain: tuple[str, ...] = ()
    """From the birth to the output."""

    def __repr__(self) -> str:
        numbers = [*(("iteration", n) for n in self.iterations), ("lane", self.lane)]
        numbers += [("device", self.device)]
        coordinates = [
            *(["backward pass"] if self.backward else []),
            *(f"{word} {number}" for word, number in numbers if number is not None),
            *([f"module {self.module}"] if self.module else []),
        ]
        where = f"{os.path.basename(self.filename)}:{self.lineno} in {self.function}"
        lines = [
            f"{where}: {self.reason}" + (f" ({', '.join(coordinates)})" if coordinates else ""),
            f"    {self.source}" if self.source else "",
            self.description,
            self.hint,
            *(f"  {line}" for line in self.chain),
        ]
        return "\n".join(printable(line) for line in lines if line)
