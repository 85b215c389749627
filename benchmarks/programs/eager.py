"""Healthy code that never meets `jit`. It prints how long each kind of work takes once warm."""

import json
import time

import jax
import jax.numpy as jnp


def arithmetic(x):
    for _ in range(500):
        x = jnp.tanh(x * 0.9 + 0.1) - x.mean()
    return x


def descent(x):
    for _ in range(30):
        x = x - 0.1 * jax.grad(lambda x: jnp.sum(jnp.sin(x @ x.T) ** 2))(x)
    return x


def masking(x):
    for _ in range(300):
        x = jax.nn.softmax(jnp.where(x > 0.01, x, -jnp.inf)) + 0.1
    return x


def timed(work, x):
    began = time.perf_counter()
    work(x).block_until_ready()
    return time.perf_counter() - began


small, large = jnp.ones((8, 8)), jnp.ones((512, 512))
works = {
    "small arrays": (arithmetic, small),
    "large arrays": (arithmetic, large),
    "`grad`": (descent, small),
    "masks of -inf": (masking, small),
}
print(json.dumps({name: min(timed(*work) for _ in range(3)) for name, work in works.items()}))
