"""Describes a stop for the app, and answers its questions about values."""

import math
import time
from collections.abc import Iterator
from weakref import WeakKeyDictionary

from jaxtui.engine.commands import COMMANDS
from jaxtui.engine.pause import Pause
from jaxtui.engine.tree import Node, Tree
from jaxtui.link import messages
from jaxtui.values import stats
from jaxtui.values.source import Source
from jaxtui.values.stop import Frame, Stop
from jaxtui.values.text import printable

# What is summarized this quickly goes with the first paint, so that it does not flash in later.
_FIRST_PAINT_SECONDS = 0.025
_FIRST_PAINT_ELEMENTS = 1 << 18

_COMMANDS = tuple(
    messages.CommandInfo(c.names[-1], c.usage, c.summary, bool(c.arguments)) for c in COMMANDS
)


class Dropped(Exception):
    """The result of this work is no longer wanted."""


def describe(pause: Pause, serial: int) -> messages.Paused:
    stop = pause.stop
    return messages.Paused(
        serial,
        stop.header,
        stop.cause,
        _coordinates(stop),
        [_frame_info(frame) for frame in stop.frames],
        pause.index,
        stop.culprit,
        [printable(notice) for notice in stop.notices],
        _COMMANDS,
        stop.lanes.overview if stop.lanes else "",
        stop.pair or (),
    )


class SourceIds:
    """Remembers which files the app has, so that each crosses the link once."""

    def __init__(self) -> None:
        self._ids: WeakKeyDictionary[Source, int] = WeakKeyDictionary()
        self._count = 0

    def send(self, source: Source) -> tuple[int, list[str] | None]:
        if not source.lines:
            return 0, []
        if source in self._ids:
            return self._ids[source], None
        self._count += 1
        self._ids[source] = self._count
        return self._count, [printable(line) for line in source.lines]


def frame_view(pause: Pause, ask: messages.AskFrame, sources: SourceIds) -> messages.FrameView:
    frame, tree = pause.stop.frames[ask.frame], pause.tree(ask.frame)
    shown = dict(ask.shown)
    _summarize_quick_ones(tree, [node for node, _ in tree.visible(shown)])
    rows = tree.rows(shown)
    roots = {row.name: row for row in rows if len(row.path) == 1}
    annotations = [
        messages.Annotation(found.lineno, row, found.certain)
        for found in frame.source.assignments(frame.function, frame.lineno)
        if (row := roots.get(found.name))
        and not row.note
        and (row.shape is not None or row.children)
    ]
    breakpoints = [
        p.lineno for p in pause.breakpoints if p.enabled and p.filename == frame.filename
    ]
    source_id, lines = sources.send(frame.source)
    return messages.FrameView(
        ask.stop, ask.frame, rows, annotations, breakpoints, source_id, frame.source.note, lines
    )


def summaries(
    pause: Pause, ask: messages.AskSummaries, checkpoint: stats.Checkpoint
) -> Iterator[messages.Summarized]:
    tree = pause.tree(ask.frame)
    for node in sorted(filter(None, map(tree.node, ask.paths)), key=_cost):
        summary = tree.summarize(node, checkpoint)
        if tree is pause.tree(ask.frame):
            yield messages.Summarized(ask.stop, ask.frame, node.path, summary)


def cells(pause: Pause, ask: messages.AskCells) -> Iterator[messages.Cells]:
    node = pause.tree(ask.frame).node(ask.path)
    array = node.contents() if node else None
    if array is not None:
        window = stats.window(array, ask.top, ask.left, ask.height, ask.width)
        yield messages.Cells(ask.stop, ask.frame, ask.path, window)


def _coordinates(stop: Stop) -> list[str]:
    """The header's coordinates, with the lane and the device in full."""
    brief = [part for part in stop.coordinates if not part.startswith(("lane", "device"))]
    return list(
        filter(None, [*brief, stop.lanes.position if stop.lanes else "", stop.device.label])
    )


def _frame_info(frame: Frame) -> messages.FrameInfo:
    function = printable(frame.qualname.rpartition("<locals>.")[2].removesuffix(".__call__"))
    return messages.FrameInfo(
        function, printable(frame.filename), frame.lineno, frame.library, frame.note
    )


def _cost(node: Node) -> float:
    return math.prod(getattr(node.value, "shape", ())) if node.is_array else math.inf


def _summarize_quick_ones(tree: Tree, nodes: list[Node]) -> None:
    deadline = time.monotonic() + _FIRST_PAINT_SECONDS

    def checkpoint() -> None:
        if time.monotonic() > deadline:
            raise Dropped

    try:
        for node in sorted(nodes, key=_cost):
            if not _FIRST_PAINT_ELEMENTS < _cost(node) < math.inf and node.row().pending:
                tree.summarize(node, checkpoint)
    except Dropped:
        return
