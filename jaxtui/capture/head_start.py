"""Gives the app a head start at a program's first breakpoint, if that has no condition."""

import os
import sys
from collections.abc import Mapping
from typing import Any

from jaxtui.base.settings import ui_mode

_ALWAYS_STOPS = frozenset({"name", "num_frames", "filter_frames", "ordered", "token"})
# With the first, there is nothing left to load meanwhile. The others may own the terminal.
_RULES_IT_OUT = ("jaxtui.session.session", "pytest", "ipykernel")


def expect_stop(keywords: Mapping[str, Any]) -> None:
    if any(name in sys.modules for name in _RULES_IT_OUT):
        return
    if keywords.get("when", True) is not True or keywords.keys() - _ALWAYS_STOPS - {"when"}:
        return
    if ui_mode() not in ("auto", "tui") or os.getenv("TERM") == "dumb":
        return
    from jaxtui.frontends.tui.link.app_process import start_early

    start_early()
