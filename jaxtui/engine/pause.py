"""The state of one stop while somebody looks at it."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from jaxtui.engine.breakpoints import Breakpoint, Breakpoints
from jaxtui.engine.scope import Scope
from jaxtui.engine.tree import Node, Tree
from jaxtui.values.stop import Frame, Planted, Stop
from jaxtui.values.text import Line, Role, lines_of


class Resume(enum.Enum):
    CONTINUE = enum.auto()
    QUIT = enum.auto()


class CommandError(Exception):
    """A command was used wrongly. The message says how to use it."""


@dataclass(eq=False)
class Pause:
    stop: Stop
    breakpoint: Breakpoint
    breakpoints: Breakpoints
    plant: Callable[[str], Sequence[Planted]] | None = None
    """Adds a breakpoint to the program's code."""
    # The front end sets these three.
    write: Callable[[Sequence[Line]], None] = lambda lines: None
    interrupted: Callable[[], bool] = lambda: False
    width: int = 100
    _scopes: dict[int, Scope] = field(default_factory=dict)
    _trees: dict[int, Tree] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.index = self.stop.opening_index
        self._as_opened = self.stop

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

    def say(self, text: str, role: Role = "plain") -> None:
        self.write(lines_of(text, role))

    def tree(self, index: int) -> Tree:
        """A frame's variables, with those assigned at the prompt."""
        if index not in self._trees:
            frame = self.stop.frames[index]
            assigned = self._scopes[index].assigned if index in self._scopes else {}
            roots = []
            for name, value in (frame.variables | assigned).items():
                note = frame.notes.get(name, "")
                note = "changed here" if name in assigned else note
                roots.append(Node(str(name), str(name), value, note=note))
            self._trees[index] = Tree(roots)
        return self._trees[index]

    def select_lane(self, lane: int | None) -> None:
        opened = self._as_opened
        self.stop = opened.in_lane(lane)
        if opened.lanes and lane not in (None, opened.lanes.selected):
            self.stop = replace(self.stop, reason="", culprit=None)  # It told of the first lane.
        self._scopes.clear()
        self._trees.clear()

    def forget_tree(self) -> None:
        self._trees.pop(self.index, None)
