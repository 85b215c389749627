"""What the program has written while the app has the screen."""

import codecs
import os
import re
from collections.abc import Sequence

from jaxtui.base.text import printable
from jaxtui.frontends.tui.app.lines import LogView
from jaxtui.render.spans import Line

# Colours and cursor moves, from loggers and progress bars. The replay keeps them.
_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
_MAX_BYTES_AT_ONCE = 1 << 18
_MAX_LINE_LENGTH = 10_000


class OutputPane(LogView):
    """What the program has printed while the app had the screen."""

    def __init__(self, descriptors: Sequence[int]) -> None:
        super().__init__("output")
        self._positions = dict.fromkeys(descriptors, 0)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._unfinished = ""

    def read_more(self) -> bool:
        """Read by position: the shared file offset belongs to the replay."""
        text = ""
        for descriptor, position in self._positions.items():
            end = os.fstat(descriptor).st_size
            start = max(position, end - _MAX_BYTES_AT_ONCE)
            if start > position:
                text += f"\n({start - position:,} bytes are left out here, but will be replayed)\n"
            text += self._decoder.decode(os.pread(descriptor, end - start, start))
            self._positions[descriptor] = end
        if text:
            self._add(text)
        return bool(text)

    def _add(self, text: str) -> None:
        if self._unfinished:
            self.remove_last()
        *lines, unfinished = (self._unfinished + text).split("\n")
        self._unfinished = unfinished[-_MAX_LINE_LENGTH:]
        lines += [self._unfinished] if self._unfinished else []
        self.append(map(_as_seen, lines), follow=self.is_vertical_scroll_end)


def _as_seen(line: str) -> Line:
    last_drawn = _ESCAPES.sub("", line).rstrip("\r").rpartition("\r")[2]
    return [(printable(last_drawn[:_MAX_LINE_LENGTH]), "plain")]
