"""Amounts of memory as a table with a bar in each row."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxtui.base.text import cell_width, counted, printable, size
from jaxtui.render.spans import Line, fit

_EIGHTHS = " ▏▎▍▌▋▊▉"
_SIZE_WIDTH = 10


class Amount(NamedTuple):
    """One row."""

    size: int
    name: str
    type: str = ""
    detail: str = ""


def bar_lines(amounts: Sequence[Amount], whole: int, width: int, rows: int = 8) -> list[Line]:
    """A full bar is `whole`. What does not fit into `rows` is added up in the last one."""
    shown, rest = list(amounts[: rows - 1]), amounts[rows - 1 :]
    more = Amount(sum(one.size for one in rest), f"{counted(len(rest), 'other')}")
    shown += [more] if rest[1:] else rest
    bar = max(min(width // 6, 20), 4)
    names = min(max((cell_width(printable(one.name)) for one in shown), default=0), width // 3)
    types = min(max((len(one.type) for one in shown), default=0), width // 3)
    return [
        fit(
            [
                (f"  {_bar(one.size / max(whole, one.size, 1), bar)}", "bar"),
                (f"{size(one.size):>{_SIZE_WIDTH}}  ", "number"),
                *fit([(printable(one.name), "name")], names),
                ("  ", "plain"),
                *fit([(one.type, "type")], types),
                (f"  {printable(one.detail)}" if one.detail else "", "dim"),
            ],
            width,
        )
        for one in shown
    ]


def _bar(share: float, width: int) -> str:
    full, part = divmod(max(round(8 * width * share), share > 0), 8)
    return f"{'█' * full}{_EIGHTHS[part]}".ljust(width)[:width]
