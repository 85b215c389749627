"""The options of `jaxtui run` that can be switched on at a stop. It imports no JAX."""

from collections.abc import Callable

from jaxtui.engine.errors import CommandError

Undo = Callable[[], None]
offered: dict[str, Callable[[], Undo]] = {}
"""`jaxtui run` and `jaxtui.install` fill it."""
given: set[str] = set()
"""Those that were on from the start."""
_switched: dict[str, Undo] = {}


def switch_on(option: str) -> str:
    """Return what the user is to be told."""
    if not offered:
        raise CommandError(f"{option} can be switched on under `jaxtui run` or jaxtui.install().")
    if option not in offered:
        raise CommandError(f"{option} cannot be switched on. These can: {', '.join(offered)}.")
    if is_on(option):
        return f"{option} is on already."
    _switched[option] = offered[option]()
    return f"{option} is on for the calls that follow, except in functions compiled ahead of time."


def is_on(option: str) -> bool:
    return option in given or option in _switched


def count() -> int:
    return len(_switched)


def take_back_to(earlier_count: int) -> None:
    while len(_switched) > earlier_count:
        _switched.popitem()[1]()
