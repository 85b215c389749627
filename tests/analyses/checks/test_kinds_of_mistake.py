"""Each kind of mistake that stays finite, beside the healthy code that looks most like it.

A function has the mistake on the line that ends in "# !".
"""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax

import jaxtui

X = np.linspace(0.5, 2, 15, dtype="f4").reshape(5, 3)
KEY = np.array([0, 7], "u4")
CASES = []


def case(*arguments, reason=None, says=""):
    def add(function):
        CASES.append(pytest.param(function, arguments, reason, says, id=function.__name__))
        return function

    return add


def ints(*numbers):
    return np.array(numbers, "i4")


index = functools.partial(case, reason="index out of range")


@index(X, ints(1, 7, 2), says="Index 7 at [1] is outside an axis of 5. It is clamped")
def clamped(x, i):
    return x[i].sum()  # !


@index(X, ints(1, -9), says="Index -9 at [1] is outside an axis of 5")
def far_below(x, i):
    return x[i].sum()  # !


@index(X, ints(1, 7), says="The result is nan")
def taken(x, i):
    return jnp.take(x, i, axis=0)  # !


@index(X, ints(1, 5), says="Index 5 at [1] is outside an axis of 5. The update is dropped")
def dropped(x, i):
    return jnp.asarray(x).at[i].add(1)  # !


@index(X, np.int32(4), says="Index 4 is outside an axis of 5, where a slice can start up to 3")
def cache_is_full(x, i):
    return lax.dynamic_update_slice(x, -x[:2], (i, 0))  # !


@index(X, ints(0, 4), says="a slice can start up to 3")
def cache_of_one_lane_is_full(x, starts):
    return jax.vmap(lambda i: lax.dynamic_update_slice(x, -x[:2], (i, 0)))(starts)  # !


@index(ints(0, 3, 1), says="Label 3 at [1] is outside 3 classes")
def label_without_a_class(labels):
    return jax.nn.one_hot(labels, 3)  # !


@index(X, ints(0, -1, 2, 1, 1), says="Index -1 at [1, 0] comes from the data, and wraps round to 2")
def padding_without_a_mask(x, labels):
    return optax.softmax_cross_entropy_with_integer_labels(x, labels).mean()  # !


@index(X, ints(-100, 1, 9, -100, 0), says="Index 9 at [2], one of 3,")
def a_bad_label_beside_padding(x, labels):
    picked = x[jnp.arange(5), labels]  # !
    return jnp.where(labels >= 0, picked, 0).sum()


@index(X, ints(0, 1, 8, 2), says="Index 8")
def only_the_gradient_goes_astray(x, tokens):
    def loss(x):
        return lax.scan(lambda total, i: (total + x[i].sum(), None), 0.0, tokens)[0]  # !

    return jax.grad(loss)(x)


@case(X, ints(1, 7, -9))
def asked_for(x, i):
    x = jnp.asarray(x)
    read = x.at[i].get(mode="clip") + x.at[i].get(mode="fill", fill_value=0)
    return read, x.at[i].get(mode="fill"), x.at[i].add(1, mode="drop"), jnp.bincount(i, length=3)


@case(X, ints(0, -100, 2, 9, -1))
def masked(x, labels):
    def loss(x):
        is_real = (labels >= 0) & (labels < 3)
        by_class = (jax.nn.one_hot(labels, 3) * x).sum(1)
        return ((x[jnp.arange(5), labels] + by_class) * is_real).sum()

    return jax.value_and_grad(loss)(x)


@case(X, np.int32(-1), ints(0, 1))
def ordinary_negative_indices(x, i, rows):
    x = jnp.asarray(x)
    return x[i], x[rows - 1], x[jnp.array([-1, -2])], x.at[jnp.where(rows > 0, rows, 5)].set(0)


@case(np.int32(50_000), reason="integer overflow", says="mul does not fit int32")
def tokens_seen(step):
    return 1 / (step * 65_536)  # !


@case(np.full(3, 100, "i1"), reason="integer overflow", says="add at [0], one of 3, does not fit")
def small_integers(x):
    return x + x  # !


@case(np.int32(2**31 - 1), jax.random.key(0))
def hashing_and_guarded_counts(count, key):
    hashed = count.astype("u4") * np.uint32(2654435761)
    return hashed, optax.safe_increment(count), jax.random.randint(key, (9,), -(2**31), 2**31 - 1)


@case(X, X[:3, :1], X[:, 0], reason="broadcast", says="(5, 1) and (5,) become (5, 5)")
def column_against_vector(x, w, y):
    return jax.grad(lambda w: ((jnp.tanh(x @ w + 1) - y) ** 2).mean())(w)  # !


@case(X[:, :1], X[:, 0], reason="broadcast")
def in_a_librarys_loss(targets, predicted):
    return optax.sigmoid_binary_cross_entropy(predicted, targets).mean()  # !


@case(X[:3], X[:3, :1])
def pairs_on_purpose(x, w):
    y, norms = x[:, 0], lax.rsqrt((x * x).mean(1, keepdims=True))
    return (y[:, None] - y).sum(), (x @ w - y[None]).sum(), (norms * y).sum(), (x @ w * y) @ x


@case(KEY, reason="key reused", says="jax.random.normal(key, (3,))")
def two_draws(key):
    noise = jax.random.normal(key, (3,))
    return noise * jax.random.bernoulli(key, 0.5, (4, 3))  # !


@case(jax.random.key(0), reason="key reused", says="in each iteration")
def in_a_loop(key):
    return lax.fori_loop(0, 9, lambda _, x: x + jax.random.normal(key), 0.0)  # !


@case(jax.random.key(0), X, reason="key reused", says="in each iteration")
def in_each_scanned_layer(key, weights):
    def layer(x, w):
        return jnp.tanh(x * w) * jax.random.bernoulli(key, 0.9, x.shape), None  # !

    return jax.grad(lambda weights: lax.scan(layer, jnp.ones(3), weights)[0].sum())(weights)


@case(jax.random.key(0), X)
def one_mask_for_all_steps(key, weights):
    def loss(weights):
        mask = jax.random.bernoulli(key, 0.9, (3,))
        return lax.scan(lambda x, w: (jnp.tanh(x * w) * mask, None), jnp.ones(3), weights)[0].sum()

    return jax.grad(loss)(weights)


@case(jax.random.key(0), reason="key reused", says="an earlier one of this line")
def split_twice(key):
    return [jax.random.normal(jax.random.split(key)[0]) for _ in range(2)]  # !


@case(jax.random.key(0), X)
def draws_that_are_repeated_for_a_reason(key, x):
    def loss(x, key):
        return jax.checkpoint(lambda x: jnp.sin(x * jax.random.normal(key, x.shape)))(x).sum()

    def either(flag, key):
        return lax.cond(flag, jax.random.normal, jax.random.uniform, key)

    one, other, unused = jax.random.split(key, 3)
    jax.random.normal(unused), jax.random.normal(unused)
    return (
        loss(x, one),
        jax.grad(loss)(x, one),
        jax.vmap(either)(x[0] > 1, jax.random.split(other, 3)),
    )


def with_rule(function, backward):
    custom = jax.custom_vjp(function)
    custom.defvjp(lambda x: (function(x), x), backward)
    return custom


@case(X, reason="wrong gradient", says="is off by")
def a_term_is_missing(x):
    def backward(x, g):
        return (g * jax.nn.sigmoid(x),)  # !

    swish = with_rule(lambda x: x * jax.nn.sigmoid(x), backward)
    return jax.grad(lambda x: jax.vmap(swish)(x).sum())(x)


@case(X, reason="wrong gradient", says="off by 50%")
def a_factor_is_missing(x):
    @functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
    def power(x, n):
        return x**n

    @power.defjvp
    def _(n, primals, tangents):
        return primals[0] ** n, primals[0] ** (n - 1) * tangents[0]  # !

    return jax.grad(lambda x: power(x, 2).sum())(x)


@case(X)
def rules_that_are_right_or_meant(x):
    rules = (
        with_rule(jnp.sin, lambda x, g: (g * jnp.cos(x),)),
        with_rule(lambda x: jnp.round(x) + x, lambda x, g: (2 * g,)),
        with_rule(lambda x: x, lambda x, g: (-g.clip(-1, 1),)),
        with_rule(lambda x: (x > 1) * 1.0, lambda x, g: (g / (1 + x * x),)),
        with_rule(
            lambda x: jnp.log1p(jnp.exp(60 * x)), lambda x, g: (60 * g * nnx.sigmoid(60 * x),)
        ),
    )
    relu = with_rule(lambda x: jnp.maximum(x, 0), lambda x, g: (g * (x > 0),))
    unused = with_rule(jnp.cos, lambda x, g: (3 * g,))
    short = with_rule(jnp.tanh, lambda x, g: (g * (1 - jnp.tanh(x) ** 2),))

    def loss(x):
        return (sum(f(x) for f in rules) + relu(x * (x > 1)) + short(x.astype("bfloat16"))).sum()

    return jax.grad(loss)(x), unused(x)


PARAMETERS = {"router": X[:3], "scale": X[0], "unused": X[1]}


@case(PARAMETERS, X, reason="no gradient", says="depends on router only through argmax")
def hard_routing(params, x):
    def loss(params):
        chosen = jnp.tanh(x @ params["router"]).argmax(1)  # !
        return (jax.nn.one_hot(chosen, 3) * params["scale"]).sum()

    return jax.grad(loss)(params)


@case(PARAMETERS, X, reason="no gradient", says="scale only through round")
def rounded_in_a_loop(params, x):
    def step(total, row):
        return total + jnp.round(row * params["scale"]), None  # !

    def loss(given):
        params.update(given)
        return lax.scan(step, jnp.zeros(3), x @ given["router"])[0].sum()

    params = dict(params)
    return jax.grad(loss)(dict(params))


@case(PARAMETERS, X)
def gradients_that_are_stopped_on_purpose(params, x):
    def loss(params):
        target = lax.stop_gradient(jnp.round(x @ params["router"]))
        scale = params["scale"] + lax.stop_gradient(jnp.round(params["scale"]) - params["scale"])
        return ((x * scale - target) ** 2).sum() + (lax.stop_gradient(params["unused"]) > 0).sum()

    return jax.grad(loss)(params)


@case(X.astype(jnp.bfloat16), reason="update lost", says="100% of the update to w vanishes")
def short_weights(w):
    return w - 1e-4 * jnp.sign(w)  # !


@case(np.float32(4e5), reason="update lost", says="vanishes in float32")
def a_clock_that_stands_still(time):
    return time + 0.01  # !


@case(X.astype(jnp.bfloat16), X)
def updates_that_arrive_or_are_none(w, master):
    return w - 0.1 * w, w - 0 * w, master - 1e-4


@pytest.mark.parametrize(
    "outer", [jax.jit, pytest.param(lambda f: f, marks=pytest.mark.long)], ids=["jit", "eager"]
)
@pytest.mark.parametrize(("function", "arguments", "reason", "says"), CASES)
def test_only_a_mistake_is_found_and_on_its_line(outer, function, arguments, reason, says):
    lines, first = inspect.getsourcelines(function)
    marked = [first + at for at, line in enumerate(lines) if line.endswith("# !\n")]
    found = jaxtui.check(outer(function), *jax.tree.map(jnp.asarray, arguments))
    assert [(x.reason, x.lineno) for x in found] == [(reason, line) for line in marked], found
    assert all(says in x.description and x.filename == __file__ and x.hint for x in found), found
