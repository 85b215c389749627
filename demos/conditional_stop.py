"""Gradient descent with too large a step: stops on the third time that the loss exceeds 1,000.

At the stop, try `p loss`, then `u` to see which step of the loop this is.
"""

import jax
import jax.numpy as jnp

import jaxtui


@jax.jit
def descend(w):
    loss, slope = jax.value_and_grad(lambda w: jnp.sum(w**2))(w)
    jaxtui.breakpoint(loss > 1000, name="diverging", ignore=2)
    return w - 1.5 * slope


def train():
    w = jnp.linspace(-1, 1, 64)
    for step in range(6):
        w = descend(w)


if __name__ == "__main__":
    train()
