"""The app of `jaxtui attach`. The terminal is its own, and the job outlives it."""

from dataclasses import replace
from typing import ClassVar

from textual.binding import Binding, BindingType

from jaxtui.frontends.tui.app.app import DebuggerApp
from jaxtui.frontends.tui.app.driver import LendableDriver
from jaxtui.frontends.tui.app.preferences import Preferences
from jaxtui.frontends.tui.link import messages
from jaxtui.frontends.tui.link.channel import Channel


class AttachedApp(DebuggerApp):
    """The app in a terminal of its own, which can be left without ending the job."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("ctrl+d", "leave", show=False, priority=True)]

    def __init__(
        self, channel: Channel, preferences: Preferences, pid: int, was_running: bool
    ) -> None:
        super().__init__(channel, preferences, driver_class=LendableDriver)
        self._pid, self._was_running = pid, was_running

    def action_interrupt(self) -> None:
        if self._is_paused:
            super().action_interrupt()
        else:
            self.action_leave()

    async def action_quit(self) -> None:
        """While the job runs, it would wait in the socket and end the job at its next stop."""
        if self._is_paused:
            await super().action_quit()
        else:
            self.action_leave()

    def action_leave(self) -> None:
        state = "stays paused" if self._is_paused else "runs on, and will wait at its next stop"
        state = "runs on" if self._was_running else state
        self._leave(f"process {self._pid} {state}. To come back: jaxtui attach {self._pid}")

    def _hear(self, message: object) -> None:
        if isinstance(message, messages.Paused):
            ways = (
                "`detach` leaves it as it was" if self._was_running else "ctrl+d leaves it paused"
            )
            notice = f"Attached to process {self._pid}. {ways}; q ends it."
            message = replace(message, notices=(notice, *message.notices))
        super()._hear(message)

    def _leave(self, farewell: str = "") -> None:
        # The job's last word may still be on its way through the app's queue.
        self.call_later(self._leave_now, farewell)

    def _leave_now(self, farewell: str) -> None:
        other = "another terminal has attached" if self._is_paused else "stops no more"
        other = "runs on" if self._was_running and not self._is_paused else other
        super()._leave(farewell or f"process {self._pid} has ended, or {other}.")
