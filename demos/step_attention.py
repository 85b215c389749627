"""Step through a compiled attention layer: python demos/step_attention.py

n goes to the next line, s into a function, B back, and O to the line that made a variable.
m on `weights` shows the causal pattern, and [ and ] go through the batch.
"""

import jax
import jax.numpy as jnp
from flax import nnx

import jaxtui


def split_heads(x, heads):
    tokens, width = x.shape
    return x.reshape(tokens, heads, width // heads).swapaxes(0, 1)


def attend(queries, keys, values):
    scores = queries @ keys.mT / queries.shape[-1] ** 0.5
    is_visible = jnp.tri(scores.shape[-1], dtype=bool)
    weights = jax.nn.softmax(scores, where=is_visible)
    return weights @ values


class Attention(nnx.Module):
    def __init__(self, width, heads, rngs):
        self.heads = heads
        self.norm = nnx.LayerNorm(width, rngs=rngs)
        self.qkv = nnx.Linear(width, 3 * width, rngs=rngs)
        self.out = nnx.Linear(width, width, rngs=rngs)

    def __call__(self, x):
        q, k, v = jnp.split(self.qkv(self.norm(x)), 3, axis=-1)
        q = split_heads(q, self.heads)
        k = split_heads(k, self.heads)
        v = split_heads(v, self.heads)
        mixed = attend(q, k, v)
        merged = mixed.swapaxes(0, 1).reshape(x.shape)
        return x + self.out(merged)


@nnx.jit
def forward(layer, batch):
    outputs = jax.vmap(layer)(batch)
    return outputs


if __name__ == "__main__":
    layer = Attention(32, 4, nnx.Rngs(0))
    batch = jax.random.normal(jax.random.key(1), (3, 16, 32))
    print(jaxtui.record(forward)(layer, batch).shape)
