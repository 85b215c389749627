"""For tests: collect the stops of a piece of code, and drive the app on one of them."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Iterator
from typing import TYPE_CHECKING

import jax

from jaxtui.capture.lines import PLANTER
from jaxtui.engine.memory import Memory
from jaxtui.engine.pause import Pause, Resume
from jaxtui.engine.serving.server import Server
from jaxtui.engine.threads import spawn
from jaxtui.link.channel import Channel, LinkClosed
from jaxtui.session import Session, session_replaced
from jaxtui.values.stop import Stop

if TYPE_CHECKING:
    from textual.pilot import Pilot

__all__ = ["collect_stops", "pilot", "screen_text", "settle"]


@contextlib.contextmanager
def collect_stops() -> Iterator[list[Stop]]:
    """Yield a list that gets each stop of the code in the block, in place of a debugger.

    The list is complete once the block has ended. Hits are counted from 1 in each block.
    """
    stops: list[Stop] = []

    def collect(pause: Pause) -> Resume:
        stops.append(pause.stop)
        return Resume.CONTINUE

    with session_replaced(Session(collect, keeps=False)):
        try:
            yield stops
        finally:
            jax.effects_barrier()


@contextlib.asynccontextmanager
async def pilot(*stops: Stop, size: tuple[int, int] = (120, 40)) -> AsyncIterator["Pilot[None]"]:
    """Open the app on a stop, with no terminal, and yield Textual's pilot for it.

    `c` goes on to the next of the stops. The app ends after the last one, or on `q`.
    """
    from jaxtui.ui.app import DebuggerApp
    from jaxtui.ui.preferences import Preferences

    if not stops:
        raise TypeError("pilot() needs a stop: take one from collect_stops()")
    ours, theirs = map(Channel, socket.socketpair())
    app = DebuggerApp(theirs, Preferences())
    spawn(lambda: _serve(stops, ours))
    try:
        async with app.run_test(size=size) as driver:
            await settle(driver)
            yield driver
    finally:
        theirs.close()


async def settle(pilot: "Pilot[None]", timeout: float = 60) -> None:
    """Wait until the app has every answer that it asked for, and has drawn them."""
    from jaxtui.ui.app import DebuggerApp

    app = pilot.app
    assert isinstance(app, DebuggerApp)
    async with asyncio.timeout(timeout):
        # Drawing may ask for more, so the app must be idle twice in a row.
        was_idle = False
        while app.is_running:
            await pilot.pause()
            if was_idle and app.is_idle:
                return
            was_idle = app.is_idle


def screen_text(pilot: "Pilot[None]") -> str:
    """What the screen shows, as plain text."""
    strips = pilot.app.screen._compositor.render_strips()
    return "\n".join(strip.text.rstrip() for strip in strips)


def _serve(stops: tuple[Stop, ...], channel: Channel) -> None:
    server, memory = Server(channel), Memory()
    with contextlib.closing(channel), contextlib.suppress(LinkClosed):
        for stop in stops:
            resume = server.serve(Pause(stop, memory.breakpoints.of(stop), memory, PLANTER))
            if resume is Resume.QUIT or memory.breakpoints.detached:
                return
            memory.past.keep(stop)
