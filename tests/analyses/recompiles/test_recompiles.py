"""`--recompiles` names each cause by its path, once, and is silent where nothing compiles again."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxtui import testing
from jaxtui.analyses import recompiles

X = np.ones((2, 2), np.float32)


@pytest.fixture
def stops():
    recompiles.start({"--recompiles": True})
    with testing.collect_stops() as stops:
        yield stops
    recompiles.end()


def changes(stops):
    return [list(stop.why) for stop in stops]


def on_mesh(*spec):
    return jax.device_put(X, NamedSharding(Mesh(np.array(jax.devices()[:2]), ("d",)), P(*spec)))


@pytest.mark.parametrize(
    ("first", "second", "line"),
    [
        (lambda: X, lambda: X[:1], "batch['x']: f32[2,2] → f32[1,2] (shape)"),
        (lambda: X, lambda: X.astype("float16"), "batch['x']: f32[2,2] → f16[2,2] (dtype)"),
        (lambda: 0.0, lambda: jnp.zeros(()), "batch['x']: weak f32[] → f32[] (weak type)"),
        (lambda: None, lambda: X, "batch['x']: None → f32[2,2] (tree structure)"),
        (
            lambda: [X],
            lambda: [X, X],
            "batch['x']: list of 1 → list of 2 with [1] (tree structure)",
        ),
        (
            lambda: jnp.asarray(X),
            lambda: jax.device_put(X, jax.devices()[1]),
            "batch['x']: not committed → on cpu:1 (commitment)",
        ),
        (
            lambda: on_mesh(),
            lambda: on_mesh("d"),
            "batch['x']: P() on the mesh (d=2) → P('d') on the mesh (d=2) (sharding)",
        ),
    ],
)
def test_a_change_of_an_argument(stops, first, second, line):
    step = jax.jit(lambda batch, rate: jax.tree.map(lambda x: x * rate, batch))
    for make, rate in ((first, 0.1), (first, 0.2), (second, 0.3), (second, 0.4)):
        step({"x": make(), "y": X}, rate)
    assert changes(stops) == [[line]]
    assert stops[0].reason == "recompiled" and stops[0].locals["rate"] == 0.3
    assert "compiled 2 times" in stops[0].notices[0]


def test_a_static_argument_stops_once_and_a_traced_one_is_not_blamed(stops):
    top = jax.jit(lambda x, shift, k: x[:k] + shift, static_argnames="k")
    for k in (1, 2, 3):
        top(np.ones(4), k - 1, k=k)
    assert changes(stops) == [["k: 1 → 2 (static argument)"]]


def test_an_object_that_equals_only_itself(stops):
    class Settings:
        scale = 2

    @dataclasses.dataclass(frozen=True)
    class Frozen:
        scale: int

    step = jax.jit(lambda x, settings: x * settings.scale, static_argnums=1)
    for _ in range(2):
        step(X, Settings())
    other = jax.jit(lambda x, settings: x + settings.scale, static_argnums=1)
    for scale in (1, 1, 3):
        other(X, Frozen(scale))
    assert changes(stops) == [
        ["settings: Settings → another Settings (new object)"],
        ["settings.scale: 1 → 3 (Python attribute)"],
    ]


def test_an_attribute_deep_in_an_nnx_module(stops):
    class Head(nnx.Module):
        def __init__(self):
            self.temperature = 1.0

    model = nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), Head())
    step = nnx.jit(lambda model, x, rate: model.layers[0](x) * rate / model.layers[1].temperature)
    for rate in (0.5, 0.25, 0.125):
        model.layers[1].temperature = rate
        step(model, X, rate)
    assert changes(stops) == [["model.layers[1].temperature: 0.5 → 0.25 (Python attribute)"]]
    assert stops[0].place.function == "test_an_attribute_deep_in_an_nnx_module"


def test_an_attribute_of_an_equinox_module(stops):
    eqx = pytest.importorskip("equinox")
    step = eqx.filter_jit(lambda model, x: x * model[0].p)
    for p in (0.1, 0.2, 0.3):
        step([eqx.nn.Dropout(p)], X)
    assert changes(stops) == [["model[0].p: 0.1 → 0.2 (Python attribute)"]]


def test_a_new_function_on_each_call(stops):
    for shift in range(3):
        jax.jit(functools.partial(lambda by, x: x + by, shift))(X)
    for _ in range(3):
        jax.lax.scan(lambda total, row: (total + row, None), X[0], X)
    assert ["new function object" in stop.why[0] for stop in stops] == [True, True]
    assert stops[1].notices[0].startswith("scan of <lambda>")


def test_a_setting(stops):
    square = jax.jit(lambda x: x @ x)
    square(X)
    with jax.default_matmul_precision("highest"):
        square(X)
    assert changes(stops) == [["jax_default_matmul_precision: None → 'highest' (setting)"]]


class Stage:
    def __init__(self):
        self.step = jax.jit(self.apply)

    def apply(self, x):
        return x + 1


def test_an_argument_that_is_passed_by_name(stops):
    add = jax.jit(lambda x, y: x + y)
    add(X, X), add(X, y=X)
    assert changes(stops) == [["passed by name: none → y (keywords)"]]


def test_what_is_no_recompilation(stops):
    def loss(x):
        return jnp.sin(x).sum()

    compiled = jax.jit(loss)
    for _ in range(2):
        compiled(X), compiled(jnp.asarray(X)), jax.grad(compiled)(X), jax.vmap(compiled)(X)
    for function in (jax.grad(loss), jax.checkpoint(loss)):
        jax.jit(function)(X)
    for stage in [Stage() for _ in range(3)]:
        stage.step(X)
    for length in range(1, 4):
        jnp.ones(length).std(), nnx.Linear(length, 2, rngs=nnx.Rngs(0))
    assert stops == []


def test_the_table_at_exit(programs):
    programs.write("""
        step = jax.jit(lambda batch: batch.sum())
        once = jax.jit(lambda x: x + 1)
        for length in (4, 3, 2):
            print(once(step(jnp.ones(length))))
    """)
    said = programs.jaxtui("run", "--recompiles", "program.py", typed=["c"]).stdout
    assert said.count("Stopped at program.py:6 in <module>: recompiled") == 1 and "3.0" in said
    heading, columns, row, *_ = said[said.index("jaxtui: 1 function") :].splitlines()
    assert columns.split() == ["function", "compiles", "seconds", "causes"]
    assert row.split()[2] == "3" and row.endswith("shape: batch (2)")
