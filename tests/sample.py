import jax
import jax.numpy as jnp


def layer(params, x):
    """A function with exact values, so that its screen is the same everywhere."""
    hidden = x * params["scale"] - 3
    logs = jnp.where(hidden > 0, hidden, jnp.log(hidden))
    jax.debug.breakpoint(backend="tui", when="nan")
    return logs.sum()


def train():
    params = {"scale": jnp.ones(8), "bias": jnp.zeros(8, jnp.bfloat16)}
    return jax.jit(layer)(params, jnp.arange(48.0).reshape(6, 8))
