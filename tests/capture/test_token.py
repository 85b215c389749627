"""`token=`: returned intact, and replaced by an assignment at the stop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxtui
from tests.support.helpers import Talk
from tests.support.transforms import OUTER, mesh, sharded

X = np.array([1.0, 2.0], np.float32)


def square(x):
    x = jaxtui.breakpoint(token=x)
    return x * x


@OUTER
def test_the_program_and_its_gradient_get_the_new_value(outer):
    talk = Talk(["x = x + 10"], outer(jax.value_and_grad(square)), 1.0)
    assert talk.answers == ["(x: the program will get this value)"]
    assert talk.result == (121, 22)


@OUTER
def test_under_vmap_an_assignment_changes_the_selected_lane(outer):
    lines = ["lane 1", "x = 5", "lane all", "p x.tolist()"]
    talk = Talk(lines, outer(jax.vmap(jax.grad(square))), jnp.asarray(X))
    assert (talk.answers[3], talk.result.tolist()) == ("[1.0, 5.0]", [2, 10])
    assert Talk(["lane all", "x = -x"], outer(jax.vmap(jax.grad(square))), X).result.tolist() == [
        -2,
        -4,
    ]


@OUTER
@pytest.mark.parametrize(
    ("line", "why"),
    [
        ("x = x[:1]", "expects f32[2], not f32[1]"),
        ("x = x.astype(int)", "expects f32[2], not i32[2]"),
        ("x = 'text'", "expects f32[2], not str"),
        ("x = (x, x)", "The program expects"),
    ],
)
def test_a_wrong_shape_or_dtype_is_refused(outer, line, why):
    talk = Talk(["x = x + 1", line, "p x.tolist()"], outer(square), jnp.asarray(X))
    assert talk.answers[1].startswith("*** Refused")
    assert why in talk.answers[1]
    assert (talk.answers[2], talk.result.tolist()) == ("[2.0, 3.0]", [4, 9])


@OUTER
def test_a_pytree_with_a_key(outer):
    def step(state):
        state = jaxtui.breakpoint(token=state)
        return state["w"], jax.random.key_data(state["key"])

    state = {"w": jnp.asarray(X), "key": jax.random.key(0)}
    talk = Talk(
        ["state['w'] = np.zeros(2)", "state['key'] = jax.random.key(7)"], outer(step), state
    )
    assert [part.tolist() for part in talk.result] == [[0, 0], [0, 7]]
    assert state["w"].tolist() == [1, 2]


def test_it_passes_through_where_the_condition_does_not_hold():
    def step(x):
        x = jaxtui.breakpoint(x[0] > 1, token=x)
        return x

    each = jax.jit(sharded(step))
    assert Talk(["x = x * 10"], each, X).result.tolist() == [1, 20]
    whole = jax.device_put(X + 1, NamedSharding(mesh("d"), P("d")))
    assert Talk(["x = x * 10"], jax.jit(step), whole).result.tolist() == [20, 30]


def test_other_variables_stay_the_stops_own():
    def step(x):
        return jaxtui.breakpoint(token=x + 1)

    talk = Talk(["x = x * 10"], jax.jit(step), 1.0)
    assert ("will not see it" in talk.answers[0], talk.result) == (True, 2)
