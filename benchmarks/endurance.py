"""Long sessions and large stops, in the real app. It takes several minutes.

What is flat has a ratio of 1. What grows with ten times the data may have one of up to 10.
"""

import contextlib
import os
import sys
import tempfile
import time

import pexpect
import psutil

from benchmarks.table import row

STOPS, STEPS = 10_000, 100_000
MANY_STOPS = f"""
import jax, jax.numpy as jnp, jaxtui

@jax.jit
def step(x, marker):
    hidden = jnp.tanh(x @ x)
    jaxtui.breakpoint(num_frames=1)
    return hidden

x = jnp.eye(64)
for i in range({STOPS}):
    x = step(x, 700000 + i)
"""
MANY_STEPS = f"""
import jax, jax.numpy as jnp, jaxtui

@jax.jit
@jax.grad
def step(x):
    return jaxtui.watch(jnp.tanh(x), "hidden", when="nan").sum()

x = jnp.ones(64)
for i in range(1, {STEPS} + 1):
    x = step(x)
    if i in ({STEPS // 10}, {STEPS}):
        input("measure")
"""
SCALED = """
import jax, jax.numpy as jnp, jaxtui

def descend(value, marker, depth):
    if depth:
        return descend(value, marker + 0, depth - 1)
    jaxtui.breakpoint()

def stop(value, marker, depth):
    jax.jit(descend, static_argnums=2)(value, marker, depth)

elements, leaves, depth = {}
stop(1.0, 70000 + 1, 0)
value = jax.block_until_ready([jnp.linspace(0, 1, elements) for _ in range(leaves)])
input("ready")
stop(value, 70000 + 2, depth)
input("done")
"""
USUAL = {"array": (4_000_000, 1, 1), "leaf count": (1024, 200, 1), "stack depth": (1024, 1, 30)}


def measure():
    yield from _scaling()
    yield from _many_steps()
    yield from _many_stops()


def _many_stops():
    samples, times = [], []
    with _in_terminal(MANY_STOPS) as (terminal, program):
        began = time.perf_counter()
        for count in range(STOPS):
            terminal.expect_exact(str(700000 + count).encode())
            times.append(time.perf_counter() - began)
            if count + 1 in (STOPS // 10, STOPS):
                _drain(terminal)
                (app,) = program.children()
                samples.append({**_usage("program", program), **_usage("app", app)})
            began = time.perf_counter()
            terminal.send("c")
        terminal.expect(pexpect.EOF)
    work, baseline = f"{STOPS:,} stops", f"after {STOPS // 10:,}"
    yield from _growth(work, baseline, *samples)
    yield row(f"{work}, `c` to the next", times[-500:], baseline, times[500:1000])
    yield f"| {work}, processes left | {int(app.is_running())} | | | |"


def _many_steps():
    samples = []
    with _in_terminal(MANY_STEPS) as (terminal, program):
        for _ in range(2):
            terminal.expect_exact(b"measure", timeout=900)
            samples.append(_usage("program", program) | {"children": len(program.children())})
            terminal.sendline()
    yield from _growth(f"{STEPS:,} watched steps", f"after {STEPS // 10:,}", *samples)


def _scaling():
    for position, (name, usual) in enumerate(USUAL.items()):
        tenfold = [size * 10 if i == position else size for i, size in enumerate(usual)]
        (short, little), (long, much) = _one_stop(usual), _one_stop(tenfold)
        work, baseline = f"{name} of {tenfold[position]:,}", f"of {usual[position]:,}"
        yield row(f"{work}, trace to `c`", [long], baseline, [short])
        yield from _growth(work, baseline, {"added MiB": little}, {"added MiB": much})


def _one_stop(sizes):
    with _in_terminal(SCALED.format(sizes)) as (terminal, program):
        terminal.expect_exact(b"70001")
        terminal.send("c")
        terminal.expect_exact(b"ready")
        before, began = _mebibytes(program), time.perf_counter()
        terminal.sendline()
        terminal.expect_exact(b"70002")
        paused = _mebibytes(program)
        terminal.send("c")
        terminal.expect_exact(b"done")
        return time.perf_counter() - began, max(paused, _mebibytes(program)) - before


@contextlib.contextmanager
def _in_terminal(text):
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "program.py")
        with open(path, "w") as file:
            file.write(text)
        environment = {**os.environ, "TERM": "xterm-256color", "XDG_STATE_HOME": folder}
        with pexpect.spawn(
            sys.executable, [path], env=environment, dimensions=(40, 120), timeout=120,
            maxread=1 << 16,
        ) as terminal:  # fmt: skip
            terminal.delaybeforesend = terminal.delayafterread = None
            yield terminal, psutil.Process(terminal.pid)


def _drain(terminal):
    while terminal.expect([pexpect.TIMEOUT, rb".+"], timeout=0.5):
        pass


def _mebibytes(process):
    return process.memory_info().rss / 2**20


def _usage(name, process):
    return {
        f"{name}'s MiB": _mebibytes(process),
        f"{name}'s descriptors": process.num_fds(),
        f"{name}'s threads": process.num_threads(),
    }


def _growth(work, baseline, early, late):
    for name, first in early.items():
        ratio = f"{late[name] / first:.3g}" if first else ""
        yield f"| {work}, {name} | {late[name]:.0f} | {baseline} | {first:.0f} | {ratio} |"
