"""Keeps the frames, source, variables, histogram and grid on one stop and one frame."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from textual.content import Content
from textual.geometry import Region

from jaxtui.link import messages
from jaxtui.ui.panes.frames import FramesPane
from jaxtui.ui.panes.grid import GridPane
from jaxtui.ui.panes.histogram import HistogramPane
from jaxtui.ui.panes.source import SourcePane
from jaxtui.ui.panes.variables import VariablesPane
from jaxtui.values.summary import Path, Row


class Browser:
    def __init__(self, send: Callable[[object], None], changed: Callable[[], None]) -> None:
        self._send = send
        self._changed = changed
        self.frames = FramesPane(self.select_frame)
        self.source = SourcePane()
        self.variables = VariablesPane(self._select_row, self._show_children, self._need_summaries)
        self.histogram = HistogramPane()
        self.grid = GridPane(self._need_cells)
        self.paused: messages.Paused | None = None
        self._frame = 0
        self.on_display: tuple[messages.Paused, int] | None = None
        """The stop and frame that the panes show. They lag until the program has answered."""
        self._annotations: Sequence[messages.Annotation] = ()
        self._asked: set[Path] = set()
        self._values_changed = False
        # Per function, so that a loop's next stop opens as the last one was left.
        self._shown: defaultdict[object, dict[Path, int]] = defaultdict(dict)
        self._cursors: dict[object, Path] = {}

    @property
    def is_behind(self) -> bool:
        return self.paused is not None and self.on_display != (self.paused, self._frame)

    def open(self, paused: messages.Paused) -> None:
        self.paused, self._frame = paused, paused.frame
        self.reload()

    def point_at(self, paused: messages.Paused) -> None:
        if paused.culprit:
            frame = paused.frames[paused.frame]
            self._cursors[frame.filename, frame.function] = (paused.culprit,)

    @property
    def line_under_cursor(self) -> str | None:
        if self.on_display is None:
            return None
        paused, frame = self.on_display
        return f"{paused.frames[frame].filename}:{self.source.cursor + 1}"

    def select_frame(self, frame: int) -> None:
        if self.paused and frame != self._frame:
            self._send(messages.SelectFrame(self.paused.stop, frame))
            self.follow(frame)

    def follow(self, frame: int) -> None:
        self._frame = frame
        if self.paused:
            self.frames.show(self.paused.frames, frame)
        self.reload()

    def reload(self, values_changed: bool = True) -> None:
        self._values_changed |= values_changed
        if self.paused:
            shown = list(self._shown[self._function].items())
            self._send(messages.AskFrame(self.paused.stop, self._frame, shown))

    def stop_waiting(self) -> None:
        """The program is slow to answer: show nothing, rather than the values of another frame."""
        if self.paused and self.is_behind:
            empty = messages.FrameView(self.paused.stop, self._frame, (), (), (), 0, "reading…", ())
            self._display(self.paused, empty, "reading…")

    def receive(self, message: messages.FrameView | messages.Summarized | messages.Cells) -> None:
        if isinstance(message, messages.FrameView) and message.source_lines is not None:
            self.source.add_file(message.source_id, message.source_lines)
        if not self.paused or (message.stop, message.frame) != (self.paused.stop, self._frame):
            return
        selected = self.variables.selected
        match message:
            case messages.FrameView():
                self._display(self.paused, message, "No variables in this frame.")
            case messages.Summarized(path=path, summary=summary) if not self.is_behind:
                self.variables.set_summary(path, summary)
                self._annotate()
                if selected and selected.path[1:] == path[1:]:
                    self._show_selection()
            case messages.Cells(path=path, window=window) if selected and selected.path == path:
                self.grid.set_cells(window)

    @property
    def _function(self) -> object:
        frame = self.paused.frames[self._frame] if self.paused else None
        return frame and (frame.filename, frame.function)

    def _display(self, paused: messages.Paused, view: messages.FrameView, placeholder: str) -> None:
        is_new = self.is_behind
        self.on_display = paused, view.frame
        self._annotations, self._asked = view.annotations, set()
        if is_new:
            self.frames.show(paused.frames, view.frame)
        self.source.show(view.source_id, paused.frames[view.frame].lineno, view.source_note)
        self.source.breakpoints = view.breakpoints
        note = view.source_note if view.source_id else ""
        self.source.border_subtitle = Content.styled(note, "$role-notice")
        cursor = self._cursors.get(self._function) or _first_look(view)
        stays_put = not is_new and cursor[-1:] == ("…",)
        self.variables.show(view.rows, None if stays_put else cursor, placeholder)
        self._annotate()
        self._show_selection(self._values_changed)
        self._values_changed = False
        self._changed()

    def _annotate(self) -> None:
        current = [
            replace(found, row=self.variables.row(found.row.path) or found.row)
            for found in self._annotations
        ]
        self._need_summaries([found.row for found in current])
        self.source.annotate(current)

    def _select_row(self, row: Row) -> None:
        if not self.is_behind:
            self._cursors[self._function] = row.path
        self._show_selection()

    def _show_selection(self, is_new_value: bool = False) -> None:
        row = self.variables.selected
        rows = self._with_counterpart(row) if row else []
        self.histogram.show(rows)
        self.grid.show(row, is_new_value)
        self._need_summaries(rows)
        label = Content("")
        if row and not row.is_more:
            label = Content.assemble((row.expression, "$role-name"), " ", (row.type, "$role-type"))
        self.histogram.border_subtitle = self.grid.border_subtitle = label

    def _with_counterpart(self, row: Row) -> list[Row]:
        """A watched value and its gradient are seen together, leaf by leaf."""
        pair = self.on_display[0].pair if self.on_display else ()
        if row.path[0] not in pair:
            return [row]
        return list(filter(None, (self.variables.row((name, *row.path[1:])) for name in pair)))

    def _show_children(self, path: Path, count: int) -> None:
        if not self.is_behind and (row := self.variables.selected):
            self._cursors[self._function] = row.path
            pair = self.on_display[0].pair if self.on_display else ()
            for root in pair if path[0] in pair else path[:1]:
                self._shown[self._function][root, *path[1:]] = count
            self.reload(values_changed=False)

    def _need_summaries(self, rows: Sequence[Row]) -> None:
        paths = [row.path for row in rows if row.pending and row.path not in self._asked]
        if paths and self.on_display:
            self._asked.update(paths)
            self._send(messages.AskSummaries(self.on_display[0].stop, self.on_display[1], paths))

    def _need_cells(self, row: Row, area: Region) -> None:
        if self.on_display:
            paused, frame = self.on_display
            self._send(
                messages.AskCells(
                    paused.stop, frame, row.path, area.y, area.x, area.height, area.width
                )
            )


def _first_look(view: messages.FrameView) -> Path:
    """The array that was assigned last, or else the first one."""
    latest = sorted(view.annotations, key=lambda found: -found.lineno)
    rows = [*(found.row for found in latest), *view.rows]
    return next((row.path for row in rows if row.shape), ())
