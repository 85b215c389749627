"""What is known about a value, in a form small enough to send to the app."""

from dataclasses import dataclass

Path = tuple[str, ...]
"""Steps that join into an expression, such as ("self", ".layers", "[0]")."""

Index = tuple[int, ...]

PAGE = 100
"""How many children a node of the tree shows at a time."""


@dataclass(frozen=True)
class Spread:
    """The distribution of an array's finite values."""

    low: float
    high: float
    mean: float
    deviation: float
    zeros: int
    bins: tuple[int, ...]
    """Counts in equal steps from `low` to `high`; for a narrow range of integers, one each."""
    of_magnitudes: bool = False


@dataclass(frozen=True)
class Summary:
    """Totals over one array, or over all the arrays in a container."""

    arrays: int = 0
    elements: int = 0
    params: int = 0
    nan: int = 0
    inf: int = 0
    unread: int = 0
    """Arrays that the counts leave out, because their contents could not be had."""
    first_nan: Index | None = None
    first_inf: Index | None = None
    spread: Spread | None = None
    troubled: tuple[str, ...] = ()
    """The first few arrays in a container that hold a NaN or an inf."""


@dataclass(frozen=True)
class Row:
    """One line of a variable tree."""

    path: Path
    name: str
    type: str = ""
    kind: str = ""
    """The class of an NNX variable, such as Param."""
    text: str = ""
    """The value if it is short; else a length, or the reason that there is no value."""
    note: str = ""
    sharding: str = ""
    shape: Index | None = None
    """Set if the value is an array that can be read."""
    children: int = 0
    shown: int = 0
    """How many of the children follow this row."""
    is_more: bool = False
    """This row stands for the children of its parent that are not shown yet."""
    pending: bool = False
    summary: Summary | None = None

    @property
    def expression(self) -> str:
        return "".join(self.path)


@dataclass(frozen=True)
class Window:
    """A rectangle of an array seen as a table: the last axis across, all the others down."""

    top: int
    left: int
    cells: tuple[tuple[str, ...], ...]
    """Every digit that the dtype holds."""


def unravel(position: int, shape: Index) -> Index:
    index = []
    for length in reversed(shape):
        position, rest = divmod(position, length)
        index.append(rest)
    return tuple(reversed(index))


def table_axes(shape: Index) -> tuple[Index, Index]:
    """Split a shape into the axes that run down a table and the one that runs across."""
    return (shape, ()) if len(shape) < 2 else (shape[:-1], shape[-1:])
