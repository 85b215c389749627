"""A breakpoint says so when the backward pass runs it."""

import jax
import jax.numpy as jnp
import pytest

import jaxtui
from tests.support.helpers import Talk, steps_offered, stops_of


@jax.jit
def wave(x):
    jaxtui.breakpoint()
    return jnp.sin(jnp.sin(x))


@jax.custom_vjp
def with_an_adjoint(x):
    return wave(x)


with_an_adjoint.defvjp(lambda x: (wave(x), x), lambda x, gradient: (gradient * wave(x),))


@pytest.mark.parametrize("compiled", [jax.jit, lambda function: function], ids=["jit", "eager"])
@pytest.mark.parametrize(
    ("function", "expected"),
    [(wave, [False]), (jax.checkpoint(wave), [False]), (with_an_adjoint, [False, True])],
)
def test_one_trace_in_both_passes(compiled, function, expected):
    stops = stops_of(compiled(jax.value_and_grad(lambda x: function(x) ** 2)), 0.5)
    assert [stop.backward for stop in stops] == expected


def test_such_a_stop_can_be_stepped_from():
    gradient = jax.jit(jax.grad(lambda x: with_an_adjoint(x) ** 2))
    with steps_offered():
        _, backward, step = Talk(["c", "n"], gradient, 0.5).stops
    assert backward.backward and step.timeline and step.backward
