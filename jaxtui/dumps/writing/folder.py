"""The folder that dumps go to, and their names."""

import contextlib
import os
import re
import secrets
import time

from jaxtui.base.files import DRAFT_SUFFIX
from jaxtui.dumps.container import SUFFIX
from jaxtui.stops.stop import Stop


def dump_folder() -> str:
    return os.path.abspath(os.path.expanduser(os.environ.get("JAXTUI_DIR") or "jaxtui-dumps"))


def new_path(stop: Stop) -> str:
    """Makes the folder. Several hosts may share it, so the name ends in a random part."""
    folder = dump_folder()
    os.makedirs(folder, 0o700, exist_ok=True)
    stem = os.path.splitext(os.path.basename(stop.place.filename))[0]
    parts = [
        time.strftime("%Y%m%d-%H%M%S"),
        re.sub(r"\W+", "_", stem, flags=re.ASCII).strip("_")[:60],
        str(stop.place.lineno),
        "" if stop.hit is None else f"hit{stop.hit}",
        "" if stop.process is None else f"process{stop.process}",
        secrets.token_hex(3),
    ]
    return os.path.join(folder, "-".join(filter(None, parts)) + SUFFIX)


def bytes_in(folder: str) -> int:
    """Of dumps, also of those that are being written."""
    total = 0
    for entry in list(os.scandir(folder)):
        if entry.name.endswith((SUFFIX, DRAFT_SUFFIX)):
            with contextlib.suppress(FileNotFoundError):
                total += entry.stat().st_size
    return total
