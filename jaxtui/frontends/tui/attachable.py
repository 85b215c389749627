"""Waits at a stop until `jaxtui attach` connects, and serves the app that it runs."""

import contextlib
import functools
import os
import queue
import shlex
import socket
import threading
from collections.abc import Callable

from jaxtui.base.log import log
from jaxtui.base.settings import seconds_setting
from jaxtui.base.threads import can_spawn, spawn
from jaxtui.engine.debugger import Debugger
from jaxtui.engine.resume import Resume
from jaxtui.frontends.dump.dumper import announcement
from jaxtui.frontends.tui.client import Client
from jaxtui.frontends.tui.link import meeting
from jaxtui.frontends.tui.link.channel import LinkClosed, readable

LIMIT_VARIABLE = "JAXTUI_WAIT"


class NobodyCame(Exception):
    """The message says why the wait is over. The stop has been announced in the log."""


class AttachableApp:
    """Its `show` is the front end of JAXTUI_UI=wait."""

    def __init__(self, warn_once: Callable[[str], None]) -> None:
        self._warn_once = warn_once
        # An attached app stays so from one stop to the next.
        self._attached: Client | None = None

    @property
    def is_attached(self) -> bool:
        return self._attached is not None

    def show(self, debugger: Debugger) -> Resume:
        # The log needs none of the stops and steps that somebody is watching.
        announce = functools.cache(lambda: log(announcement(debugger.live)))
        with contextlib.ExitStack() as stack:
            try:
                if not can_spawn():
                    raise OSError("Python is exiting")
                listener = stack.enter_context(meeting.listening())
            except OSError as error:
                announce()
                raise NobodyCame(f"nothing can attach: {error}.") from None
            acceptor = _Acceptor(listener, lambda: debugger.live.header, self._hang_up)
            stack.callback(acceptor.close)
            resume = self._serve(debugger, acceptor, announce)
        if debugger.breakpoints.detached:
            self.close()
        return resume

    def close(self) -> None:
        attached, self._attached = self._attached, None
        if attached:
            attached.close()

    def _serve(
        self, debugger: Debugger, acceptor: "_Acceptor", announce: Callable[[], None]
    ) -> Resume:
        while True:
            if self._attached is None:
                announce()
                self._attached = Client(*self._wait(acceptor))
            try:
                if acceptor.arrivals.empty():
                    return self._attached.serve(debugger)
            except LinkClosed:
                debugger.on_yes = None
            self.close()

    def _wait(self, acceptor: "_Acceptor") -> tuple[socket.socket, meeting.ClientKind]:
        try:
            limit = seconds_setting(LIMIT_VARIABLE)
        except ValueError as error:
            self._warn_once(f"{error} Waiting for 10 minutes.")
            limit = 600
        if acceptor.arrivals.empty():
            folder = os.environ.get(meeting.FOLDER_VARIABLE) and meeting.private_folder()
            setting = f"{meeting.FOLDER_VARIABLE}={shlex.quote(folder)} " if folder else ""
            patience = "" if limit is None else f" for {limit:g} s"
            log(
                [
                    f"jaxtui: paused, and waiting{patience}. On {socket.gethostname()}, run:",
                    f"   {setting}jaxtui attach {os.getpid()}",
                ]
            )
        try:
            return acceptor.arrivals.get(timeout=limit)
        except queue.Empty:
            raise NobodyCame(f"nobody attached within {limit:g} s.") from None

    def _hang_up(self) -> None:
        """A new terminal takes over: the old one may be at the end of a dead ssh connection."""
        if attached := self._attached:
            attached.hang_up()


class _Acceptor:
    """Answers those who connect, also while an app is being served."""

    def __init__(
        self, listener: socket.socket, header: Callable[[], str], make_room: Callable[[], None]
    ) -> None:
        self.arrivals: queue.Queue[tuple[socket.socket, meeting.ClientKind]] = queue.Queue()
        self._listener, self._header, self._make_room = listener, header, make_room
        self._lock = threading.Lock()
        self._is_closed = False
        self._closed, self._signal_closed = os.pipe()
        self._thread = spawn(self._accept)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        os.write(self._signal_closed, b".")
        if self._thread:
            self._thread.join()
        os.close(self._closed)
        os.close(self._signal_closed)
        while not self.arrivals.empty():
            self.arrivals.get()[0].close()

    def _accept(self) -> None:
        self._listener.setblocking(False)
        while not self._is_closed:
            if self._listener.fileno() in readable([self._listener.fileno(), self._closed], 60):
                with contextlib.suppress(OSError):
                    spawn(functools.partial(self._answer, self._listener.accept()[0]))

    def _answer(self, connection: socket.socket) -> None:
        kind = meeting.greet(connection, self._header())
        with self._lock:
            if kind and not self._is_closed:
                self._make_room()
                self.arrivals.put((connection, kind))
            else:
                connection.close()
