"""Shows the stops to somebody who has attached to the running job, and leaves the job as it was."""

import contextlib
from collections.abc import Callable

from jaxtui.engine import switches
from jaxtui.engine.breakpoints import BREAKPOINTS, BreakpointState
from jaxtui.engine.debugger import Debugger
from jaxtui.engine.resume import Continue, Resume
from jaxtui.frontends.tui.client import Client
from jaxtui.frontends.tui.link.channel import LinkClosed
from jaxtui.jax_internals.hooks import cache_keys
from jaxtui.session import arrivals


class Visits:
    """One who leaves without `detach` leaves what they have set, for the job's own front end."""

    def __init__(self) -> None:
        self._client: Client | None = None
        self._undo: Callable[[], None] | None = None

    def show(self, debugger: Debugger) -> Resume | None:
        """None if nobody is there."""
        was_visited = False
        while client := self._present():
            was_visited, self._undo = True, self._undo or _restorer()
            with contextlib.suppress(LinkClosed):
                resume = client.serve(debugger)
                if BREAKPOINTS.detached:
                    undo, self._undo = self._undo, None
                    undo()
                    self.close()
                return resume
            debugger.on_yes = None
            self.close()
        return Continue() if was_visited else None

    def close(self) -> None:
        client, self._client = self._client, None
        if client:
            client.close()
            arrivals.see_off()

    def _present(self) -> Client | None:
        if self._client and self._client.is_gone:
            self.close()
        while arrivals.is_anyone_waiting():
            self.close()
            self._client = Client(*arrivals.take())
        return self._client


def _restorer() -> Callable[[], None]:
    """What it returns takes back the breakpoints and the options that have been set since."""
    generation, specs = cache_keys.current_generation(), list(BREAKPOINTS.specs)
    rows = {p: (p.spec, p.trigger, p.state, p.condition, p.skips) for p in BREAKPOINTS}
    options = switches.count()

    def restore() -> None:
        BREAKPOINTS.detached = False
        for point in [*BREAKPOINTS, *rows]:
            if point in rows:
                point.spec, point.trigger, point.state, point.condition, point.skips = rows[point]
            elif point.spec:
                point.state = BreakpointState.CLEARED
        # A row that is cleared still refers to its spec.
        BREAKPOINTS.specs[:] = [x for x in BREAKPOINTS.specs if x in specs or x.found_in]
        switches.take_back_to(options)
        if cache_keys.current_generation() != generation:
            cache_keys.use_generation(generation)

    return restore
