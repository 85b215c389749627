"""The command that moves among the lanes of a `vmap`."""

import bisect
import math

from jaxtui.engine.pause import CommandError, Pause
from jaxtui.values.stop import Lanes

_USAGE = "Use `lane N`, `lane next`, `lane prev` or `lane all`"


def lane(pause: Pause, argument: str) -> None:
    lanes = pause.stop.lanes
    if lanes is None:
        raise CommandError(
            "This stop has no lanes. Under vmap, jaxtui.breakpoint and `jaxtui run` give them."
        )
    if argument and pause.number != pause.live_number:
        raise CommandError("An earlier stop keeps only the lane that it opened on.")
    if argument:
        pause.select_lane(_chosen(lanes, argument))
    now = pause.stop.lanes or lanes
    pause.say(now.position.capitalize() + "." + ("" if argument else f" {now.overview}"), "dim")


def _chosen(lanes: Lanes, argument: str) -> int | None:
    if argument == "all":
        return None
    if argument in ("next", "prev"):
        # Among those that met the condition, unless that leaves nowhere to go.
        ring = lanes.matching if len(lanes.matching) > 1 else range(lanes.count)
        if lanes.selected is None:
            return lanes.matching[0]
        if argument == "next":
            return ring[bisect.bisect_right(ring, lanes.selected) % len(ring)]
        return ring[bisect.bisect_left(ring, lanes.selected) - 1]
    words = argument.replace(",", " ").split()
    limits = (lanes.count,) if len(words) == 1 else lanes.shape
    is_valid = len(words) == len(limits) and all(
        word.isdecimal() and int(word[:20]) < limit
        for word, limit in zip(words, limits, strict=True)
    )
    if not is_valid:
        raise CommandError(f"{_USAGE}, with N from 0 to {lanes.count - 1}.")
    return sum(int(word) * math.prod(limits[axis + 1 :]) for axis, word in enumerate(words))
