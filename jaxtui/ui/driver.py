"""Textual's terminal driver, taught to hand the terminal back between stops."""

import asyncio
import contextlib
import os
import signal
import termios
from typing import Any

from textual.drivers.linux_driver import LinuxDriver

from jaxtui.link.terminal import Terminal


class LendableDriver(LinuxDriver):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        # Textual's handlers would take the terminal on every `fg`, also while the program runs.
        signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        signal.signal(signal.SIGCONT, signal.SIG_DFL)
        self._is_held = False
        self._terminal = Terminal(self.fileno)
        self._raw_settings: list[Any] | None = None

    def write(self, data: str) -> None:
        if self._is_held:
            super().write(data)

    def start_application_mode(self) -> None:
        # In the background this stops the job, as any use of the terminal does, until `fg`.
        with contextlib.suppress(termios.error):
            termios.tcdrain(self.fileno)
        self._is_held = True
        self._terminal.remember()
        super().start_application_mode()  # type: ignore[no-untyped-call]
        self._raw_settings = termios.tcgetattr(self.fileno)
        asyncio.get_running_loop().add_signal_handler(signal.SIGTSTP, self.suspend_job)
        # If the program is killed, the shell takes the foreground before we have cleaned up.
        signal.signal(signal.SIGTTIN, signal.SIG_IGN)

    def disable_input(self) -> None:
        if self._is_held:
            super().disable_input()

    def stop_application_mode(self) -> None:
        if self._is_held:
            super().stop_application_mode()
            super().close()
            self._is_held = False
            asyncio.get_running_loop().remove_signal_handler(signal.SIGTSTP)

    def close(self) -> None:
        """`stop_application_mode` has done it."""

    def run_input_thread(self) -> None:
        with contextlib.suppress(OSError):  # The terminal has hung up, or is the shell's again.
            super().run_input_thread()

    def take(self) -> None:
        if not self._is_held:
            self.start_application_mode()
            self._app.refresh(layout=True)

    def hand_back(self) -> None:
        self.stop_application_mode()

    def suspend_job(self) -> None:
        """Ctrl-Z: stop the program and ourselves, and go on after `fg`."""
        if self._is_held:
            self.hand_back()
            os.killpg(os.getpgrp(), signal.SIGTSTP)
            self.take()

    def abandon(self) -> None:
        """Restore the terminal without waiting for input: a shell may be drawing its prompt."""
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)
        if self._is_held:
            self._is_held = False
            super().close()
            with contextlib.suppress(termios.error):
                # Settings that the shell has made since are not ours to undo.
                self._terminal.repair(termios.tcgetattr(self.fileno) == self._raw_settings)
