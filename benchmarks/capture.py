"""What a breakpoint under vmap costs to compile."""

import io

import jax
import jax.numpy as jnp

import jaxtui
from benchmarks.table import row, seconds
from jaxtui import testing


def measure():
    with testing.collect_stops():
        _first_call(8)  # Loads jaxtui and the compiler.
        few, many = zip(*[(_first_call(8), _first_call(1024)) for _ in range(7)], strict=True)
        yield row("first call with a stop, 1,024 lanes", many, "8 lanes", few)
        yield row("the same", many, "JAX's own breakpoint", [_first_call(1024, _jaxs_own)])


def _ours(x):
    y = 3 * x
    jaxtui.breakpoint()
    return y


def _jaxs_own(x):
    y = 3 * x
    jax.debug.breakpoint(stdin=io.StringIO("c\n" * 2000), stdout=io.StringIO(), num_frames=1)
    return y


def _first_call(lanes, triple=_ours):
    x = jnp.arange(float(lanes))
    return seconds(lambda: (jax.jit(jax.vmap(triple))(x), jax.effects_barrier()))
