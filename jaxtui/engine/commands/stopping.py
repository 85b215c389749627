"""Commands that let the program go on, and that say where it stops next."""

import os

from jaxtui.engine.breakpoints import Breakpoint
from jaxtui.engine.commands.arguments import nothing, whole_number
from jaxtui.engine.pause import CommandError, Pause, Resume
from jaxtui.engine.triggers import ConditionError, check_syntax
from jaxtui.values.text import counted


def resume(pause: Pause, argument: str) -> Resume:
    if argument:
        pause.breakpoint.skips = whole_number(argument, 1, "c 10") - 1
    return Resume.CONTINUE


def detach(pause: Pause, argument: str) -> Resume:
    nothing(argument, "detach")
    pause.breakpoints.detached = True
    return Resume.CONTINUE


def quit_program(pause: Pause, argument: str) -> Resume:
    nothing(argument, "quit")
    return Resume.QUIT


def list_breakpoints(pause: Pause, argument: str) -> None:
    nothing(argument, "b")
    for point in pause.breakpoints:
        _describe(pause, point)


def condition(pause: Pause, argument: str) -> None:
    point, expression = pause.breakpoint, argument
    first, _, rest = argument.partition(" ")
    # `condition 2 x > 0` names a breakpoint, as in pdb; `condition 2 < x` does not.
    if first.isdecimal() and (not rest or not _is_expression(argument) or rest[0] in "(["):
        point, expression = _find(pause, first)[0], rest.strip()
    if expression:
        try:
            check_syntax(expression)
        except ConditionError as error:
            raise CommandError(str(error)) from None
    point.condition = expression or True
    point.reported.discard(("failed", expression))
    _describe(pause, point)


def ignore(pause: Pause, argument: str) -> None:
    which, _, count = argument.rpartition(" ")
    skips = whole_number(count, 0, "ignore 10")
    for point in _find(pause, which.strip()):
        point.skips = skips
        _describe(pause, point)


def disable(pause: Pause, argument: str) -> None:
    _switch(pause, argument, enabled=False)


def enable(pause: Pause, argument: str) -> None:
    _switch(pause, argument, enabled=True)


def _switch(pause: Pause, argument: str, enabled: bool) -> None:
    words = [argument] if not argument or pause.breakpoints.named(argument) else argument.split()
    for point in [point for word in words for point in _find(pause, word)]:
        point.enabled = enabled
        _describe(pause, point)


def _find(pause: Pause, word: str) -> list[Breakpoint]:
    found = pause.breakpoints.named(word) if word else [pause.breakpoint]
    if not found:
        raise CommandError(f"No breakpoint has the number or name `{word}`. `b` lists them.")
    return found


def _is_expression(text: str) -> bool:
    try:
        check_syntax(text)
    except ConditionError:
        return False
    return True


def _describe(pause: Pause, point: Breakpoint) -> None:
    trigger = point.trigger
    facts = [
        f"{os.path.basename(point.filename)}:{point.lineno}",
        f'"{trigger.name}"' if trigger.name else "",
        f"when {point.when}" if isinstance(point.when, str) else "",
        f"every {trigger.every}" if trigger.every > 1 else "",
        counted(point.hits, "hit"),
        f"passes the next {counted(point.skips, 'stop')}" if point.skips else "",
        "" if point.enabled else "disabled",
    ]
    marker = "*" if point is pause.breakpoint else " "
    pause.say(f"{marker} {point.number}  {', '.join(filter(None, facts))}")
