"""The error of a comparison along the program, with a cursor that the source follows."""

from collections.abc import Callable, Sequence
from typing import ClassVar

from textual import events
from textual.binding import Binding, BindingType

from jaxtui.frontends.tui.app.lines import LineView
from jaxtui.frontends.tui.link import messages
from jaxtui.render.errors import column_of, error_chart, point_lines
from jaxtui.render.spans import Line, fit, joined, lines_of
from jaxtui.stops.comparison import ErrorPoint

NO_CURVE = "At a stop of jaxtui.compare, this has the error."
_ROOMY_FROM = 7


class ErrorPane(LineView):
    """One point for each run of a line. It takes the place of the frames at a divergence."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "to_blamed", show=False, priority=True)
    ]

    def __init__(self, request: Callable[[messages.Request], None]) -> None:
        super().__init__(id="error")
        self._request = request
        self._curve: Sequence[ErrorPoint] = ()
        self._blamed: int | None = None
        self._position: int | None = None
        self._cursor = 0
        self._lines: list[Line] = []

    def show(self, paused: messages.Paused) -> None:
        position = paused.timeline.position if paused.timeline else None
        if paused.curve != self._curve:
            self._curve, self._blamed = paused.curve, paused.blamed
            self._cursor = paused.blamed or 0
        elif position == self._position or not self._curve:
            return
        elif not self.has_focus:  # A step. The user's own moves may be ahead of the answers.
            rows = (row for row, point in enumerate(self._curve) if point.position == position)
            self._cursor = next(rows, self._cursor)
        self._position = position
        self._lay_out()

    def on_resize(self) -> None:
        self._lay_out()

    def line_at(self, index: int) -> Line:
        return self._lines[index]

    def action_step(self, steps: int) -> None:
        self._move_to(self._cursor + steps)

    def action_sideways(self, direction: int) -> None:
        self.action_step(direction)

    def action_page(self, direction: int) -> None:
        self.action_step(direction * max(len(self._curve) // 10, 1))

    def action_to_blamed(self) -> None:
        self._move_to(self._blamed or 0)

    def on_click(self, event: events.Click) -> None:
        if (offset := event.get_content_offset(self)) and (count := len(self._curve)):
            columns = [column_of(row, count, self._width) for row in range(count)]
            self._move_to(min(range(count), key=lambda row: abs(columns[row] - offset.x)))

    @property
    def _width(self) -> int:
        return max(self.size.width - 1, 12)

    def _move_to(self, row: int) -> None:
        if self._curve:
            self._cursor = min(max(row, 0), len(self._curve) - 1)
            self._lay_out()
            if self._curve[self._cursor].position is not None:
                self._request(messages.RequestErrorPoint(self._cursor))

    def _lay_out(self) -> None:
        self._lines, self.border_subtitle = lines_of(f" {NO_CURVE}", "dim"), ""
        if curve := self._curve:
            told = point_lines(curve[self._cursor])
            told = told if self.size.height >= _ROOMY_FROM else [joined(told[::-1])]
            height = max(self.size.height - len(told), 2)
            self._lines = error_chart(curve, self._width, height, self._cursor)
            self._lines += [fit([(" ", "plain"), *line], self._width) for line in told]
            self.border_subtitle = f"← {self._cursor + 1} of {len(curve)} →"
            if self._blamed not in (None, self._cursor):
                self.border_subtitle += "  enter: back to the stop"
        self.resize_content(len(self._lines))
