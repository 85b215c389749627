"""A rewrite that gives other logits: python demos/port.py

`fast` has other names, other operations and a `scan`. One of its lines is wrong.
"""

import jax
import jax.numpy as jnp

import jaxtui

TOKENS, WIDTH, HEADS, LAYERS = 24, 32, 4, 4
SIZE = WIDTH // HEADS


def plain(x, layers):
    for wq, wk, wv, w_up, w_down in layers:
        heads = []
        for h in range(HEADS):
            q, k, v = (x @ w[:, h * SIZE : (h + 1) * SIZE] for w in (wq, wk, wv))
            weights = jnp.exp(q @ k.T / SIZE**0.5) * jnp.tri(TOKENS)
            heads.append(weights / weights.sum(1, keepdims=True) @ v)
        x = x + jnp.concatenate(heads, 1)
        hidden = jax.nn.gelu(x @ w_up, approximate=False)
        x = jax.nn.standardize(x + hidden @ w_down)
    return x


@jax.jit
def fast(x, layers):
    def layer(x, w):
        q, k, v = jnp.einsum("td,ndo->nto", x, w[:3]).reshape(3, TOKENS, HEADS, SIZE)
        scores = jnp.einsum("qhd,khd->hqk", q, k) * SIZE**-0.5
        probs = jax.nn.softmax(scores, where=jnp.tri(TOKENS, dtype=bool))
        x += jnp.einsum("hqk,khd->qhd", probs, v).reshape(TOKENS, WIDTH)
        up = x @ w[3]
        active = jax.nn.gelu(up)
        x += active @ w[4]
        return jax.nn.standardize(x), None

    return jax.lax.scan(layer, x, layers)[0]


def main():
    x = jax.random.normal(jax.random.key(0), (TOKENS, WIDTH))
    layers = jax.random.normal(jax.random.key(1), (LAYERS, 5, WIDTH, WIDTH)) / WIDTH**0.5
    jaxtui.compare(fast, plain, x, layers)


if __name__ == "__main__":
    main()
