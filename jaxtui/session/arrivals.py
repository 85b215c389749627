"""Where `jaxtui attach` waits for the stop that is to serve it. It needs no JAX."""

import contextlib
import socket
from collections import deque
from collections.abc import Iterator

from jaxtui.frontends.tui.link.meeting import ClientKind

paused_at = ""
"""The header of the stop that is open, if one is."""
_waiting: deque[tuple[socket.socket, ClientKind]] = deque()
_served: list[socket.socket] = []


@contextlib.contextmanager
def paused(header: str) -> Iterator[None]:
    global paused_at
    paused_at = header
    try:
        yield
    finally:
        paused_at = ""


def why_taken() -> str:
    """The header of a stop that is open in the job's own front end."""
    return "" if _served else paused_at


def admit(connection: socket.socket, kind: ClientKind) -> None:
    """It takes over from the one before, which may be at the end of a dead ssh connection."""
    _waiting.append((connection, kind))
    for old in list(_served):
        with contextlib.suppress(OSError):
            old.shutdown(socket.SHUT_RDWR)


def is_anyone_waiting() -> bool:
    return bool(_waiting)


def take() -> tuple[socket.socket, ClientKind]:
    connection, kind = _waiting.popleft()
    _served[:] = [connection]
    return connection, kind


def see_off() -> None:
    _served.clear()


def start_afresh() -> None:
    global paused_at
    paused_at = ""
    _waiting.clear()
    _served.clear()
