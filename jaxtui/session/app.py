"""The program's side of the app: starts it, lends it the terminal, and takes the terminal back."""

import builtins
import contextlib
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

from jaxtui.engine.pause import Pause, Resume
from jaxtui.engine.server import Server
from jaxtui.engine.threads import can_spawn, is_exiting, is_helper, spawn
from jaxtui.link import messages, turns
from jaxtui.link.channel import Channel, LinkClosed
from jaxtui.link.output import HeldOutput, flush_streams
from jaxtui.link.terminal import Terminal

# After `c` the app keeps the screen this long, so that the next stop does not flicker.
LINGER_SECONDS = 0.3
_ANSWER_SECONDS = 5.0

# -P keeps the user's folder off the path, where a file such as `rich.py` would hide a library.
_COMMAND = "import sys; sys.path.append(sys.argv.pop(1)); from jaxtui.ui.main import main; main()"


class App:
    def __init__(self, terminal: Terminal) -> None:
        self._terminal = terminal
        self._output = HeldOutput()
        self._input = builtins.input
        self._lent = False
        self._lock = threading.RLock()
        self._resumed = threading.Event()
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = self._start(theirs)
        self._channel = Channel(ours)
        self._server = Server(self._channel)

    def show(self, pause: Pause, lingers: bool = True) -> Resume:
        self._resumed.set()
        with self._lock:
            try:
                if not self._lent:
                    turns.take()
                    self._lent = True
                    self._terminal.remember()
                    self._output.hold()
                    builtins.input = self._input_on_own_terminal
                resume = self._server.serve(pause, idle=flush_streams)
            except BaseException:
                self._take_back()
                raise
            # An exit handler that is registered during exit never runs.
            is_last = pause.breakpoints.detached or (is_exiting() and not _closes_at_exit)
            if is_last or not lingers or not can_spawn():
                self._take_back()
            elif resume is not Resume.QUIT:
                self._resumed = next_stop = threading.Event()
                spawn(lambda: self._linger(next_stop))
        return resume

    def close(self) -> str:
        """End the app, and say how it ended."""
        self._resumed.set()
        with self._lock:
            self._take_back()
            self._channel.close()
            status = self._wait()
            self._output.close()
        return f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"

    def _linger(self, next_stop: threading.Event) -> None:
        if next_stop.wait(LINGER_SECONDS):
            return
        with self._lock:
            if not next_stop.is_set():
                self._take_back()
        # A child process that started meanwhile still writes to the files that held the output.
        while not next_stop.wait(0.2):
            with self._lock:
                if not self._lent:
                    self._output.replay()

    def _take_back(self) -> None:
        if not self._lent:
            return
        try:
            self._channel.send(messages.Release())
            self._wait_for_release()
        except (LinkClosed, TimeoutError):
            self._wait(patience=0.5)
            self._terminal.repair()
        finally:
            self._lent = False
            self._server.forget_typed_ahead()
            self._output.release()
            turns.give_up()
            if builtins.input == self._input_on_own_terminal:
                builtins.input = self._input

    def _wait_for_release(self) -> None:
        """Whatever was typed for a stop that did not come is dropped."""
        message = None
        while not isinstance(message, messages.Released):
            # This takes an instant, and output that is replayed before it is lost from view.
            with contextlib.suppress(KeyboardInterrupt):
                message = self._channel.receive(_ANSWER_SECONDS)

    def _input_on_own_terminal(self, *prompt: object) -> str:
        """Stands in for `input`, which would compete with the app for the keys."""
        if not is_helper():
            with self._lock:
                self._take_back()
        return self._input(*prompt)

    def _wait(self, patience: float = _ANSWER_SECONDS) -> int:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._process.wait(patience)
        self._process.kill()
        return self._process.wait()

    def _start(self, link: socket.socket) -> "subprocess.Popen[bytes]":
        descriptors = [link.fileno(), *self._output.descriptors()]
        root = str(Path(__file__).parents[2])
        # The app must measure the terminal: these two would fix its size for good.
        environment = {k: v for k, v in os.environ.items() if k not in ("COLUMNS", "LINES")}
        return subprocess.Popen(
            [sys.executable, "-P", "-c", _COMMAND, root, *map(str, descriptors)],
            stdin=self._terminal.descriptor,
            stdout=self._terminal.descriptor,
            stderr=self._terminal.descriptor,
            pass_fds=descriptors,
            env=environment | {"PYTHONIOENCODING": "utf-8"},
        )


_closes_at_exit = not is_exiting()
