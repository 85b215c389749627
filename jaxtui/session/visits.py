"""Shows the stops to somebody who has attached to the running job, and leaves the job as it was."""

import contextlib
from collections.abc import Callable

from jaxtui.engine import switches
from jaxtui.engine.breakpoints import BREAKPOINTS
from jaxtui.engine.debugger import Debugger
from jaxtui.engine.resume import Continue, Resume, Step
from jaxtui.frontends.tui.client import Client
from jaxtui.frontends.tui.link.channel import LinkClosed
from jaxtui.jax_internals.hooks import cache_keys
from jaxtui.session import visitors
from jaxtui.stops.stop import StopKind


class Visits:
    """The front end while somebody is attached. Only `detach` takes back what they have set."""

    def __init__(self) -> None:
        self._client: Client | None = None
        self._undo: Callable[[], None] | None = None
        self._is_stepping = False

    @property
    def has_visitor(self) -> bool:
        return self._present() is not None or self._is_stepping

    def show(self, debugger: Debugger) -> Resume | None:
        """None if nobody is there."""
        is_theirs = self._is_stepping and debugger.stop.kind in (
            StopKind.STEP,
            StopKind.INTERRUPTED,
        )
        self._is_stepping = False
        while client := self._present():
            is_theirs, self._undo = True, self._undo or _restorer(debugger)
            with contextlib.suppress(LinkClosed):
                resume = client.serve(debugger)
                self._is_stepping = isinstance(resume, Step)
                if BREAKPOINTS.detached:
                    self._undo()
                    self.keep_their_settings()
                    self.close()
                return resume
            debugger.on_yes = None
            self.close()
        return Continue() if is_theirs else None

    def keep_their_settings(self) -> None:
        """Once the job's owner is at a stop, a later `detach` must not undo what they do there."""
        self._undo = None

    def close(self) -> None:
        client, self._client = self._client, None
        if client:
            client.close()
            visitors.see_off()

    def _present(self) -> Client | None:
        if self._client and self._client.is_gone:
            self.close()
        while visitors.is_anyone_waiting():
            self.close()
            self._client = Client(*visitors.take(), on_detach=visitors.ask_for_a_stop)
        return self._client


def _restorer(debugger: Debugger) -> Callable[[], None]:
    """What it returns takes back the breakpoints, options and displays that have been set since."""
    generation, options = cache_keys.current_generation(), switches.count()
    restore_breakpoints, displays = BREAKPOINTS.restorer(), debugger.memory.displays
    shown = displays.copy()
    was_detached = BREAKPOINTS.was_detached and debugger.stop.kind is StopKind.INTERRUPTED

    def restore() -> None:
        restore_breakpoints()
        BREAKPOINTS.detached = was_detached
        displays.clear()
        displays.update(shown)
        switches.take_back_to(options)
        if cache_keys.current_generation() != generation:
            cache_keys.use_generation(generation)

    return restore
