"""What the debugger is busy with between two stops, for the app to show."""

import contextlib
from collections.abc import Callable, Iterator

_describers: list[Callable[[], str]] = []


@contextlib.contextmanager
def described_by(describe: Callable[[], str]) -> Iterator[None]:
    _describers.append(describe)
    try:
        yield
    finally:
        _describers.remove(describe)


def current() -> str:
    """Empty if it is the program that runs."""
    return "".join(describe() for describe in _describers[-1:])
