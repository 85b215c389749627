"""The top line: where the program is, and why."""

import os

from jaxtui.frontends.tui.link import messages
from jaxtui.render.spans import Line, joined


def header_left(paused: messages.Paused | None) -> Line:
    parts: list[Line] = []
    if paused:
        place = paused.frames[paused.top]
        parts = [
            [
                (f"{os.path.basename(place.filename)}:{place.lineno} ", "name"),
                (place.function, "function"),
            ],
            [(paused.cause, "trouble" if paused.is_trouble else "plain")] if paused.cause else [],
            [(" · ".join(paused.coordinates), "plain")] if paused.coordinates else [],
        ]
    return [(" jaxtui  ", "bar"), *joined(parts, " · ")]


def header_right(paused: messages.Paused | None, status: str) -> Line:
    if status:
        return [(f" {status} ", "notice")]
    number, count = paused.position if paused else (1, 1)
    return (
        [(f" ◀ {number}/{count} ▶ ", "dim" if number == count else "notice")] if count > 1 else []
    )
