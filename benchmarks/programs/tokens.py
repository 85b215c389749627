"""Trains on padded tokens, with dropout and a custom rule. It prints the time of each call."""

import json
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax


@jax.custom_vjp
def squash(x):
    return jnp.tanh(x)


squash.defvjp(lambda x: (jnp.tanh(x),) * 2, lambda y, g: (g * (1 - y * y),))
OPTIMIZER = optax.adam(1e-4)


def loss_of(params, tokens, labels, key):
    x = params["table"][tokens]
    x *= jax.random.bernoulli(key, 0.9, x.shape[-1:])
    for weight in params["layers"]:
        x = squash(x @ weight)
    logits = jax.nn.log_softmax(x @ params["table"].T)
    losses = jnp.where(labels >= 0, -logits[jnp.arange(len(labels)), labels], 0)
    return losses.mean(), (logits.argmax(-1) == labels).sum()


@jax.jit(donate_argnums=0)
def step(state, tokens, labels, key):
    params, moments = state
    grads, right = jax.grad(loss_of, has_aux=True)(params, tokens, labels, key)
    updates, moments = OPTIMIZER.update(grads, moments)
    return (optax.apply_updates(params, updates), moments), right


random = np.random.default_rng(0)
table, *layers = (jnp.asarray(random.normal(size=(512, 512)) / 23) for _ in range(4))
params = {"table": table, "layers": layers}
state, times = (params, OPTIMIZER.init(params)), []
for key in jax.random.split(jax.random.key(0), 150):
    tokens, labels = random.integers(0, 512, (2, 768))
    labels[-50:] = -100
    began = time.perf_counter()
    state, _ = jax.block_until_ready(step(state, tokens, labels, key))
    times.append(time.perf_counter() - began)
print(json.dumps(times))
