"""How long it takes to get to a NaN's line, or into a recording. Each run is a fresh process."""

import json
import subprocess
import sys
import time
from collections import defaultdict

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxtui
from benchmarks.programs.ppo import run as run_ppo
from benchmarks.table import row, seconds
from jaxtui import testing
from jaxtui.engine.console import Console
from jaxtui.engine.resume import Continue
from jaxtui.replay.compiled_steps import offer_steps
from jaxtui.session.session import Session, breakpoints_ignored, session_replaced

RUNS = 3
EAGER = "`debug_nans` with `disable_jit`"


def measure():
    times = defaultdict(list)
    for _ in range(RUNS):
        for work in (
            "blocks",
            "blocks_eagerly",
            "loop",
            "loop_eagerly",
            "recording",
            "ppo",
            "ppo_plainly",
        ):
            command = [sys.executable, "-m", "benchmarks.replay", work]
            done = subprocess.run(command, capture_output=True, check=True, timeout=900)
            for name, duration in json.loads(done.stdout.splitlines()[-1]).items():
                times[name].append(duration)
    yield row("to a NaN's line, 12 blocks", times["blocks"], EAGER, times["blocks eagerly"])
    yield row("the same", times["blocks"], "the step's first call", times["first call"])
    yield row("to a NaN at iteration 9,000", times["loop"], EAGER, times["loop eagerly"])
    yield row(
        "recording 12 blocks", times["recording"], "the step's first call", times["first call"]
    )
    yield row("a step in the recording", times["step"], "a healthy call", times["healthy"])
    yield row("the first `n` in PPO", times["ppo"], "its first call", times["ppo plainly"])


class Block(nnx.Module):
    def __init__(self, rngs, is_faulty):
        self.norm, self.second_norm = nnx.LayerNorm(64, rngs=rngs), nnx.LayerNorm(64, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(4, 64, decode=False, rngs=rngs)
        self.up, self.down = nnx.Linear(64, 256, rngs=rngs), nnx.Linear(256, 64, rngs=rngs)
        self.is_faulty = is_faulty

    def __call__(self, x, scale):
        x = x + self.attention(self.norm(x))
        hidden = nnx.gelu(self.up(self.second_norm(x)))
        if self.is_faulty:
            hidden = hidden * jnp.sqrt(scale)
        return x + self.down(hidden)


class Transformer(nnx.Module):
    def __init__(self):
        self.blocks = nnx.data([Block(nnx.Rngs(i), is_faulty=i == 7) for i in range(12)])

    def __call__(self, x, scale):
        for block in self.blocks:
            x = block(x, scale)
        return x


@nnx.jit
def train_step(model, optimizer, x, scale):
    loss, grads = nnx.value_and_grad(lambda model: jnp.mean(model(x, scale) ** 2))(model)
    optimizer.update(model, grads)
    return loss


def _training():
    model = Transformer()
    optimizer = nnx.Optimizer(model, optax.adam(1e-4), wrt=nnx.Param)
    return model, optimizer, np.random.default_rng(0).normal(size=(8, 32, 64)).astype(np.float32)


@jax.jit
def filtered(xs):
    # Without `jit`, a scan over `xs` itself would compile a slice for each iteration.
    def step(carry, _):
        state, i = carry
        return (jnp.tanh(0.9 * state + jnp.log(xs[i])), i + 1), None

    xs = jnp.asarray(xs)
    return jax.lax.scan(step, (jnp.zeros(16), jnp.int32(0)), length=len(xs))[0]


def _signal(is_faulty):
    xs = np.ones((10_000, 16), np.float32)
    xs[9000, 3] = -1 if is_faulty else 1
    return xs


def _to_the_stop(work):
    with testing.collect_stops() as stops:
        duration = seconds(work)
    assert len(stops) == 1 and stops[0].timeline
    return duration


def _to_the_error(work):
    began = time.perf_counter()
    try:
        with jax.disable_jit(), jax.debug_nans(True):
            work()
    except FloatingPointError:
        return time.perf_counter() - began
    raise AssertionError("there was no NaN")


def blocks():
    step, arguments = jaxtui.stop_on_nan(train_step), _training()
    first = seconds(lambda: step(*arguments, 1.0))
    return {"first call": first, "blocks": _to_the_stop(lambda: step(*arguments, -1.0))}


def blocks_eagerly():
    arguments = _training()
    return {"blocks eagerly": _to_the_error(lambda: train_step(*arguments, -1.0))}


def loop():
    guarded = jaxtui.stop_on_nan(filtered)
    guarded(_signal(False))
    return {"loop": _to_the_stop(lambda: guarded(_signal(True)))}


def loop_eagerly():
    return {"loop eagerly": _to_the_error(lambda: filtered(_signal(True)))}


def recording():
    arguments, times = _training(), {}

    def show(debugger):
        times["recording"] = time.perf_counter() - began
        console = Console(debugger)
        steps = [seconds(lambda: console.run("s") or debugger.view.tree(0)) for _ in range(60)]
        times["step"] = float(np.median(steps))
        return Continue()

    began = time.perf_counter()
    with session_replaced(Session(show)):
        jaxtui.record(train_step)(*arguments, 1.0)
    jax.block_until_ready(train_step(*arguments, 1.0))
    return times | {"healthy": seconds(lambda: train_step(*arguments, 1.0))}


def ppo():
    """From the key to the next line's stop, the rest of the call included."""
    times = []

    def show(debugger):
        times.append(time.perf_counter())
        return Continue() if debugger.stop.timeline else Console(debugger).run("n")

    offer_steps()
    with session_replaced(Session(show)):
        run_ppo()
    pressed, arrived = times
    return {"ppo": arrived - pressed}


def ppo_plainly():
    with breakpoints_ignored():
        return {"ppo plainly": seconds(run_ppo)}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]]()))
