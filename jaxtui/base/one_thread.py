"""Changes to what all threads share, made so that only the calling thread notices them."""

import contextlib
import re
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from jaxtui.base.per_thread import PerThread

_lock = threading.Lock()
_ABSENT = object()


class _OnlyHere(threading.local):
    """Stands for a filter's pattern. No Python runs in it, which could let another thread in."""

    match: Any = re.compile("(?!)").match


@contextlib.contextmanager
def warnings_ignored() -> Iterator[None]:
    """`catch_warnings` is for all threads, and makes a warning that was shown once show again."""
    pattern = _OnlyHere()
    pattern.match = re.compile("").match
    entry = ("ignore", pattern, Warning, None, 0)
    filters: Any = warnings.filters
    filters.insert(0, entry)
    try:
        yield
    finally:
        pattern.match = _OnlyHere.match  # Another thread may have copied the filters.
        with contextlib.suppress(ValueError):
            filters.remove(entry)


class _ThreadSwitch:
    """The function that stands in for an attribute while any thread has replaced it."""

    def __init__(self, owner: Any, name: str) -> None:
        self.stored = getattr(owner, "__dict__", {}).get(name, _ABSENT)
        self.original = getattr(owner, name)
        self.here = PerThread(self.original)

        def call(*arguments: Any, **keywords: Any) -> Any:
            return self.here.value(*arguments, **keywords)

        self.call = call


_switches: dict[tuple[int, str], _ThreadSwitch] = {}
_users: Counter[tuple[int, str]] = Counter()


@contextlib.contextmanager
def replaced(owner: Any, name: str, function: Callable[..., Any]) -> Iterator[None]:
    """In the block, this thread calls `function` for `owner.name`. Others call what they did."""
    key = id(owner), name
    with _lock:
        if not _users[key]:
            switch = _ThreadSwitch(owner, name)
            setattr(owner, name, switch.call)
            _switches[key] = switch
        switch = _switches[key]
        _users[key] += 1
    try:
        with switch.here.set_to(function):
            yield
    finally:
        with _lock:
            _users[key] -= 1
            if not _users[key]:
                del _users[key], _switches[key]
                _put_back(owner, name, switch)


def _put_back(owner: Any, name: str, switch: _ThreadSwitch) -> None:
    if getattr(owner, name, None) is not switch.call:  # The program has set its own.
        return
    if switch.stored is _ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, switch.stored)
