"""An empty tank in an adaptive solve: the root of its level has no gradient."""

import diffrax
import jax
import jax.numpy as jnp


def drain(t, levels, width):
    return -jnp.sqrt(width * levels) * jnp.array([1.0, 0.5])


def left(width):
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(drain), diffrax.Tsit5(), 0, 1, 0.05, jnp.array([1.0, 0.0]), width,
        stepsize_controller=diffrax.PIDController(1e-4, 1e-6),
    )  # fmt: skip
    return (solution.ys[0] ** 2).sum()


print("result", jax.jit(jax.value_and_grad(left))(0.1))
