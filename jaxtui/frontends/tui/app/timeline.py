"""One line that shows where a stop is in its recording. Height is the depth of calls."""

from textual.strip import Strip

from jaxtui.frontends.tui.app.bars import Bar
from jaxtui.frontends.tui.app.lines import draw
from jaxtui.frontends.tui.link.messages import TimelineView
from jaxtui.render.spans import Line, Role, Span, fit

_HEIGHTS = "▁▂▃▄▅▆"


class TimelineBar(Bar):
    """Where a step is in its recording."""

    def __init__(self) -> None:
        super().__init__("timeline")
        self._view: TimelineView | None = None
        self.display = False

    def show_timeline(self, view: TimelineView | None) -> None:
        if view != self._view:
            self._view, self.display = view, view is not None
            self.refresh()

    def render_line(self, y: int) -> Strip:
        line = timeline_line(self._view, self.size.width) if self._view else []
        return draw(self, fit(line, self.size.width))


def timeline_line(view: TimelineView, width: int) -> Line:
    count = f"{view.count:,}"
    label = f" step {view.position + 1:>{len(count)},} of {count}  "
    has_trouble = any(view.troubled)
    legend = "  ! NaN or inf " if has_trouble else " "
    room, parts = max(width - len(label) - len(legend), 1), len(view.depths)
    here = room * (2 * view.position + 1) // (2 * view.count)
    deepest = max(*view.depths, 3)
    cells: list[Span] = []
    for column in range(room):
        first = parts * column // room
        run = slice(first, max(parts * (column + 1) // room, first + 1))
        height = _HEIGHTS[(max(view.depths[run]) - 1) * (len(_HEIGHTS) - 1) // (deepest - 1)]
        role: Role = "bar" if column < here else "dim"
        # Red alone would be lost without colour, so a run of trouble also begins with a mark.
        if any(view.troubled[run]):
            height, role = height if cells and cells[-1][1] == "trouble" else "!", "trouble"
        cells.append((height, role))
    cells[here] = "█", "notice"
    return [(label, "plain"), *cells, (legend, "trouble")]
