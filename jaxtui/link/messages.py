"""Everything that the program and the app say to each other.

`stop` numbers the stops, so that an answer about an earlier one is never shown as current.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from jaxtui.values.plane import Plane
from jaxtui.values.summary import Index, Layer, Lens, ModelRow, Path, Row, Summary
from jaxtui.values.text import Line


@dataclass(frozen=True)
class CommandInfo:
    name: str
    usage: str
    summary: str
    takes_arguments: bool


@dataclass(frozen=True)
class FrameInfo:
    function: str
    filename: str
    lineno: int
    library: bool
    note: str


@dataclass(frozen=True)
class Annotation:
    lineno: int
    row: Row
    certain: bool


@dataclass(frozen=True)
class TimelineView:
    position: int
    count: int
    depths: Sequence[int]
    """Of the moments, or of equal runs of them if there are many."""
    troubled: Sequence[bool]


@dataclass(frozen=True)
class Place:
    """The tree that a path belongs to."""

    stop: int
    frame: int
    in_model: bool = False


# The app's questions. Of most kinds only the latest is answered.


@dataclass(frozen=True)
class AskFrame:
    place: Place
    shown: Sequence[tuple[Path, int]]
    lens: Lens


@dataclass(frozen=True)
class AskModel:
    place: Place
    toggled: Sequence[Path]
    top: int
    height: int


@dataclass(frozen=True)
class AskLayers:
    place: Place


@dataclass(frozen=True)
class AskHistory:
    place: Place
    name: str
    width: int
    height: int


@dataclass(frozen=True)
class AskSummaries:
    place: Place
    paths: Sequence[Path]


@dataclass(frozen=True)
class AskCells:
    place: Place
    path: Path
    plane: Plane


@dataclass(frozen=True)
class AskTiles:
    place: Place
    path: Path
    plane: Plane
    block: tuple[int, int]
    as_picture: bool


@dataclass(frozen=True)
class AskFind:
    place: Place
    path: Path
    plane: Plane
    target: str
    """The "peak" of the plane; the array's "min" or "max"; or the next "trouble" after it."""


# From the program.


@dataclass(frozen=True)
class Paused:
    stop: int
    header: str
    cause: str
    coordinates: Sequence[str]
    frames: Sequence[FrameInfo]
    frame: int
    culprit: str | None
    notices: Sequence[str]
    commands: Sequence[CommandInfo]
    lanes: str
    """Which lanes met the condition, if there are lanes."""
    pair: Sequence[str]
    is_trouble: bool
    position: tuple[int, int]
    """This stop's number, and that of the one at which the program is paused."""
    extras: Sequence[str]
    """Which of "layers", "history" and "display" have something to show."""
    top: int = 0
    timeline: TimelineView | None = None
    can_step: bool = False
    has_why: bool = False


@dataclass(frozen=True)
class FrameView:
    """The answer to `AskFrame`."""

    place: Place
    rows: Sequence[Row]
    annotations: Sequence[Annotation]
    breakpoints: Sequence[int]
    source_id: int
    source_note: str
    source_lines: Sequence[str] | None
    """None if they were sent before, under the same id."""


@dataclass(frozen=True)
class ModelView:
    place: Place
    total: int
    top: int
    rows: Sequence[ModelRow]
    beside: Sequence[str]
    has_gradient: bool


@dataclass(frozen=True)
class LayersView:
    place: Place
    layers: Sequence[Layer]


@dataclass(frozen=True)
class HistoryView:
    place: Place
    names: Sequence[tuple[str, bool]]
    """Each watch, and whether it has met a NaN or an inf."""
    selected: str
    lines: Sequence[Line]


@dataclass(frozen=True)
class Summarized:
    place: Place
    path: Path
    summary: Summary


@dataclass(frozen=True)
class Cells:
    ask: AskCells
    cells: Sequence[Sequence[str]]
    """Every digit that the dtype holds."""


@dataclass(frozen=True)
class Tiles:
    ask: AskTiles
    channels: Sequence[Sequence[Sequence[float]]]


@dataclass(frozen=True)
class Found:
    ask: AskFind
    index: Index | None
    text: str


@dataclass(frozen=True)
class Completions:
    text: str
    start: int
    words: Sequence[str]


@dataclass(frozen=True)
class Started:
    """A typed line is being run."""

    line: str


@dataclass(frozen=True)
class Printed:
    lines: Sequence[Line]


@dataclass(frozen=True)
class Finished:
    moved_to: int | None
    wants_more: bool


@dataclass(frozen=True)
class Handled:
    """One more of the app's messages has been answered in full, or dropped."""


@dataclass(frozen=True)
class Running:
    pass


@dataclass(frozen=True)
class Progress:
    """Of work that will lead to the next stop."""

    text: str


@dataclass(frozen=True)
class Release:
    """Hand the terminal back, then answer `Released`. The next `Paused` lends it again."""


# From the app.


@dataclass(frozen=True)
class AskCompletions:
    text: str


@dataclass(frozen=True)
class RunLine:
    line: str
    width: int
    typed: bool = True
    """False for a key, which neither joins an unfinished statement nor is echoed."""


@dataclass(frozen=True)
class SelectFrame:
    place: Place


@dataclass(frozen=True)
class Interrupt:
    pass


@dataclass(frozen=True)
class Released:
    pass
