"""One debugging session per process: it queues the hits and shows each stop in a front end."""

import atexit
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from jaxtui.engine.commands.stepping import move
from jaxtui.engine.memory import Memory
from jaxtui.engine.pause import NO_STEPS, CommandError, Motion, Pause, Resume, Steps
from jaxtui.engine.threads import is_helper, on_main_thread
from jaxtui.engine.triggers import Trigger
from jaxtui.jax_internals import signals
from jaxtui.jax_internals.cache_keys import traced_apart
from jaxtui.jax_internals.callback import Origin, muting
from jaxtui.jax_internals.processes import this_process
from jaxtui.jax_internals.shutdown import wait_for_callbacks
from jaxtui.link.log import warn
from jaxtui.session.front_ends import FrontEnds
from jaxtui.session.quitting import Ending, exit_now
from jaxtui.session.unwinding import raise_from_stop
from jaxtui.values.stop import Planter, Stop
from jaxtui.values.text import error_text


@dataclass(frozen=True)
class Hit:
    """The program has reached a breakpoint. Whether that is a stop is yet to be decided."""

    filename: str
    lineno: int
    trigger: Trigger
    capture: Callable[[], Stop]
    origin: Origin
    problems: Sequence[str] = ()
    jdb_keywords: dict[str, Any] | None = None
    planter: Planter | None = None
    launch: tuple[int, int] | None = None
    steps: Steps = NO_STEPS
    motion: Motion | None = None
    """A step to make in the stop's recording before it is shown."""
    is_held_back: Callable[[], bool] = lambda: False
    is_last: bool = False
    """The program is ending anyway, and `q` must not change how."""


class _ExitAsJdb(BaseException):
    """jdb raises a plain SystemExit at `q`, which the program may catch, and stop again."""


class Session:
    def __init__(self, show: Callable[[Pause], Resume] | None = None, keeps: bool = True) -> None:
        """`show` takes the place of the front ends. `keeps` is whether there are earlier stops."""
        self._show, self._keeps = show, keeps
        self._front_ends = FrontEnds()
        self.memory = Memory()
        self.breakpoints = self.memory.breakpoints
        self._hints_given: set[str] = set()
        self._turn = threading.Lock()
        self._quitting: Ending | None = None

    @property
    def is_off(self) -> bool:
        return self.breakpoints.detached or (not self._show and self._front_ends.mode() == "off")

    def handle(self, hit: Hit) -> Pause | None:
        """Return the pause as it was left, if there was one."""
        if signals.is_leaving(hit.origin.caller) or getattr(_this_thread, "ignores", False):
            return None
        try:
            return self._take_turn(hit)
        except signals.Interrupted as interruption:
            self._front_ends.close()
            error = interruption.__cause__ or interruption
        except _ExitAsJdb:
            error = SystemExit(0)
        raise_from_stop(hit.origin, error)
        return None

    def _take_turn(self, hit: Hit) -> Pause | None:
        pause = None
        with self._turn:
            if self._quitting and self._quitting.is_over:  # It ended only a notebook's cell.
                self._quitting = None
            if not (self._quitting or self.breakpoints.detached or hit.is_held_back()):
                resume = Resume.CONTINUE
                with faults_reported():
                    if pause := self._pause_if_due(hit):
                        resume = self._visit(pause, hit)
                if resume is Resume.QUIT and not hit.is_last:
                    as_jdb = bool(hit.jdb_keywords)
                    if as_jdb and on_main_thread() and hit.origin.caller:
                        raise _ExitAsJdb
                    self._quitting = self._front_ends.quit(hit.origin, as_jdb)
            quitting = self._quitting
        if quitting:
            quitting.leave(hit.origin)
        return pause

    def exit_despite_stop(self, error: BaseException) -> None:
        """A signal's handler ends the program, which would wait for a stop on another thread."""
        shown = self.memory.shown

        def at_exit() -> None:
            if self._turn.locked() and self.memory.shown == shown and not self._quitting:
                atexit.unregister(at_exit)
                atexit.unregister(_close)
                exit_now(status if isinstance(status, int) else 1, runs_exit_handlers=True)

        if isinstance(error, SystemExit) and self._turn.locked():
            status = error.code or 0
            atexit.register(at_exit)

    def close(self) -> None:
        """At exit. Computations that the main thread ran ahead of may still stop."""
        try:
            if not self._quitting:
                with suppress(KeyboardInterrupt):
                    wait_for_callbacks()
        finally:
            self._front_ends.close()

    def _pause_if_due(self, hit: Hit) -> Pause | None:
        point = self.breakpoints.at(hit.filename, hit.lineno, hit.trigger)
        stop = point.consider(hit.capture, hit.problems)
        if stop is None:
            return None
        if hit.trigger.kind == "step":
            stop = self.memory.in_chosen_lane(stop)
        hints = [hint for hint in stop.hints if hint not in self._hints_given]
        self._hints_given.update(hints)
        stop = replace(
            stop,
            notices=(*stop.notices, *hints),
            curves=self.memory.watches.curves(),
            layers=self.memory.layers.snapshot(hit.launch),
            process=this_process().index,
        )
        return Pause(stop, point, self.memory, hit.planter, hit.steps)

    def _visit(self, pause: Pause, hit: Hit) -> Resume:
        stop, resume = pause.stop, None
        self.memory.shown += 1
        with suppress(CommandError):  # There is no line before the first.
            resume = move(pause, hit.motion) if hit.motion else None
        if resume is None:
            show = self._show or (lambda pause: self._front_ends.show(pause, hit.jdb_keywords))
            with signals.relayed(is_stop=True):
                resume = show(pause)
        if resume is Resume.STEP and pause.motion and hit.steps.go:
            hit.steps.go(pause.motion)
        if resume is not Resume.QUIT and self._keeps and pause.was_seen:
            try:
                self.memory.past.keep(stop)
            except Exception as error:
                warn(f"could not keep this stop for later ({error_text(error)}).")
        return resume


@contextmanager
def faults_reported(raising: type[Exception] | tuple[()] = ()) -> Iterator[None]:
    """A fault of ours must not end a run that may have taken days."""
    try:
        yield
    except raising:
        raise
    except Exception as error:
        if signals.is_from_a_handler(error):
            raise
        warn(f"could not stop here ({error_text(error)}). The program goes on.")


_sessions = [Session()]
_this_thread = threading.local()


def current_session() -> Session:
    return _sessions[-1]


def is_ignored() -> bool:
    """Whether this thread's breakpoints do nothing: all are off, or it is the debugger's own."""
    return is_helper() or getattr(_this_thread, "ignores", False) or current_session().is_off


@contextmanager
def breakpoints_ignored() -> Iterator[None]:
    """What this thread calls in the block has no stops and no watches. Other threads' have."""
    before, _this_thread.ignores = getattr(_this_thread, "ignores", False), True
    try:
        with traced_apart("no probes"), muting():
            yield
    finally:
        _this_thread.ignores = before


@contextmanager
def session_replaced(session: Session) -> Iterator[None]:
    _sessions.append(session)
    try:
        yield
    finally:
        _sessions.remove(session)


def _start_afresh() -> None:
    """A forked child has neither the app nor the thread that may hold the lock."""
    _sessions[0] = Session()


def _close() -> None:
    _sessions[0].close()


atexit.register(_close)
signals.on_raise.append(lambda error: current_session().exit_despite_stop(error))
os.register_at_fork(after_in_child=_start_afresh)
