"""Commands that let the program go on, and that say where it stops next."""

import os
import re

from jaxtui.engine.breakpoints import Breakpoint
from jaxtui.engine.commands.arguments import nothing, whole_number
from jaxtui.engine.pause import CommandError, Pause, Resume
from jaxtui.engine.scope import parses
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


def add_or_list(pause: Pause, argument: str) -> None:
    _number_planted(pause)
    if not argument:
        for point in pause.breakpoints:
            _describe(pause, point)
        for text in pause.planter.waiting() if pause.planter else ():
            pause.say(f"  -  {text}, which names no code so far")
        return
    if pause.planter is None:
        raise CommandError("There is no running program to add a breakpoint to.")
    if re.match(r"\d+($|[ ,])", argument):
        argument = f"{pause.frame.filename}:{argument}"
    before, known = pause.planter.places(), list(pause.breakpoints)
    try:
        places = pause.planter.add(argument)
    except ValueError as error:
        raise CommandError(str(error)) from None
    if not places:
        pause.say("That names no code so far. It takes effect if such code is imported.", "notice")
    for place in places:
        point = pause.breakpoints.planted(place, is_new=True)
        heading = f"Breakpoint {point.number} at {os.path.basename(place.filename)}:{place.lineno}"
        if place in before:
            pause.say(f"{heading} is set already.")
            continue
        if point in known:
            heading += f" now stops {f'if {place.condition}' if place.condition else 'always'}"
        when = (
            "Its function is running now, so it takes effect from that function's next call."
            if place.is_running
            else "It takes effect from the next call, which traces and compiles again."
        )
        pause.say(f"{heading}. {when}")


def clear(pause: Pause, argument: str) -> None:
    if pause.planter and argument in pause.planter.waiting():
        pause.planter.forget(argument)
        pause.say(f"Cleared `{argument}`.")
        return
    for point in dict.fromkeys(_find_each(pause, argument)):
        point.is_cleared = True
        if pause.planter and point.trigger.name is None:
            pause.planter.clear(point.filename, point.lineno, point.trigger.kind == "return")
        where = f"{os.path.basename(point.filename)}:{point.lineno}"
        pause.say(f"Cleared breakpoint {point.number} at {where}.")


def condition(pause: Pause, argument: str) -> None:
    point, expression = pause.breakpoint, argument
    first, _, rest = argument.partition(" ")
    # `condition 2 x > 0` names a breakpoint, as in pdb; `condition 2 < x` does not.
    if first.isdecimal() and (not rest or not parses(argument, "eval") or rest[0] in "(["):
        point, expression = _find(pause, first)[0], rest.strip()
    if expression:
        try:
            check_syntax(expression)
        except ConditionError as error:
            raise CommandError(str(error)) from None
    point.condition = expression or True
    point.reported.discard(("failed", expression))
    _describe(pause, point)
    if point.trigger.on_device:
        pause.say("The condition in the code still applies: it is tested before this one.", "dim")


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
    for point in _find_each(pause, argument):
        point.enabled = enabled
        _describe(pause, point)


def _number_planted(pause: Pause) -> None:
    """Those of `-b` are not in the table until they are hit, or somebody asks."""
    for place in pause.planter.places() if pause.planter else ():
        pause.breakpoints.planted(place, is_new=False)


def _find_each(pause: Pause, argument: str) -> list[Breakpoint]:
    words = [argument] if not argument or pause.breakpoints.named(argument) else argument.split()
    return [point for word in words for point in _find(pause, word)]


def _find(pause: Pause, word: str) -> list[Breakpoint]:
    if not word and (not pause.breakpoint.number or pause.breakpoint.is_cleared):
        raise CommandError("This stop has no breakpoint. Give a number or a name: `b` lists them.")
    _number_planted(pause)
    found = pause.breakpoints.named(word) if word else [pause.breakpoint]
    if not found:
        raise CommandError(f"No breakpoint has the number or name `{word}`. `b` lists them.")
    return found


def _describe(pause: Pause, point: Breakpoint) -> None:
    trigger = point.trigger
    facts = [
        f"{os.path.basename(point.filename)}:{point.lineno}",
        "on return" if trigger.kind == "return" else "",
        f'"{trigger.name}"' if trigger.name else "",
        f"on the device when {trigger.on_device}" if trigger.on_device else "",
        f"when {point.when}" if isinstance(point.when, str) else "",
        f"every {trigger.every}" if trigger.every > 1 else "",
        counted(point.hits, "hit"),
        f"passes the next {counted(point.skips, 'stop')}" if point.skips else "",
        "" if point.enabled else "disabled",
    ]
    marker = "*" if point is pause.breakpoint else " "
    pause.say(f"{marker} {point.number}  {', '.join(filter(None, facts))}")
