"""Opening a large dump against a small one, and writing one against a plain write."""

import os
import sys
import tempfile
import time

import numpy as np
import pexpect

import jaxtui
from benchmarks.table import row
from jaxtui.dumps.writing.dump import write_dump
from jaxtui.stops.source import Source
from jaxtui.stops.stop import Frame, Stop

PIECES, PIECE_BYTES = 20, 1 << 28
LARGE = f"{PIECES * PIECE_BYTES >> 30} GiB"


def stop_with(piece_bytes):
    # Overlapping views are different arrays, and take the memory of one.
    values = np.random.default_rng(0).standard_normal(piece_bytes // 4 + PIECES, np.float32)
    params = [values[start : start + piece_bytes // 4] for start in range(PIECES)]
    variables = {"step": 1, "params": params}
    return Stop((Frame("train.py", 1, "step", variables, {}, Source(("the_line",))),))


def timed(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def write_plainly(stop, path):
    with open(path, "wb") as file:
        for array in stop.locals["params"]:
            array.tofile(file)
        os.fsync(file.fileno())


def until_first_screen(path):
    began = time.perf_counter()
    environment = os.environ | {"TERM": "xterm-256color", "JAXTUI_UI": "auto"}
    arguments = ["-m", "jaxtui", "open", path]
    with pexpect.spawn(sys.executable, arguments, env=environment, dimensions=(40, 120)) as app:
        app.expect("the_line", timeout=120)
        seconds = time.perf_counter() - began
        app.send("q")
        app.expect(pexpect.EOF, timeout=120)
    return seconds


def measure():
    with tempfile.TemporaryDirectory() as folder:
        large, small = (os.path.join(folder, f"{name}.jaxtui") for name in ("large", "small"))
        write_dump(stop_with(1024), small)
        stop = stop_with(PIECE_BYTES)
        plain = timed(lambda: write_plainly(stop, large))
        os.unlink(large)
        writing = timed(lambda: write_dump(stop, large))
        yield row(f"write a {LARGE} dump", [writing], "write its bytes", [plain])
        for work, run in [
            ("`jaxtui open`", until_first_screen),
            ("`jaxtui.load`", lambda path: timed(lambda: jaxtui.load(path))),
        ]:
            pairs = [(run(large), run(small)) for _ in range(5)]
            ours, theirs = zip(*pairs, strict=True)
            yield row(f"{work}, {LARGE}", ours, "the same, 20 KiB", theirs)
