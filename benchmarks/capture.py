"""What a breakpoint costs to compile, and to run when its condition never holds."""

import functools
import time

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import jaxtui
from benchmarks.table import row
from jaxtui import testing


def measure():
    with testing.collect_stops():
        _first_call(8)  # Loads jaxtui and the compiler.
        few, many = zip(*[(_first_call(8), _first_call(1024)) for _ in range(7)], strict=True)
        yield row("first call with a stop, 1,024 lanes", many, "8 lanes", few)
        yield from _steps(donates=False)
        yield from _steps(donates=True)


def _first_call(lanes):
    def triple(x):
        y = 3 * x
        jaxtui.breakpoint()
        return y

    x = jnp.arange(float(lanes))
    return _seconds(lambda: jax.jit(jax.vmap(triple))(x))


NONE, ARRAY, NAN, WATCH = GUARDS = (
    "no breakpoint",
    "`breakpoint(isnan(loss))`",
    '`breakpoint("nan")`',
    "`watch`",
)


def _steps(donates):
    steps = {guard: _train_step(guard, donates) for guard in GUARDS}
    times = {name: [] for name in steps}
    for _ in range(100):
        for name, step in steps.items():
            times[name].append(_seconds(step))
    baseline, *others = times
    for name in others:
        yield row(
            f"step{' that donates' if donates else ''}, {name}",
            times[name][5:],
            baseline,
            times[baseline][5:],
        )


def _train_step(guard, donates):
    layers = [nnx.Linear(512, 512, rngs=nnx.Rngs(i)) for i in range(4)]
    graph, params = nnx.split(nnx.Sequential(*layers))
    optimizer = optax.adam(1e-4)
    x = jax.random.normal(jax.random.key(0), (512, 512))

    def loss_of(params, x):
        hidden = x
        for layer in nnx.merge(graph, params).layers:
            hidden = jnp.tanh(layer(hidden))
        if guard == WATCH:
            hidden = jaxtui.watch(hidden, "hidden")
        loss = jnp.mean((hidden - x) ** 2)
        if guard in (ARRAY, NAN):
            jaxtui.breakpoint("nan" if guard == NAN else jnp.isnan(loss))
        return loss

    @functools.partial(jax.jit, donate_argnums=0 if donates else ())
    def step(state, x):
        params, moments = state
        updates, moments = optimizer.update(jax.grad(loss_of)(params, x), moments)
        return optax.apply_updates(params, updates), moments

    state = params, optimizer.init(params)

    def run():
        nonlocal state
        state = step(state, x)
        return state

    return run


def _seconds(work):
    began = time.perf_counter()
    jax.block_until_ready(work())
    return time.perf_counter() - began
