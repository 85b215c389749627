"""A pause at a dump. There is no program, and the other stops are the other dumps."""

from jaxtui.dumps.container import DumpError
from jaxtui.dumps.shelf import Shelf
from jaxtui.engine.breakpoints import Breakpoint
from jaxtui.engine.memory import Memory
from jaxtui.engine.pause import CommandError, Pause, Steps
from jaxtui.engine.triggers import Trigger
from jaxtui.values.stop import Stop

_NO_PROGRAM = Steps(why_not="This dump holds no recording to step through.")


class DumpPause(Pause):
    def __init__(self, shelf: Shelf, position: int, memory: Memory) -> None:
        self.shelf, self.position = shelf, position
        stop = shelf.stop(position)
        super().__init__(stop, _breakpoint_of(stop, memory), memory, steps=_NO_PROGRAM)

    @property
    def previous(self) -> Stop | None:
        if self.stop.timeline:
            return super().previous
        position = self.shelf.before(self.position)
        try:
            return None if position is None else self.shelf.stop(position)
        except DumpError:
            return None

    def choose(self, argument: str) -> None:
        """The `stop` command."""
        count, here = len(self.shelf.items), self.position + 1
        if not argument:
            self.say("\n".join(self.shelf.listing(self.position)))
            return
        moves = {"prev": max(here - 1, 1), "next": min(here + 1, count), "last": count}
        number = int(argument[:20]) if argument.isdecimal() else moves.get(argument, 0)
        if not 1 <= number <= count:
            raise CommandError(
                f"Use `stop N`, with N from 1 to {count}, or `stop prev`, `next` or `last`."
            )
        if number == here:
            self.say("There is no further dump." if argument in moves else "You are there.", "dim")
            return
        try:
            self.live = self.shelf.stop(number - 1)
        except DumpError as error:
            raise CommandError(f"{error} `stop N` goes past it.") from None
        self.position, self.breakpoint = number - 1, _breakpoint_of(self.live, self.memory)
        self._stepped_from.clear()
        self.show(self.live)
        self.say(f"Dump {number} of {count}: {self.shelf.items[number - 1].path}", "dim")


def _breakpoint_of(stop: Stop, memory: Memory) -> Breakpoint:
    point = memory.breakpoints.at(stop.place.filename, stop.place.lineno, Trigger(name=stop.name))
    point.hits = stop.hit or 0
    return point
