"""Tells our own calls from the program's. It needs nothing of JAX, so a stop can always use it."""

from contextlib import AbstractContextManager

from jaxtui.base.per_thread import PerThread

_is_unwatched = PerThread(False)


def unwatched() -> AbstractContextManager[None]:
    """No observer hears of the block's own calls."""
    return _is_unwatched.set_to(True)


def is_unwatched() -> bool:
    return _is_unwatched.value
