"""The command that moves among the lanes of a `vmap`."""

import math

from jaxtui.engine.debugger import Debugger
from jaxtui.engine.errors import CommandError
from jaxtui.stops.stop import Lanes

_USAGE = "Use `lane N`, `lane next`, `lane prev` or `lane all`"


def lane(debugger: Debugger, argument: str) -> None:
    lanes = debugger.lanes(to_choose=bool(argument))
    if argument:
        debugger.select_lane(_chosen(lanes, argument))
    else:
        debugger.say(f"{lanes.position.capitalize()}. {lanes.overview}", "dim")


def _chosen(lanes: Lanes, argument: str) -> int | None:
    if argument == "all":
        return None
    if argument in ("next", "prev"):
        return lanes.neighbour(1 if argument == "next" else -1)
    words = argument.replace(",", " ").split()
    limits = (lanes.count,) if len(words) == 1 else lanes.shape
    is_valid = len(words) == len(limits) and all(
        word.isdecimal() and int(word[:20]) < limit
        for word, limit in zip(words, limits, strict=True)
    )
    if not is_valid:
        raise CommandError(f"{_USAGE}, with N from 0 to {lanes.count - 1}.")
    return sum(int(word) * math.prod(limits[axis + 1 :]) for axis, word in enumerate(words))
