"""The lazy tree of a frame's variables: a value is taken apart only when somebody looks."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from jaxtui.engine import nnx
from jaxtui.engine.structure import MAX_DEPTH, Parts, may_hold_arrays, parts_of, safe_repr
from jaxtui.jax_internals import arrays
from jaxtui.values import stats
from jaxtui.values.arrays import Array, Missing, Sampled, type_label
from jaxtui.values.summary import PAGE, Path, Row, Summary
from jaxtui.values.text import counted, number, printable, shorten

_TEXT_LIMIT = 200
_TROUBLED_LIMIT = 20


class Node:
    def __init__(
        self, step: str, name: str, value: Any, parent: "Node | None" = None, note: str = ""
    ) -> None:
        self.path: Path = (*(parent.path if parent else ()), printable(step))
        self.name = shorten(printable(name), _TEXT_LIMIT)
        self.parent = parent
        self.note = note
        self.is_param: bool = nnx.is_param(value) or (parent is not None and parent.is_param)
        self.kind: str = parent.kind if parent else ""
        if nnx.is_variable(value):
            self.kind, value = type(value).__name__, nnx.contents(value)
        self.value = value
        self.is_array = arrays.is_array(value)
        self.summary: Summary | None = value.summary if type(value) is Sampled else None
        self._children: list[Node] = []
        self._steps: set[str] = set()

    @cached_property
    def parts(self) -> Parts | None:
        if self.is_array or self._repeats or len(self.path) > MAX_DEPTH:
            return None
        return nnx.members(self.value) or parts_of(self.value)

    @property
    def child_count(self) -> int:
        return len(self.parts.values) if self.parts else 0

    def child(self, position: int) -> "Node":
        assert self.parts is not None
        while (next_position := len(self._children)) <= position:
            step = self.parts.step(next_position)
            if step in self._steps:  # Two keys with one repr.
                step += f"#{next_position}"
            self._steps.add(step)
            key = self.parts.keys[next_position]
            name = key if isinstance(key, str) else safe_repr(key)
            self._children.append(Node(step, name, self.parts.values[next_position], self))
        return self._children[position]

    def contents(self) -> Array | None:
        array = self.value.slice if type(self.value) is Sampled else self.value
        found = arrays.read(array) if self.is_array else None
        return None if isinstance(found, Missing) else found

    def row(self, shown: int = 0) -> Row:
        row = Row(self.path, self.name, kind=self.kind, note=self.note, summary=self.summary)
        if not self.is_array:
            return replace(
                row,
                type=printable(type(self.value).__name__),
                text=self._text,
                children=self.child_count,
                shown=shown,
                pending=self.summary is None and self.child_count > 0,
            )
        outline = arrays.missing(self.value, "")
        row = replace(row, type=printable(type_label(outline.shape, outline.dtype)))
        if type(self.value) is Sampled:
            sampled = self.value
            return replace(row, shape=sampled.slice.shape, note=sampled.reason)
        row = replace(row, sharding=arrays.sharding_of(self.value))
        if reason := arrays.why_unreadable(self.value):
            return replace(row, text=reason)
        if arrays.is_key(self.value):
            bits = self.contents() if not outline.shape else None
            return replace(row, text="" if bits is None else str(bits))
        scalar = self.contents() if not outline.shape else None
        text = "" if scalar is None else printable(stats.exact_text(scalar[()]))
        return replace(row, shape=outline.shape, text=text, pending=self.summary is None)

    @property
    def _repeats(self) -> "Node | None":
        ancestor = self.parent
        while ancestor and ancestor.value is not self.value:
            ancestor = ancestor.parent
        return ancestor

    @cached_property
    def _text(self) -> str:
        value = self.value
        if ancestor := self._repeats:
            return f"cycle: this is {''.join(ancestor.path)}"
        if len(self.path) > MAX_DEPTH:
            return "nested too deeply to show"
        if self.parts and (self.child_count or self.parts.attributes):
            if self.parts.attributes:
                return ""
            if self.child_count > 8 or may_hold_arrays(self.parts):
                return counted(self.child_count, "item")
        if type(value) is float and math.isnan(value):
            return number(value)
        if type(value) in (str, bytes):
            value = value[:_TEXT_LIMIT]
        if type(value) in (set, frozenset) and len(value) > _TEXT_LIMIT:
            return counted(len(value), "item")
        return shorten(printable(safe_repr(value)[: _TEXT_LIMIT + 1]), _TEXT_LIMIT)


class Tree:
    def __init__(self, roots: list[Node]) -> None:
        self.roots = roots
        self._nodes = {root.path: root for root in roots}
        self._counts: dict[int, tuple[Any, Summary]] = {}

    def node(self, path: Path) -> Node | None:
        """Find a node that `visible` has yielded."""
        return self._nodes.get(path)

    def visible(self, shown: Mapping[Path, int]) -> Iterator[tuple[Node, int]]:
        """Yield each node on display, with the number of its children that follow it.

        `shown` holds that number for the nodes that the user has opened or closed.
        """
        for root in self.roots:
            yield from self._visible(root, shown, PAGE if nnx.is_module(root.value) else 0)

    def rows(self, shown: Mapping[Path, int]) -> list[Row]:
        rows: list[Row] = []
        cut_short: list[Row] = []
        for node, count in self.visible(shown):
            while cut_short and len(cut_short[-1].path) > len(node.path):
                rows.append(cut_short.pop())
            rows.append(node.row(count))
            if 0 < count < node.child_count:
                text = f"{node.child_count - count:,} more"
                cut_short.append(Row((*node.path, "…"), "", text=text, is_more=True))
        return rows + cut_short[::-1]

    def summarize(self, node: Node, checkpoint: stats.Checkpoint = stats.carry_on) -> Summary:
        if node.summary is not None:
            return node.summary
        contents = node.contents()
        if contents is not None and not arrays.is_key(node.value):
            summary = stats.summarize(contents, checkpoint)
        else:
            summary = self._roll_up(node, checkpoint)
        node.summary = summary
        return summary

    def _visible(
        self, node: Node, shown: Mapping[Path, int], default: int = 0
    ) -> Iterator[tuple[Node, int]]:
        self._nodes[node.path] = node
        count = min(shown.get(node.path, default), node.child_count)
        yield node, count
        for position in range(count):
            yield from self._visible(node.child(position), shown)

    def _roll_up(self, top: Node, checkpoint: stats.Checkpoint) -> Summary:
        count = elements = params = nan = inf = unread = 0
        troubled = []
        for node in _array_nodes(top, checkpoint):
            size = math.prod(arrays.missing(node.value, "").shape)
            count, elements, params = count + 1, elements + size, params + size * node.is_param
            found = self._count_trouble(node, checkpoint)
            if found is None:
                unread += 1
            elif found.nan or found.inf:
                nan, inf = nan + found.nan, inf + found.inf
                troubled.append("".join(node.path))
        listed = tuple(troubled[:_TROUBLED_LIMIT])
        return Summary(count, elements, params, nan, inf, unread, troubled=listed)

    def _count_trouble(self, node: Node, checkpoint: stats.Checkpoint) -> Summary | None:
        if type(node.value) is Sampled:
            return node.summary
        if id(node.value) not in self._counts:
            contents = node.contents()
            if contents is None:
                return None
            self._counts[id(node.value)] = node.value, stats.count_trouble(contents, checkpoint)
        return self._counts[id(node.value)][1]


def _array_nodes(top: Node, checkpoint: stats.Checkpoint) -> Iterator[Node]:
    """Yield the arrays under a node. A shared module or variable counts once."""
    seen: dict[int, Any] = {}
    # Fresh nodes, because the app's requests read the ones on display from other threads.
    stack = [(top, top.value)]
    while stack:
        node, original = stack.pop()
        checkpoint()
        if not arrays.is_array(original):
            if id(original) in seen:
                continue
            seen[id(original)] = original
        if node.is_array:
            yield node
        elif (parts := node.parts) and may_hold_arrays(parts):
            for position in reversed(range(len(parts.values))):
                checkpoint()
                value = parts.values[position]
                stack.append((Node(parts.step(position), "", value, node), value))
