"""A batch of 1,024 is one stop, on the first of the three lanes that went NaN.

At the stop, try `]`, `p row` and `lane all`.
"""

import jax
import jax.numpy as jnp

import jaxtui


def normalize(row):
    centred = row - row.mean()
    scaled = centred / centred.std()
    jaxtui.breakpoint("nan")
    return scaled


if __name__ == "__main__":
    rows = jax.random.normal(jax.random.key(0), (1024, 16))
    jax.jit(jax.vmap(normalize))(rows.at[jnp.array([7, 300, 1000])].set(1.0))
