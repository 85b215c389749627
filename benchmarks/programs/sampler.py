"""A dose of zero gives NUTS a NaN for a gradient, and its chain never moves."""

import blackjax
import jax
import jax.numpy as jnp

doses = jnp.array([0.0, 1.0, 2.0])


def log_density(potency):
    effects = jnp.sqrt(jnp.exp(potency) * doses)
    return -((effects - doses) ** 2).sum() - potency**2


nuts = blackjax.nuts(log_density, 0.1, jnp.ones(1))


@jax.jit
def chain(key):
    def step(state, key):
        state, _ = nuts.step(key, state)
        return state, state.position

    return jax.lax.scan(step, nuts.init(0.5), jax.random.split(key, 200))


print("result", chain(jax.random.key(0))[0])
