"""The state of one stop while somebody looks at it."""

import enum
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from jaxtui.engine.breakpoints import Breakpoint, Breakpoints
from jaxtui.engine.memory import Memory
from jaxtui.engine.models.search import find_models, variables_of
from jaxtui.engine.models.table import ModelTable
from jaxtui.engine.scope import Scope
from jaxtui.engine.variables.changes import ABSENT, UNKNOWN
from jaxtui.engine.variables.node import Node
from jaxtui.engine.variables.totals import Totals
from jaxtui.engine.variables.tree import Tree
from jaxtui.values.numerics.chunks import Checkpoint, carry_on
from jaxtui.values.stop import Frame, Planter, Stop
from jaxtui.values.text import Line, Role, lines_of


class Resume(enum.Enum):
    CONTINUE = enum.auto()
    QUIT = enum.auto()
    STEP = enum.auto()
    """Go on as far as the pause's `motion` says."""


@dataclass(frozen=True)
class Motion:
    kind: Literal["next", "step", "return", "until", "back"]
    line: int | None = None
    up: int = 0
    """It is meant for this caller of the innermost function."""
    library: bool = False
    records_again: bool = False
    """It needs lines that the recording lacks."""


@dataclass(frozen=True)
class Steps:
    """How the program can be made to move on from a stop."""

    go: Callable[[Motion], None] | None = None
    why_not: str = "There is no running program to step."
    is_live: bool = False
    records: bool = False
    """`go` can make a recording of the call."""


NO_STEPS = Steps()


class CommandError(Exception):
    """A command was used wrongly. The message says how to use it."""


@dataclass(eq=False)
class Pause:
    stop: Stop
    """The one on display: `live`, another lane of it, or an earlier stop."""
    breakpoint: Breakpoint
    memory: Memory
    planter: Planter | None = None
    steps: Steps = NO_STEPS
    motion: Motion | None = None
    # The front end sets these four.
    write: Callable[[Sequence[Line]], None] = lambda lines: None
    interrupted: Callable[[], bool] = lambda: False
    width: int = 100
    was_seen: bool = True
    on_yes: Callable[[], None] | None = None
    """Set while a question waits for its answer."""
    _scopes: dict[int, Scope] = field(default_factory=dict)
    _trees: dict[int, Tree] = field(default_factory=dict)
    _models: dict[int, ModelTable] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.index = self.stop.opening_index
        self.live = self.stop
        self.live_number = self.number = self.memory.past.count + 1
        self.totals = Totals()
        self._building = threading.Lock()
        self._stepped_from: list[Stop] = []

    @property
    def breakpoints(self) -> Breakpoints:
        return self.memory.breakpoints

    @property
    def frame(self) -> Frame:
        return self.stop.frames[self.index]

    @property
    def scope(self) -> Scope:
        if self.index not in self._scopes:
            self._scopes[self.index] = Scope(
                self.frame, lambda: self.interrupted(), self.stop.caller_ran_on
            )
        return self._scopes[self.index]

    @property
    def previous(self) -> Stop | None:
        """What the stop on display is compared with."""
        stop, past = self.stop, self.memory.past
        if stop.timeline:
            return _line_before(stop)
        if stop.hit is None and self.steps.is_live:
            return next((k.stop for k in reversed(past.kept) if k.number < self.number), None)
        kept = past.before(stop, self.number)
        return kept.stop if kept else None

    def say(self, text: str, role: Role = "plain") -> None:
        self.write(lines_of(text, role))

    def frame_before(self, index: int) -> Frame | None:
        """The frame of the same function at the previous stop, if it holds that stop's values."""
        frame, previous = self.stop.frames[index], self.previous
        candidates = [*previous.frames[index : index + 1], *previous.frames] if previous else []
        place = frame.filename, frame.qualname
        found = next((f for f in candidates if (f.filename, f.qualname) == place), None)
        return None if found is None or found.note or frame.note else found

    def tree(self, index: int) -> Tree:
        """A frame's variables, with those assigned at the prompt."""
        with self._building:
            if index not in self._trees:
                self._trees[index] = Tree(self._roots(index), self.totals)
            return self._trees[index]

    def model_table(self, index: int, checkpoint: Checkpoint = carry_on) -> ModelTable:
        models, frames = self._models, self.stop.frames
        if index not in models:
            found = find_models(variables_of(frames, frames[index], checkpoint))
            models.setdefault(index, ModelTable(found, self.totals))
        return models[index]

    def select_lane(self, lane: int | None) -> None:
        stop = self.live.in_lane(lane)
        if self.live.lanes and lane not in (None, self.live.lanes.selected):
            stop = replace(stop, reason="", culprit=None)  # It told of the first lane.
        self.show(stop, self.index)

    def step_to(self, position: int, can_undo: bool = True, **changes: Any) -> None:
        """Move in the recording."""
        assert self.stop.timeline is not None
        live = self.live
        self._stepped_from += [live] * can_undo
        self.memory.choose_lane_of(self.stop)
        moved = self.memory.in_chosen_lane(self.stop.timeline.moved_to(position))
        self.live = replace(
            moved, curves=live.curves, layers=live.layers, process=live.process, **changes
        )
        self.show(self.live)

    def undo_step(self) -> bool:
        if not self._stepped_from or self.number != self.live_number:
            return False
        self.memory.choose_lane_of(self.stop)
        self.live = self._stepped_from.pop()
        self.show(self.memory.in_chosen_lane(self.live))
        return True

    def show(self, stop: Stop, index: int | None = None) -> None:
        with self._building:
            self.index = stop.opening_index if index is None else index
            self.stop = stop
            self._scopes, self._trees, self._models, self.totals = {}, {}, {}, Totals()

    def forget_tree(self) -> None:
        """Something was run at the prompt, which may have changed a NumPy array in place."""
        self._trees.pop(self.index, None)
        self.totals = Totals()

    def _roots(self, index: int) -> list[Node]:
        frame, previous = self.stop.frames[index], self.previous
        earlier = self.frame_before(index) if previous and previous.lane == self.stop.lane else None
        assigned = self._scopes[index].assigned if index in self._scopes else {}
        roots = []
        for name, value in (frame.variables | assigned).items():
            note = "changed here" if name in assigned else frame.notes.get(name, "")
            before = earlier.locals.get(name, ABSENT) if earlier and not note else UNKNOWN
            roots.append(Node(str(name), str(name), value, note=note, before=before))
        return roots


def _line_before(stop: Stop) -> Stop | None:
    assert stop.timeline is not None
    moments, position = stop.timeline.moments, stop.timeline.position
    earlier = (at for at in reversed(range(position)) if moments[at].call == moments[position].call)
    if (found := next(earlier, None)) is None:
        return None
    before = stop.timeline.stop_at(found)
    is_alike = before.lanes and stop.lanes and before.lanes.shape == stop.lanes.shape
    return before.in_lane(stop.lane) if is_alike else before
