"""The rows of a frame's variables that are on display."""

from collections.abc import Iterator, Mapping, Sequence

from jaxtui.inspection.numerics.chunks import Checkpoint, carry_on
from jaxtui.inspection.variables.lens import Selection
from jaxtui.inspection.variables.node import Node
from jaxtui.inspection.variables.totals import Totals
from jaxtui.stops.summary import NO_LENS, PAGE, Lens, Path, Row

_MAX_OPENED = 300
"""How many rows a filter may unfold by itself."""


class Tree:
    """The nodes of one frame, which the app asks for by path."""

    def __init__(self, roots: Sequence[Node], totals: Totals | None = None) -> None:
        self.roots = roots
        self.totals = totals or Totals()
        self._nodes = {root.path: root for root in roots}

    def node(self, path: Path) -> Node | None:
        """Find a node that has been on display."""
        return self._nodes.get(path)

    def add(self, node: Node) -> None:
        self._nodes[node.path] = node

    def visible(
        self, shown: Mapping[Path, int], lens: Lens = NO_LENS, checkpoint: Checkpoint = carry_on
    ) -> list[tuple[Node, int, int]]:
        """Each node on display, how many of its children follow it, and how many do not.

        `shown` holds the first number for the nodes that the user has opened or closed.
        """
        selection = None if lens == NO_LENS else Selection(lens, self.totals, checkpoint)
        found: list[tuple[Node, int, int]] = []

        def visit(node: Node) -> None:
            self.add(node)
            is_open = node.parent is None and "nnx.Module" in node.traits
            if selection and selection.leads_further(node):
                is_open = len(found) < _MAX_OPENED
            total = node.child_count
            count = min(shown.get(node.path, PAGE * is_open), total)
            children = [node.child(position) for position in range(count)]
            if count and selection and (total <= PAGE or node.may_hold_arrays):
                children = selection.of([node.child(position) for position in range(total)])
                total, children = len(children), children[:count]
            found.append((node, len(children), total - len(children)))
            for child in children:
                visit(child)

        for root in selection.of(self.roots) if selection else self.roots:
            visit(root)
        return found


def rows_of(visible: Sequence[tuple[Node, int, int]]) -> Iterator[Row]:
    cut_short: list[Row] = []
    for node, count, hidden in visible:
        while cut_short and len(cut_short[-1].path) > len(node.path):
            yield cut_short.pop()
        yield node.row(count)
        if count and hidden:
            cut_short.append(Row((*node.path, "…"), "", text=f"{hidden:,} more", is_more=True))
    yield from reversed(cut_short)
