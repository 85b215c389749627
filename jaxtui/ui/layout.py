"""Where the panes go. Panes that share a slot are its tabs, and a small screen has fewer slots."""

from collections.abc import Mapping

from textual.content import Content
from textual.geometry import Size
from textual.style import Style
from textual.widget import Widget

_WIDE = (("frames",), ("source",), ("variables",), ("histogram", "grid"), ("console", "output"))
_NARROW = (("source", "frames"), ("variables", "histogram", "grid"), ("console", "output"))
_WIDE_FROM = 100


class Layout:
    def __init__(self, panes: Mapping[str, Widget]) -> None:
        self._panes = panes
        self._slots: tuple[tuple[str, ...], ...] = _WIDE
        # The most recently shown pane of a slot is the one in front.
        self._recent = ["frames", "output", "grid", "histogram", "console", "source", "variables"]
        self._zoomed: str | None = None
        self._badges: dict[str, str] = {}
        self._titles: dict[str, Content] = {}

    @property
    def is_narrow(self) -> bool:
        return self._slots is _NARROW

    @property
    def is_zoomed(self) -> bool:
        return self._zoomed is not None

    @property
    def order(self) -> list[str]:
        return [name for slot in self._slots for name in slot]

    def fit(self, size: Size) -> None:
        self._slots = _WIDE if size.width >= _WIDE_FROM else _NARROW
        self._apply()

    def bring_to_front(self, name: str) -> None:
        self._recent.append(self._recent.pop(self._recent.index(name)))
        if self._zoomed:
            self._zoomed = name
        self._apply()

    def zoom(self, name: str | None) -> None:
        self._zoomed = name
        self._apply()

    def badge(self, name: str, text: str) -> None:
        """Put a mark after a pane's name in the tabs."""
        if self._badges.get(name, "") != text:
            self._badges[name] = text
            self._apply()

    def _apply(self) -> None:
        rows: dict[Widget, bool] = {}
        for slot in self._slots:
            front = max(slot, key=self._recent.index)
            for name in slot:
                pane = self._panes[name]
                is_shown = name == (self._zoomed or front)
                if pane.display != is_shown:
                    pane.display = is_shown
                if isinstance(pane.parent, Widget):
                    rows[pane.parent] = rows.get(pane.parent, False) or is_shown
                title = self._title(slot, name)
                if name not in self._titles or not self._titles[name].is_same(title):
                    pane.border_title = self._titles[name] = title
        for row, is_shown in rows.items():
            if row.display != is_shown:
                row.display = is_shown

    def _title(self, slot: tuple[str, ...], front: str) -> Content:
        tabs = []
        for name in slot:
            tab = Content(name.title()).stylize("bold" if name == front else "dim")
            if badge := self._badges.get(name):
                tab += Content.styled(f" {badge}", "$role-notice")
            tabs.append(tab.stylize(Style.from_meta({"@click": f"screen.show('{name}')"})))
        return Content.styled(" · ", "dim").join(tabs)
