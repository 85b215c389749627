"""The one-line bars at the top and the bottom of the screen."""

from collections.abc import Sequence

from textual import events
from textual.strip import Strip
from textual.widget import Widget

from jaxtui.frontends.tui.app.keys import Hint
from jaxtui.frontends.tui.app.lines import draw, width_of
from jaxtui.render.spans import Line, Span, fit


class Bar(Widget):
    """One line of spans, such as the header."""

    ALLOW_SELECT = False

    def __init__(self, id: str) -> None:
        super().__init__(id=id)
        self._left: Line = ()
        self._right: Line = ()

    def show(self, left: Line, right: Line = ()) -> None:
        self._left, self._right = left, right
        self.refresh()

    def render_line(self, y: int) -> Strip:
        left = fit(self._left, self.size.width - width_of(self._right))
        return draw(self, [*left, *self._right], "strip")


class Footer(Bar):
    """The keys that matter now; a click presses one. The last two are always shown."""

    def __init__(self) -> None:
        super().__init__("footer")
        self._hints: Sequence[Hint] = ()
        self._targets: list[tuple[int, str]] = []

    def show_hints(self, hints: Sequence[Hint]) -> None:
        if hints != self._hints:
            self._hints = hints
            self.on_resize()

    def on_resize(self) -> None:
        hints = list(self._hints)
        while len(hints) > 2 and sum(width_of(_spans(hint)) for hint in hints) > self.size.width:
            del hints[-3]
        line: list[Span] = []
        self._targets = []
        for hint in hints:
            line += _spans(hint)
            self._targets.append((width_of(line), hint.key))
        self.show(line)

    def on_click(self, event: events.Click) -> None:
        if key := next((key for end, key in self._targets if event.x < end), None):
            self.app.simulate_key(key)


def _spans(hint: Hint) -> Line:
    return [(f" {hint.label}", "type"), (f" {hint.meaning} ", "dim")]
