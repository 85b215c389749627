"""The one screen: its panes, its bars, and what the keys do."""

import os
from collections.abc import Callable, Sequence
from typing import ClassVar

from textual import events
from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import Horizontal
from textual.content import Content
from textual.screen import Screen
from textual.widget import Widget
from textual.widgets import Static

from jaxtui.link import messages
from jaxtui.ui import keys
from jaxtui.ui.bars import Bar, Footer
from jaxtui.ui.browser import Browser
from jaxtui.ui.help import HelpScreen
from jaxtui.ui.layout import Layout
from jaxtui.ui.panes.console import ConsolePane
from jaxtui.ui.panes.output import OutputPane
from jaxtui.ui.preferences import Preferences
from jaxtui.values.text import Line, joined


class DebuggerScreen(Screen[None]):
    AUTO_FOCUS = "#variables"
    BINDINGS: ClassVar[list[BindingType]] = keys.bindings()

    def __init__(
        self, send: Callable[[object], None], preferences: Preferences, spools: Sequence[int]
    ) -> None:
        super().__init__()
        self.browser = browser = Browser(send, self._show_place)
        self.console = ConsolePane(send, preferences)
        self.output = OutputPane(spools)
        panes = [browser.frames, browser.source, browser.variables, browser.histogram, browser.grid]
        self._panes: dict[str, Widget] = {
            str(pane.id): pane for pane in (*panes, self.console, self.output)
        }
        self._arrangement = Layout(self._panes)
        self._header = Bar("header")
        self._notices = Static(id="notices")
        self._footer = Footer()
        self._status = ""
        self._notices_shown: Sequence[str] = ()

    @property
    def commands(self) -> Sequence[messages.CommandInfo]:
        return self.browser.paused.commands if self.browser.paused else ()

    def compose(self) -> ComposeResult:
        for pane in self._panes.values():
            pane.add_class("pane")
            pane.auto_links = False
        frames, source, variables, histogram, grid, console, output = self._panes.values()
        yield self._header
        yield self._notices
        yield Horizontal(frames, source, id="top")
        yield Horizontal(variables, histogram, grid, id="middle")
        yield Horizontal(console, output, id="bottom")
        yield self._footer

    def on_mount(self) -> None:
        self._fit()
        self._show_place()

    def on_resize(self) -> None:
        self._fit()

    def on_descendant_focus(self, event: events.DescendantFocus) -> None:
        self._show_hints()

    def show_status(self, status: str) -> None:
        if status != self._status:
            self._status = status
            self._show_place()

    def read_output(self) -> None:
        if self.output.read_more() and not self.output.display:
            self._arrangement.badge("output", "●")

    def action_command(self, line: str) -> None:
        self.console.run_line(line)

    def action_enter(self, line: str) -> None:
        self.action_show("console")
        self.console.run_line(line, typed=True)

    def action_type(self, text: str) -> None:
        self.action_show("console")
        if text:
            self.console.prompt.prefill(text)

    def action_frame(self, direction: int) -> None:
        self.browser.select_frame(self.browser.frames.neighbour(direction))

    def action_lane(self, which: str) -> None:
        self.console.run_line(f"lane {which}")

    def action_add_breakpoint(self) -> None:
        """The first press goes to the source, where the cursor can be seen and moved."""
        if self._pane != "source":
            self.action_show("source")
        elif place := self.browser.line_under_cursor:
            self.console.run_line(f"b {place}")

    def action_toggle_libraries(self) -> None:
        self.browser.frames.toggle_libraries()
        if not self.browser.frames.display:
            self.action_show("frames")

    def action_show(self, name: str) -> None:
        self._arrangement.bring_to_front(name)
        # Beside the variables, a histogram is best left to follow their cursor.
        self._focus("variables" if name == "histogram" and self.browser.variables.display else name)
        if name == "output":
            self._arrangement.badge("output", "")

    def action_cycle(self, direction: int) -> None:
        order = self._arrangement.order
        name = order[(order.index(self._pane) + direction) % len(order)]
        self.action_show(name)
        self._focus(name)

    def action_zoom(self) -> None:
        self._set_zoom(None if self._arrangement.is_zoomed else self._pane)

    def action_back(self) -> None:
        self._set_zoom(None)
        self.action_show("variables")

    def action_help(self) -> None:
        self.app.push_screen(HelpScreen(self.commands))

    @property
    def _pane(self) -> str:
        chain = self.focused.ancestors_with_self if self.focused else []
        return next((str(node.id) for node in chain if node.id in self._panes), "variables")

    def _focus(self, name: str) -> None:
        # `Widget.focus` takes effect later, after keys that are meant for the widget.
        self.set_focus(self.console.prompt if name == "console" else self._panes[name], False)

    def _set_zoom(self, name: str | None) -> None:
        self._arrangement.zoom(name)
        self.set_class(name is not None, "zoomed")

    def _fit(self) -> None:
        self._arrangement.bring_to_front(self._pane)
        self._arrangement.fit(self.app.size)
        self.set_class(self._arrangement.is_narrow, "narrow")

    def _show_hints(self) -> None:
        has_lanes = self.browser.paused is not None and self.browser.paused.lanes
        by_pane = {"console": keys.CONSOLE_HINTS, "source": keys.SOURCE_HINTS}
        self._footer.show_hints(
            by_pane.get(self._pane, keys.LANE_HINTS if has_lanes else keys.HINTS)
        )

    def _show_place(self) -> None:
        self._show_hints()
        parts: list[Line] = []
        if self.browser.on_display:
            paused, index = self.browser.on_display
            place = paused.frames[0]
            is_trouble = paused.cause.rpartition(": ")[2].startswith(
                ("nan in ", "inf in ", "nonfinite in ")
            )
            parts = [
                [
                    (f"{os.path.basename(place.filename)}:{place.lineno} ", "name"),
                    (place.function, "function"),
                ],
                [(paused.cause, "trouble" if is_trouble else "plain")] if paused.cause else [],
                [(" · ".join(paused.coordinates), "plain")] if paused.coordinates else [],
            ]
            frame = paused.frames[index]
            self._arrangement.badge("variables", f"({frame.note})" if frame.note else "")
            self.browser.variables.border_subtitle = Content(frame.function)
            self._show_notices(paused.notices)
        status: Line = [(f" {self._status} ", "notice")] if self._status else []
        self._header.show([(" jaxtui  ", "bar"), *joined(parts, " · ")], status)

    def _show_notices(self, notices: Sequence[str]) -> None:
        if notices != self._notices_shown:
            self._notices_shown = notices
            self._notices.update(Content("\n".join(notices)))
            self._notices.display = bool(notices)
