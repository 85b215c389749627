"""`jaxtui run --nans` on whole programs: the way to a NaN in a library, and healthy eager code."""

import json
import os
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import pexpect

from benchmarks.table import row

RUNS = 5
PROGRAMS = Path(__file__).parent / "programs"
CHECKED = ["-m", "jaxtui", "run", "--nans"]


def measure():
    for name, program in (("differentiated diffrax", "adjoint"), ("BlackJAX's NUTS", "sampler")):
        path, plain, named, stopped = f"{PROGRAMS / program}.py", [], [], []
        for _ in range(RUNS):
            plain += _times_until([path], "result")
            line, stop = _times_until([*CHECKED, path], "born at", "Stopped at")
            named.append(line)
            stopped.append(stop)
        yield row(f"{name}, to the line", named, "the plain run", plain)
        yield row(f"{name}, to the stop with its variables", stopped, "the plain run", plain)
    ours, theirs = defaultdict(list), defaultdict(list)
    for _ in range(RUNS):
        _time_eager_code(ours, CHECKED, {})
        _time_eager_code(theirs, [], {"JAX_DEBUG_NANS": "1"})
    for name, times in ours.items():
        yield row(f"healthy eager code, {name}", times, "`JAX_DEBUG_NANS=1`", theirs[name])


def _times_until(arguments, *texts):
    """From the start of a process in a terminal."""
    settings = {**os.environ, "JAXTUI_UI": "plain", "TERM": "xterm"}
    began, times = time.perf_counter(), []
    with pexpect.spawn(sys.executable, arguments, env=settings, timeout=300) as process:
        for text in texts:
            process.expect_exact(text)
            times.append(time.perf_counter() - began)
    return times


def _time_eager_code(times, arguments, settings):
    command = [sys.executable, *arguments, PROGRAMS / "eager.py"]
    done = subprocess.run(
        command, env={**os.environ, **settings}, capture_output=True, check=True, timeout=300
    )
    for name, duration in json.loads(done.stdout).items():
        times[name].append(duration)
