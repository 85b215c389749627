"""The environment variables."""

import os
import re

MODES = ("auto", "tui", "plain", "off")
"""The values of JAXTUI_UI."""


def size_setting(variable: str, default: str) -> int:
    text = os.environ.get(variable) or default
    match = re.fullmatch(r"(\d+\.?\d*) *(?:([KMGT])(i?))?B?", text.strip(), re.I)
    if not match:
        raise ValueError(f"{variable}={text} is not a size. Write it as 512MiB or 4GB.")
    power = "_KMGT".index((match[2] or "_").upper())
    base = 1000 if text.strip().upper().endswith("B") and not match[3] else 1024
    return int(float(match[1]) * base**power)
