"""What an installed jaxtui costs a program that does not use it."""

import subprocess
import sys

from benchmarks.table import row

# The plugin is timed by itself, since JAX's start varies by far more than it takes.
PROGRAM = """
import time
began = time.perf_counter()
import jax
imported = time.perf_counter()
import jaxtui.plugin
jaxtui.plugin.initialize()
registered = time.perf_counter()
jax.devices()
print(registered - imported, time.perf_counter() - registered + imported - began)
"""


def measure():
    runs = [
        subprocess.run(
            [sys.executable, "-c", PROGRAM], capture_output=True, check=True, timeout=120
        ).stdout.split()
        for _ in range(7)
    ]
    plugin, rest = ([float(run[column]) for run in runs] for column in (0, 1))
    yield row("installed and unused", plugin, "JAX's own start", rest)
