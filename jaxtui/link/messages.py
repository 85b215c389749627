"""Everything that the program and the app say to each other.

`stop` numbers the stops, so that an answer about an earlier one is never shown as current.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from jaxtui.values.summary import Path, Row, Summary, Window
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


@dataclass(frozen=True)
class FrameView:
    """The answer to `AskFrame`."""

    stop: int
    frame: int
    rows: Sequence[Row]
    annotations: Sequence[Annotation]
    breakpoints: Sequence[int]
    source_id: int
    source_note: str
    source_lines: Sequence[str] | None
    """None if they were sent before, under the same id."""


@dataclass(frozen=True)
class Summarized:
    stop: int
    frame: int
    path: Path
    summary: Summary


@dataclass(frozen=True)
class Cells:
    stop: int
    frame: int
    path: Path
    window: Window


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
class Release:
    """Hand the terminal back, then answer `Released`. The next `Paused` lends it again."""


# From the app.


@dataclass(frozen=True)
class AskFrame:
    stop: int
    frame: int
    shown: Sequence[tuple[Path, int]]


@dataclass(frozen=True)
class AskSummaries:
    stop: int
    frame: int
    paths: Sequence[Path]


@dataclass(frozen=True)
class AskCells:
    stop: int
    frame: int
    path: Path
    top: int
    left: int
    height: int
    width: int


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
    stop: int
    frame: int


@dataclass(frozen=True)
class Interrupt:
    pass


@dataclass(frozen=True)
class Released:
    pass
