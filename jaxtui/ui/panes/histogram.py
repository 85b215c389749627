"""The selected variable at a glance: a large histogram over its statistics."""

from jaxtui.ui.lines import LineView, wrap
from jaxtui.values.render import histogram_lines, stats_lines
from jaxtui.values.summary import Row
from jaxtui.values.text import Line

_MIN_CHART_HEIGHT = 3


class HistogramPane(LineView):
    def __init__(self) -> None:
        super().__init__(id="histogram")
        self._row: Row | None = None
        self._lines: list[Line] = []

    def show(self, row: Row | None) -> None:
        self._row = row
        self.on_resize()

    def line_at(self, index: int) -> Line:
        return [(" ", "plain"), *self._lines[index]]

    def on_resize(self) -> None:
        row, width = self._row, max(self.size.width - 2, 2)
        self._lines = []
        if row and not row.is_more:
            is_scalar = row.shape == ()
            facts: list[Line] = [[(row.text, "number")]] if is_scalar else stats_lines(row, width)
            self._lines = [part for line in facts for part in wrap(line, width)]
            if row.summary and row.summary.spread and not is_scalar:
                height = max(self.size.height - len(self._lines), _MIN_CHART_HEIGHT)
                self._lines[:0] = histogram_lines(row.summary.spread, width, height)
        self.resize_content(len(self._lines))
