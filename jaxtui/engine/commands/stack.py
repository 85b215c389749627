"""Commands that move among the frames and list their source."""

from jaxtui.engine.commands.arguments import nothing, whole_number
from jaxtui.engine.pause import CommandError, Pause
from jaxtui.values.stop import Frame
from jaxtui.values.text import Line, printable


def up(pause: Pause, argument: str) -> None:
    _move(pause, whole_number(argument, 1, "up 2", default=1), "At topmost frame.")


def down(pause: Pause, argument: str) -> None:
    _move(pause, -whole_number(argument, 1, "down 2", default=1), "At bottommost frame.")


def where(pause: Pause, argument: str) -> None:
    nothing(argument, "where")
    for frame in reversed(pause.stop.frames):
        pause.write([title(frame, frame is pause.frame)])
        text = frame.source.line(frame.lineno)
        pause.say(f"    {'<no source>' if text is None else text.strip()}", "dim")


def list_source(pause: Pause, argument: str) -> None:
    centre = whole_number(argument, 1, "list 40", default=pause.frame.lineno)
    length = len(pause.frame.source.lines)
    if argument and centre > length > 0:
        raise CommandError(f"The file has only {length} lines.")
    pause.write(listing(pause.frame, centre - 5, centre + 5))


def list_function(pause: Pause, argument: str) -> None:
    nothing(argument, "ll")
    first, last = pause.frame.span or (1, len(pause.frame.source.lines))
    pause.write(listing(pause.frame, first, last))


def title(frame: Frame, is_current: bool = True) -> Line:
    return [
        ("> " if is_current else "  ", "notice"),
        (printable(f"{frame.filename}:{frame.lineno} in "), "dim" if frame.library else "plain"),
        (printable(frame.function), "function"),
        (f" ({frame.note})" if frame.note else "", "notice"),
    ]


def listing(frame: Frame, first: int, last: int) -> list[Line]:
    lines: list[Line] = [[(f"({frame.source.note})", "notice")]] if frame.source.note else []
    for lineno in range(first, last + 1):
        if (text := frame.source.line(lineno)) is not None:
            arrow = "->" if lineno == frame.lineno else "  "
            gutter = f" {lineno:>{len(str(last))}}  "
            lines.append([(arrow, "notice"), (gutter, "dim"), (printable(text), "plain")])
    return lines


def _move(pause: Pause, steps: int, at_the_end: str) -> None:
    index = max(0, min(pause.index + steps, len(pause.stop.frames) - 1))
    if index == pause.index:
        pause.say(at_the_end, "dim")
    pause.index = index
    pause.write([title(pause.frame), *listing(pause.frame, pause.frame.lineno, pause.frame.lineno)])
