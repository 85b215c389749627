"""Chooses where a stop is shown: in the app, in line mode, in another terminal, or in a dump."""

import contextlib
import functools
import os
import stat
from typing import Any

from jaxtui.engine.pause import Pause, Resume
from jaxtui.jax_internals.callback import Origin
from jaxtui.link import turns, workers
from jaxtui.link.app_process import discard_unused
from jaxtui.link.channel import LinkClosed
from jaxtui.link.log import warn
from jaxtui.link.terminal import Terminal
from jaxtui.prompt.jdb import run_as_jdb
from jaxtui.prompt.line_mode import run_in_notebook, run_line_mode
from jaxtui.session.app import App
from jaxtui.session.dumper import Dumper
from jaxtui.session.hosts import Host, Notebook, Pytest, find_host
from jaxtui.session.quitting import Ending, Quitting
from jaxtui.session.waiting import NobodyCame, Waiter
from jaxtui.values.settings import MODES, ui_mode


class FrontEnds:
    def __init__(self) -> None:
        self._app: App | None = None
        self._app_died = False
        self._host: Host | None = None
        self._warn_once = functools.cache(warn)
        self._dumper, self._waiter = Dumper(self._warn_once), Waiter(self._warn_once)

    def mode(self) -> str:
        if (mode := ui_mode()) not in MODES:
            self._warn_once(f"JAXTUI_UI={mode} is not one of {', '.join(MODES)}. Using auto.")
            return "auto"
        return mode

    def show(self, pause: Pause, jdb_keywords: dict[str, Any] | None) -> Resume:
        if jdb_keywords:
            self.close()
            return run_as_jdb(pause, jdb_keywords)
        host = self._host = find_host(self._host)
        with host.paused() if host else contextlib.nullcontext():
            return self._show(pause, self.mode(), host)

    def show_on(self, terminal: Terminal, pause: Pause, lingers: bool = True) -> Resume:
        if not self._app_died:
            try:
                self._app = self._app or App(terminal)
                return self._app.show(pause, lingers)
            except (LinkClosed, OSError) as error:
                app, self._app, self._app_died = self._app, None, True
                ending = app.close() if app else f"could not be started ({error})"
                warn(f"the app {ending}. Going on in line mode.")
        with turns.held(), terminal.as_input() as stream:
            return run_line_mode(pause, stream)

    def quit(self, origin: Origin, as_jdb: bool) -> Ending:
        self.close()
        if workers.parent():
            workers.end_parent()
        host = self._host = find_host(self._host)
        if host is None:
            return Quitting(origin)
        return host.exit_as_jdb(origin) if as_jdb else host.quit(origin)

    def close(self) -> None:
        self._waiter.close()
        discard_unused()
        app, self._app = self._app, None
        if app:
            app.close()

    def _show(self, pause: Pause, mode: str, host: Host | None) -> Resume:
        if mode == "dump":
            return self._dump(pause)
        if mode == "wait":
            return self._wait(pause)
        if isinstance(host, Notebook):
            why = host.why_no_input
            return self._dump(pause, why) if why else run_in_notebook(pause)
        if isinstance(host, Pytest) and host.is_worker:
            return self._dump(pause, "a worker of pytest-xdist has no terminal of its own.")
        is_dumb = mode == "auto" and os.environ.get("TERM") == "dumb"
        if mode == "plain" or (is_dumb and _has_input()):
            self.close()
            self._expect_a_person()
            if workers.parent():
                return self._in_worker(pause)
            with turns.held() if os.isatty(0) else contextlib.nullcontext():
                return run_line_mode(pause)
        terminal = None if is_dumb else Terminal.find()
        if terminal is None:
            return self._dump(pause)
        if not _is_ours(terminal, may_wait_for_fg=mode == "tui"):
            return self._dump(pause, "the program is not in the foreground of its terminal.")
        self._expect_a_person()
        # pytest moves descriptors 1 and 2 about between tests, so they must be back by then.
        return self.show_on(terminal, pause, lingers=host is None)

    def _in_worker(self, pause: Pause) -> Resume:
        """The parent may have read all the input ahead, so its end is no `q` here."""

        def at_end() -> Resume:
            warn(f"worker {os.getpid()} has no more input, and goes on without stopping.")
            pause.breakpoints.detached = True
            return Resume.CONTINUE

        with turns.held():
            if workers.has_quit:
                return Resume.QUIT
            resume = run_line_mode(pause, workers.inherited_input(), at_end)
            if resume is Resume.QUIT:
                workers.has_quit.set()
            return resume

    def _wait(self, pause: Pause) -> Resume:
        if self._dumper.is_spent(pause.stop) and not self._waiter.is_attached:
            return self._dump(pause)  # Nobody came, time after time.
        self._expect_a_person()
        try:
            return self._waiter.show(pause)
        except NobodyCame as error:
            self._dumper.save(pause, is_announced=True, why=str(error))
            return Resume.CONTINUE

    def _dump(self, pause: Pause, why: str = "") -> Resume:
        discard_unused()
        if self._app:
            self.close()  # Else the report would wait behind its screen.
        if isinstance(self._host, Pytest) and not self._dumper.is_spent(pause.stop):
            self._host.start_line()
        self._dumper.save(pause, why=why)
        return Resume.CONTINUE

    def _expect_a_person(self) -> None:
        if isinstance(self._host, Pytest):
            self._host.start_line()
            self._host.lift_time_limits()


def _is_ours(terminal: Terminal, may_wait_for_fg: bool) -> bool:
    """Wait for our turn at the terminal. By then the shell may have taken it back."""
    if not (may_wait_for_fg or terminal.is_foreground()):
        return False
    turns.take()
    if may_wait_for_fg or terminal.is_foreground():
        return True
    turns.give_up()
    return False


def _has_input() -> bool:
    """False if standard input is closed or /dev/null, as in a batch job."""
    try:
        return os.isatty(0) or not stat.S_ISCHR(os.fstat(0).st_mode)
    except OSError:
        return False
