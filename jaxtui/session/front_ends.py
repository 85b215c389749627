"""Chooses where a stop is shown: in the app, in line mode, or nowhere."""

import os
import stat
from typing import Any

from jaxtui.engine.pause import Pause, Resume
from jaxtui.engine.quitting import Ending, Quitting
from jaxtui.jax_internals.callback import Origin
from jaxtui.link.channel import LinkClosed
from jaxtui.link.output import warn
from jaxtui.link.terminal import Terminal
from jaxtui.prompt.jdb import run_as_jdb
from jaxtui.prompt.line_mode import run_line_mode
from jaxtui.session.app import App
from jaxtui.values.settings import MODES


class FrontEnds:
    def __init__(self) -> None:
        self._app: App | None = None
        self._app_died = False
        self._warned: set[str] = set()

    def mode(self) -> str:
        mode = os.environ.get("JAXTUI_UI", "").strip().lower() or "auto"
        if mode not in MODES:
            self._warn_once(f"JAXTUI_UI={mode} is not one of {', '.join(MODES)}. Using auto.")
            return "auto"
        return mode

    def show(self, pause: Pause, jdb_keywords: dict[str, Any] | None) -> Resume:
        mode = self.mode()
        is_dumb = mode == "auto" and os.environ.get("TERM") == "dumb"
        if jdb_keywords or mode == "plain" or (is_dumb and _has_input()):
            self.close()
            return run_as_jdb(pause, jdb_keywords) if jdb_keywords else run_line_mode(pause)
        terminal = None if is_dumb else Terminal.find()
        if terminal is None or (mode == "auto" and not terminal.is_foreground()):
            return self._pass_by(pause)
        if not self._app_died:
            try:
                self._app = self._app or App(terminal)
                return self._app.show(pause)
            except (LinkClosed, OSError) as error:
                app, self._app, self._app_died = self._app, None, True
                ending = app.close() if app else f"could not be started ({error})"
                warn(f"the app {ending}. Going on in line mode.")
        with terminal.as_input() as stream:
            return run_line_mode(pause, stream)

    def quit(self, origin: Origin) -> Ending:
        self.close()
        return Quitting(origin)

    def close(self) -> None:
        app, self._app = self._app, None
        if app:
            app.close()

    def _pass_by(self, pause: Pause) -> Resume:
        """Nobody could answer a prompt, and the end of its input would end the job."""
        pause.was_seen = False
        for notice in pause.stop.notices:
            warn(notice)
        if pause.breakpoint.is_news("no terminal"):
            warn(
                f"passing the breakpoint at {pause.stop.place.place}: the program is not in the"
                " foreground of a terminal. JAXTUI_UI=plain reads commands from standard input."
            )
        return Resume.CONTINUE

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)


def _has_input() -> bool:
    """False if standard input is closed or /dev/null, as in a batch job."""
    try:
        return os.isatty(0) or not stat.S_ISCHR(os.fstat(0).st_mode)
    except OSError:
        return False
