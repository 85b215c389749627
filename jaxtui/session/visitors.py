"""Where `jaxtui attach` waits for the stop that is to serve it. It needs no JAX."""

import contextlib
import socket
import threading
from collections import deque
from collections.abc import Callable, Iterator

from jaxtui.frontends.tui.link.meeting import ClientKind

paused_at = ""
"""The header of the stop at which a person is, if one is. A dump does not count."""
stoppers: list[Callable[[], object]] = []
"""Each has the running program stopped for the visitor who is there already."""
_waiting: deque[tuple[socket.socket, ClientKind]] = deque()
_served: list[socket.socket] = []
_lock = threading.Lock()


@contextlib.contextmanager
def paused(header: str) -> Iterator[None]:
    global paused_at
    paused_at = header
    try:
        yield
    finally:
        paused_at = ""


def own_stop_header() -> str:
    """That of a stop which is open in the job's own front end."""
    return "" if _served else paused_at


def admit(connection: socket.socket, kind: ClientKind) -> None:
    """It takes over from the one before, which may be at the end of a dead ssh connection."""
    with _lock:
        _waiting.append((connection, kind))
        for old in _served:
            with contextlib.suppress(OSError):
                old.shutdown(socket.SHUT_RDWR)


def is_anyone_waiting() -> bool:
    return bool(_waiting)


def take() -> tuple[socket.socket, ClientKind]:
    with _lock:
        connection, kind = _waiting.popleft()
        _served[:] = [connection]
    return connection, kind


def see_off() -> None:
    with _lock:
        _served.clear()


def ask_for_a_stop() -> None:
    for stop in stoppers:
        stop()


def start_afresh() -> None:
    global paused_at, _lock
    paused_at, _lock = "", threading.Lock()
    _waiting.clear()
    _served.clear()
