"""jaxtui's own lines on standard error."""

import contextlib
import functools
import sys
from collections.abc import Sequence

from jaxtui.base.text import printable


def warn(message: str) -> None:
    log([f"jaxtui: {message}"])


def log(lines: Sequence[str]) -> None:
    """In one write, so that the lines of processes that share a log do not mix."""
    with contextlib.suppress(AttributeError, OSError, ValueError):
        sys.stderr.write("".join(f"{printable(line)}\n" for line in lines))
        sys.stderr.flush()


warn_once = functools.cache(warn)
