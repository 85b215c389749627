"""Times the app from outside, in a pseudo-terminal: from a cause to the bytes that show it."""

import os
import re
import sys
import tempfile
import time
from collections import defaultdict

import pexpect

from benchmarks.table import row

RUNS, PRESSES = 5, 10
PROGRAM = """
import time, jax, jax.numpy as jnp
from flax import nnx

def step(model, x, i):
    hidden = jnp.tanh(model(x))
    marker = i + 70000
    jax.debug.breakpoint(backend="tui")

model = nnx.Sequential(*[nnx.Linear(64, 64, rngs=nnx.Rngs(i)) for i in range(6)])
x = jnp.linspace(0, 1, 32 * 64).reshape(32, 64)
compiled = jax.jit(step).lower(model, x, 0).compile()
print("began", time.time(), flush=True)
for i in range(1000):
    compiled(model, x, i)
    jax.effects_barrier()
"""
BARE_APP = """
import time
print("began", time.time(), flush=True)
from textual.app import App
from textual.widgets import Static

class Bare(App):
    count = 70000
    def compose(self):
        yield Static(str(self.count))
    def on_key(self):
        self.count += 1
        self.query_one(Static).update(str(self.count))

Bare().run()
"""


def measure():
    times = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(RUNS):
            with _open(folder, BARE_APP, times["bare paint"]) as app:
                for count in range(1, PRESSES + 1):
                    times["bare key"].append(_press(app, "x", str(70000 + count)))
            with _open(folder, PROGRAM, times["paint"]) as app:
                for count in range(1, PRESSES + 1):
                    times["stop"].append(_press(app, "c", str(70000 + count)))
                for _ in range(PRESSES // 2):
                    times["key"].append(_press(app, "j", "70010"))
                    times["key"].append(_press(app, "k", "mean"))
                    times["frame"].append(_press(app, "u", "compiled"))
                    times["frame"].append(_press(app, "d", "70010"))
    yield row("hit to first paint", times["paint"], "a bare Textual app", times["bare paint"])
    for work, name in [("`c` to the next stop", "stop"), ("a cursor key", "key"), ("`u`", "frame")]:
        yield row(work, times[name], "a key in that app", times["bare key"])


def _open(folder, program, paints):
    path = os.path.join(folder, "program.py")
    with open(path, "w") as file:
        file.write(program)
    environment = {**os.environ, "TERM": "xterm-256color", "XDG_STATE_HOME": folder}
    app = pexpect.spawn(
        sys.executable, [path], env=environment, dimensions=(40, 120), timeout=120, maxread=1 << 16
    )
    app.delaybeforesend = app.delayafterread = None
    app.expect(rb"began ([\d.]+)\r")
    began = float(app.match[1])
    app.expect(rb"70000")
    if program is PROGRAM:
        app.expect(rb"mean")  # The first 70000 may be the source's.
    paints.append(time.time() - began)
    return app


def _press(app, key, text):
    while app.expect([pexpect.TIMEOUT, rb".+"], timeout=0.15):
        pass
    began = time.perf_counter()
    app.send(key)
    app.expect(re.escape(text).encode())
    return time.perf_counter() - began
