import equinox as eqx
import jax
import jax.numpy as jnp

import jaxtui


def layer(params, x):
    """A function with exact values, so that its screen is the same everywhere."""
    hidden = x * params["scale"] - 3
    logs = jnp.where(hidden > 0, hidden, jnp.log(hidden))
    jax.debug.breakpoint(backend="tui", when="nan")
    return logs.sum()


def train():
    params = {"scale": jnp.ones(8), "bias": jnp.zeros(8, jnp.bfloat16)}
    return jax.jit(layer)(params, jnp.arange(48.0).reshape(6, 8))


class Gate(eqx.Module):
    weight: jax.Array

    def __call__(self, x):
        return jax.nn.relu(x * self.weight)


class Gates(eqx.Module):
    open: Gate
    shut: Gate

    def __call__(self, x):
        return self.open(x) + self.shut(x)


def fit():
    model = Gates(Gate(jnp.arange(8.0)), Gate(-jnp.ones(8)))
    for step in range(1, 5):
        x = jnp.ones((4, 8)) * step
        grads = jax.grad(lambda model, x: model(jaxtui.watch(x, "x")).sum())(model, x)
    signs = (jnp.arange(48.0).reshape(6, 8) - 20).at[4, 2].set(jnp.nan)
    jaxtui.breakpoint(num_frames=1)
