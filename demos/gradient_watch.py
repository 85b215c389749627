"""The distances are finite, but one is zero and its gradient is not: stops in the backward pass.

At the stop, try `g` on `grad`, and `history`.
"""

import jax
import jax.numpy as jnp

import jaxtui


def total_distance(points, centre):
    squared = ((points - centre) ** 2).sum(axis=-1)
    squared = jaxtui.watch(squared, "squared", when="nonfinite")
    return jnp.sqrt(squared).sum()


if __name__ == "__main__":
    points = jax.random.normal(jax.random.key(0), (200, 2))
    slope = jax.jit(jax.grad(total_distance))
    for centre in (jnp.zeros(2), jnp.ones(2), points[42]):
        slope(points, centre)
