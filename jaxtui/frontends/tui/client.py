"""The job's end of one `jaxtui attach`, which runs the app or only passes lines to and fro."""

import contextlib
import select
import socket

from jaxtui.base.threads import spawn
from jaxtui.engine.debugger import Debugger
from jaxtui.engine.resume import Resume
from jaxtui.frontends.line.line_mode import converse
from jaxtui.frontends.tui.link.channel import NO_SIGPIPE, Channel, LinkClosed
from jaxtui.frontends.tui.link.meeting import ClientKind
from jaxtui.frontends.tui.serving.server import Server


class Client:
    """Its `serve` is a front end, which raises LinkClosed once the other end has left."""

    def __init__(self, connection: socket.socket, kind: ClientKind) -> None:
        self._connection, self._channel = connection, Channel(connection)
        self._server = Server(self._channel) if kind is ClientKind.APP else None
        self.hang_up, self.close = self._channel.hang_up, self._channel.close

    @property
    def is_gone(self) -> bool:
        poll = select.poll()
        poll.register(self._connection, select.POLLHUP)
        return bool(poll.poll(0))

    def serve(self, debugger: Debugger) -> Resume:
        if self._server:
            return self._server.serve(debugger)
        if (resume := converse(debugger, self._read, elsewhere=self._write)) is None:
            raise LinkClosed
        spawn(self._hang_up_at_end_of_input)
        return resume

    def _write(self, text: str) -> None:
        with contextlib.suppress(OSError):  # The next read finds that out.
            self._connection.sendall(text.encode(errors="replace"), NO_SIGPIPE)

    def _read(self, prompt: str) -> str | None:
        self._write(prompt)
        line = b""
        # With no buffer, what is typed ahead stays in the socket for the next stop.
        with contextlib.suppress(OSError), self._connection.makefile("rb", 0) as stream:
            line = stream.readline()
        return line.decode(errors="replace").rstrip("\r\n") if line else None

    def _hang_up_at_end_of_input(self) -> None:
        """After its last line, a script must not wait for a stop that may never come."""
        with contextlib.suppress(OSError):
            if not self._connection.recv(1, socket.MSG_PEEK):
                self.hang_up()
