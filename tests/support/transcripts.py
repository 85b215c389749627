"""Runs the manual's worked examples: the files of a page, and the sessions that use them.

A file is a `py` block whose first line is a comment with its name. In a `console` block, a command
follows `$`, what is typed at a stop follows the prompt, `^\\` is that key, and a line of `…` stands
for any lines.
"""

import os
import re
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

from tests.support.manual import blocks
from tests.support.programs import TIMEOUT

PROMPT, CTRL_BACKSLASH = "(jaxtui)", "^\\"
# Times, last digits, bars and the names of dumps differ from run to run.
_VARYING = re.compile(
    r"\S*\.jaxtui\b|-?\d[\d,]*\.\d*(e-?\d+)?|-?\d+e-?\d+|"
    r"\d+(,\d{3})+|[\u2580-\u259f]+|\d+(?= (Ki)?B| bytes)"
)


def write_files(page, folder):
    for _, code in blocks("py", page):
        if name := re.match(r"# ([\w/]+\.py)\n", code):
            (folder / name[1]).write_text(code)


def sessions(block):
    """Each command, with the lines that follow it."""
    parts = (part.rstrip("\n").split("\n") for part in re.split(r"^\$ ", block, flags=re.M)[1:])
    return [(command, lines) for command, *lines in parts]


def output_of(command, lines, folder):
    typed = [line.removeprefix(PROMPT).strip() for line in lines if line.startswith(PROMPT)]
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    settings = {"PATH": path, "JAXTUI_UI": "plain", "PYTHONUNBUFFERED": "1", "COLUMNS": "100"}
    with subprocess.Popen(
        ["bash", "-c", f"exec env {command}"], cwd=folder, env=os.environ | settings, text=True,
        stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
    ) as process:  # fmt: skip
        try:
            if CTRL_BACKSLASH in lines:
                _interrupt_when_stuck(process)
            said = process.communicate("".join(f"{line}\n" for line in typed), TIMEOUT)[0]
        finally:
            process.kill()
    return said.replace(f"{folder}/", "")


def matches(lines, output):
    shown = (
        PROMPT if line.startswith(PROMPT) else line for line in lines if line != CTRL_BACKSLASH
    )
    pattern = "".join(r"(.*\n)*" if x == "…" else re.escape(_steady(x)) + "\n" for x in shown)
    return re.fullmatch(pattern, "".join(f"{_steady(x)}\n" for x in output.splitlines()))


def _steady(line):
    return " ".join(_VARYING.sub("#", line).split())


def _interrupt_when_stuck(process):
    """It is stuck once it has printed something, and then computed for half a second."""

    def seconds():
        fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
        return int(fields[11]) / os.sysconf("SC_CLK_TCK")

    assert select.select([process.stdout], [], [], TIMEOUT)[0]
    until, deadline = seconds() + 0.5, time.monotonic() + TIMEOUT
    while seconds() < until and time.monotonic() < deadline:
        time.sleep(0.02)
    process.send_signal(signal.SIGQUIT)
