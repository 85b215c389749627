"""The selected array's values as a table. Only the cells near the view cross the link."""

import math
from collections.abc import Callable

from textual import events
from textual.geometry import Region
from textual.strip import Strip

from jaxtui.ui.lines import LineView, draw
from jaxtui.values.render import index_text
from jaxtui.values.summary import Index, Row, Window, table_axes, unravel
from jaxtui.values.text import Line, Role, number

_MARGIN_ROWS, _MARGIN_COLUMNS = 40, 12
_NO_CELLS = Window(0, 0, ())


class GridPane(LineView):
    """The first line holds the column numbers and the last the value under the cursor."""

    def __init__(self, need_cells: Callable[[Row, Region], None]) -> None:
        super().__init__(id="grid")
        self._need_cells = need_cells
        self._row: Row | None = None
        self._down: Index = ()
        self._across: Index = ()
        self._window = _NO_CELLS
        self._asked = Region()
        self._cell_width = 8
        self._cursor = (0, 0)

    def show(self, row: Row | None, is_new_value: bool) -> None:
        old, self._row = self._row, row
        is_same = bool(old and row and (old.path, old.shape) == (row.path, row.shape))
        if is_new_value or not is_same:
            self._window, self._asked = _NO_CELLS, Region()
        self._down, self._across = table_axes(row.shape or () if row else ())
        if not is_same:
            self._cursor, self._cell_width = (0, 0), 3 + len(str(self._columns))
            self.jump_to(0, 0)
        self._fit_content()

    def set_cells(self, window: Window) -> None:
        self._window = window
        widest = max((len(_brief(cell)) for cells in window.cells for cell in cells), default=0)
        if widest + 2 > self._cell_width:
            left, self._cell_width = self._view.x, widest + 2
            self._fit_content()
            self._scroll_to_column(left)
        self.refresh()

    def render_line(self, y: int) -> Strip:
        if reason := self._why_empty():
            return draw(self, [(f" {reason}", "dim")] if y == 0 else [])
        view = self._view
        self._fetch(view)
        if y == 0:
            numbers = (f"{x:>{self._cell_width}}" for x in view.column_range if self._across)
            return draw(self, [(" " * self._label_width + "".join(numbers), "dim")])
        if y == self.room.height - 1:
            return draw(self, self._readout())
        position = view.y + y - 1
        if position not in view.line_range:
            return draw(self, [])
        label = index_text(unravel(position, self._down))[1:-1]
        line: Line = [
            (f"{label:>{self._label_width}}", "dim"),
            *(self._cell_span(x, position) for x in view.column_range),
        ]
        strip = draw(self, line)
        x, cursor_y = self._cursor
        if cursor_y != position or x not in view.column_range:
            return strip
        start = self._label_width + (x - view.x) * self._cell_width + 1
        end = start + self._cell_width - 1
        lit = draw(self, line, "cursor" if self.has_focus else "marked")
        return Strip.join([strip.crop(0, start), lit.crop(start, end), strip.crop(end)])

    def action_step(self, steps: int) -> None:
        self._move(0, steps)

    def action_sideways(self, direction: int) -> None:
        self._move(direction, 0)

    def action_jump(self, direction: int) -> None:
        self._move(direction * self._columns, direction * self._rows)

    def on_click(self, event: events.Click) -> None:
        offset = event.get_content_offset(self)
        if offset is not None and not self._why_empty():
            view = self._view
            x = view.x + (offset.x - self._label_width) // self._cell_width
            if view.contains(x, view.y + offset.y - 1):
                self._move(x - self._cursor[0], view.y + offset.y - 1 - self._cursor[1])

    def on_resize(self) -> None:
        self._fit_content()

    @property
    def _rows(self) -> int:
        return math.prod(self._down)

    @property
    def _columns(self) -> int:
        return math.prod(self._across)

    @property
    def _label_width(self) -> int:
        return len(",".join(str(length - 1) for length in self._down)) + 1

    @property
    def _columns_in_view(self) -> int:
        return max((self.size.width - 1 - self._label_width) // self._cell_width, 1)

    @property
    def _view(self) -> Region:
        left, top = self.scroll_offset
        view = Region(left // self._cell_width, top, self._columns_in_view, self.room.height - 2)
        return view.intersection(Region(0, 0, self._columns, self._rows))

    def _why_empty(self) -> str:
        if self._row is None or self._row.shape is None:
            return "Select an array to see its values."
        return "The array is empty." if 0 in self._row.shape else ""

    def _fit_content(self) -> None:
        if self._why_empty():
            self.resize_content(0)
            return
        hidden = max(self._columns - self._columns_in_view, 0)
        width = self.size.width + hidden * self._cell_width if hidden else 0
        self.resize_content(self._rows + 2, width)

    def _move(self, right: int, down: int) -> None:
        x = max(0, min(self._cursor[0] + right, self._columns - 1))
        y = max(0, min(self._cursor[1] + down, self._rows - 1))
        self._cursor = x, y
        self._scroll_to_column(min(self._view.x, x))
        self.jump_to(y=max(min(self.scroll_offset.y, y), y - self.room.height + 3))
        self.refresh()

    def _scroll_to_column(self, left: int) -> None:
        """Start the view at `left`, or further right if the cursor is there."""
        self.jump_to(x=max(left, self._cursor[0] - self._columns_in_view + 1) * self._cell_width)

    def _fetch(self, view: Region) -> None:
        if self._row and view and not self._asked.contains_region(view):
            margin = _MARGIN_ROWS, _MARGIN_COLUMNS, _MARGIN_ROWS, _MARGIN_COLUMNS
            self._asked = view.grow(margin).intersection(Region(0, 0, self._columns, self._rows))
            self._need_cells(self._row, self._asked)

    def _cell(self, x: int, y: int) -> str:
        x, y = x - self._window.left, y - self._window.top
        cells = self._window.cells
        return cells[y][x] if 0 <= y < len(cells) and 0 <= x < len(cells[y]) else ""

    def _cell_span(self, x: int, y: int) -> tuple[str, Role]:
        text = _brief(self._cell(x, y))
        return f"{text:>{self._cell_width}}", _role(text)

    def _readout(self) -> Line:
        x, y = self._cursor
        index = unravel(y, self._down) + unravel(x, self._across)
        text = self._cell(x, y)
        return [(f" {index_text(index)} = ", "dim"), (text, _role(text))] if text else []


def _brief(cell: str) -> str:
    if "." not in cell:
        return cell
    try:
        if not cell.endswith("j"):
            return number(float(cell), 4)
        value = complex(cell)
        imaginary = number(value.imag)
        return f"{number(value.real)}{'' if imaginary[0] == '-' else '+'}{imaginary}j"
    except ValueError:
        return cell


def _role(text: str) -> Role:
    if "NaN" in text or "inf" in text:
        return "trouble"
    return "dim" if text in ("0", "False") else "plain"
