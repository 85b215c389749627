"""What it costs to be ready for a break-in, and how soon the stop comes."""

import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pexpect
from jax._src import api

import jaxtui
from benchmarks.steps import BARE, SMALL, train_step
from benchmarks.table import row, seconds

ROUNDS = 20_000
HUNG = """
import jax, jax.numpy as jnp
root = jax.jit(lambda tol: jax.lax.while_loop(
    lambda x: jnp.abs(x * x - 2) > tol, lambda x: (x + 2 / x) / 2, 2.0))
print(root(1e-3), "solving", flush=True)
root(-1.0).block_until_ready()
"""


def measure():
    yield _readiness()
    bare = [seconds(lambda: subprocess.run([sys.executable, "-c", "import jax"], timeout=60))]
    for title, flags in (("", []), (", `--step`", ["--step"])):
        times = [_to_the_stop(flags) for _ in range(3)]
        yield row(f"Ctrl-\\ to the app, in an endless loop{title}", times, "importing JAX", bare)


def _readiness():
    """One executable, with our hook and without it, at random."""
    jaxtui.install()
    step = train_step(BARE, **SMALL, donates=False)
    setting = api._post_hook_state
    ours, times = setting.value, {True: [], False: []}
    # Every other step is slower, so taking strict turns would favour one side.
    for is_ready in random.Random(0).choices([True, False], k=ROUNDS):
        setting.swap_local(ours if is_ready else None)
        times[is_ready].append(seconds(step))
    return row("small step, under `jaxtui run`", times[True], BARE, times[False])


def _to_the_stop(flags):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "hung.py").write_text(HUNG)
        arguments = ["-m", "jaxtui", "run", *flags, "hung.py"]
        env = os.environ | {"TERM": "xterm-256color", "JAXTUI_UI": "auto"}
        child = pexpect.spawn(sys.executable, arguments, cwd=folder, env=env, dimensions=(40, 120))
        try:
            child.expect("solving")
            time.sleep(0.5)
            began = time.perf_counter()
            child.kill(signal.SIGQUIT)
            child.expect("has been running")
            return time.perf_counter() - began
        finally:
            child.close(force=True)
