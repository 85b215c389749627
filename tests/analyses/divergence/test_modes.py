"""A function against itself: in another precision, without `jit`, or on one device."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxtui import find_divergence
from jaxtui.jax_internals.workbench import under_mesh
from tests.analyses.divergence.support import assert_parts, normal

X, WS = normal(0, 16, 32), normal(1, 6, 32, 32, scale=32**-0.5)


def layers(x, ws):
    def layer(x, w):
        return jax.nn.standardize(x + jax.nn.gelu(x @ w)), None

    x = jax.lax.scan(layer, x, ws)[0]
    return x.at[jnp.array([1, 1, 3])].add(x[:3])


@pytest.mark.parametrize("mode", ["eager", "float32", "float64", "cpu", "unsharded"])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_plain_rounding_is_no_finding(mode, dtype):
    assert find_divergence(jax.jit(layers), mode, X.astype(dtype), WS.astype(dtype)) is None
    assert not jax.config.jax_enable_x64


def spread(x, w, offset):
    h = (x @ w + offset).astype(w.dtype)
    variance = (h * h).mean(-1) - h.mean(-1) ** 2  # <- here
    return jnp.log1p(jnp.abs(variance))


@pytest.mark.parametrize(
    ("dtype", "mode", "offset"), [(jnp.bfloat16, "float32", 40), (jnp.float32, "float64", 3000)]
)
def test_the_line_that_loses_the_digits_is_named(dtype, mode, offset):
    found = find_divergence(jax.jit(spread), mode, X.astype(dtype), WS[0].astype(dtype), offset)
    assert_parts(found, spread, "amplified rounding")
    assert found.operation == "sub" and "digits" in found.description


def test_a_cast_inside_the_function_is_widened_too():
    def mixed(x):
        h = (x + 300).astype(jnp.bfloat16)
        return (h - 300).astype(jnp.float32)  # <- here

    assert_parts(find_divergence(mixed, "float32", X), mixed, "amplified rounding")


def test_a_sum_that_stalls_is_rounding_and_not_other_maths():
    def total(xs):
        def add(total, x):
            return total + x, None  # <- here

        return jax.lax.scan(add, xs[0], xs)[0]

    found = find_divergence(total, "float32", jnp.full((1000, 4), 0.7, jnp.bfloat16))
    assert_parts(found, total, "amplified rounding")


def test_an_overflow_of_float16_is_found():
    def norm(x):
        squares = x * x  # <- here
        return x / jnp.sqrt(squares.mean())

    found = find_divergence(norm, "float32", (X * 200).astype(jnp.float16))
    assert_parts(found, norm, "amplified rounding")


def test_a_tolerance_below_the_rounding_finds_the_cast():
    def mixed(x, w):
        h = jnp.tanh(x @ w)
        h = h.astype(jnp.bfloat16).astype(jnp.float32)  # <- here
        return jnp.sin(h) + 1

    assert find_divergence(mixed, "float32", X, WS[0]) is None
    found = find_divergence(mixed, "float32", X, WS[0], tolerance=1e-5)
    assert_parts(found, mixed, "amplified rounding")


def test_random_numbers_are_the_same_in_another_precision():
    def noisy(x, key):
        kept = jax.random.bernoulli(key, 0.5, x.shape)
        return jnp.where(kept, x + jax.random.uniform(key, x.shape, x.dtype), 0), key

    key = jax.random.key(0)
    assert find_divergence(jax.jit(noisy), "float64", X, key) is None
    assert find_divergence(jax.jit(noisy), "float32", X.astype(jnp.bfloat16), key) is None


SCALE = 2.0


def test_eager_shows_a_global_that_jit_has_frozen(monkeypatch):
    @jax.jit
    def scaled(x):
        h = jnp.tanh(x)
        h = h * SCALE  # <- here
        return jnp.sin(h) + x

    scaled(X)
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    found = find_divergence(scaled, "eager", X)
    assert_parts(found, scaled)
    assert found.hint == "With 3 in place of 2, it would agree."


def _miscompiled():
    """An operation that is right alone, and wrong as a part of a program."""
    primitive = Primitive("double")
    primitive.def_impl(lambda x: x * 2)
    primitive.def_abstract_eval(lambda x: x)
    wrong = mlir.lower_fun(lambda x: x * 2.5, multiple_results=False)
    mlir.register_lowering(primitive, lambda context, x: wrong(context, x))
    return primitive.bind


def test_a_program_that_is_wrong_only_when_compiled_is_narrowed_to_its_line():
    double = _miscompiled()

    def model(x, ws):
        def layer(x, w):
            h = jnp.tanh(x @ w)
            h = double(h)  # <- here
            return x + h, None

        return jnp.sin(jax.lax.scan(layer, jnp.cos(x), ws)[0])

    found = find_divergence(jax.jit(model), "eager", X, WS[:2])
    assert_parts(found, model, "compiler")
    assert found.iterations == (0,) and "does not cure it" in found.hint


def test_the_pass_that_changes_a_result_is_named():
    def model(x):
        h = jnp.abs(x) + 100
        h = jnp.log(jnp.exp(h))  # <- here
        return h / 2

    if not jnp.isfinite(jax.jit(model)(X)).all():
        pytest.skip("this XLA does not cancel log and exp")
    found = find_divergence(jax.jit(model), "eager", X)
    assert_parts(found, model, "compiler")
    assert "xla_disable_hlo_passes=algsimp" in found.hint


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_call_agrees_with_one_on_one_device(kind):
    mesh = jax.make_mesh((4, 2), ("data", "model"), axis_types=(kind,) * 2)
    x = jax.device_put(X, NamedSharding(mesh, P("data")))
    w = jax.device_put(WS[0], NamedSharding(mesh, P(None, "model")))

    def loss(x, w):
        return (jnp.tanh(x @ w) * jnp.ones_like(x @ w)).sum(0) - 1e-3 * x.sum()

    with under_mesh(mesh):
        assert find_divergence(jax.jit(loss), "unsharded", x, w) is None
        assert find_divergence(jax.jit(loss), "float64", x, w, tolerance=1e-9) is not None


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_mistake_on_one_device_of_a_shard_map_gives_the_device(kind):
    mesh = jax.make_mesh((4,), ("data",), axis_types=(kind,))
    x = jax.device_put(X, NamedSharding(mesh, P("data")))

    def block(x, w):
        h = jnp.tanh(x @ w)
        h = h + (jax.lax.axis_index("data") == 2)  # <- here
        return jnp.sin(h) @ w

    ours = jax.jit(jax.shard_map(block, mesh=mesh, in_specs=(P("data"), P()), out_specs=P("data")))
    with under_mesh(mesh):
        found = find_divergence(ours, lambda x, w: jnp.sin(jnp.tanh(x @ w)) @ w, x, WS[0])
    assert_parts(found, block)
    assert found.device == 2


@pytest.mark.parametrize("is_summed", [True, False])
def test_unsharded_shows_a_forgotten_collective(is_summed):
    mesh = jax.make_mesh((4,), ("data",), axis_types=(AxisType.Auto,))

    def block(x, w):
        h = jnp.tanh(x @ w)
        mean = h.mean(0)  # <- here
        mean = jax.lax.pmean(mean, "data") if is_summed else mean
        return jnp.sin(h - mean) @ w

    ours = jax.jit(jax.shard_map(block, mesh=mesh, in_specs=(P("data"), P()), out_specs=P("data")))
    x = jax.device_put(X, NamedSharding(mesh, P("data")))
    found = find_divergence(ours, "unsharded", x, WS[0])
    if is_summed:
        assert found is None
    else:
        assert_parts(found, block, is_sure=False)


def test_the_miscompile_of_a_mapped_product_is_narrowed_where_xla_has_it():
    def energies(points):
        def one(point):
            moved = jnp.eye(3) @ point
            return (moved**2).sum()  # <- here

        return jnp.sqrt(jax.vmap(one)(points)) + 1

    points = normal(0, 32_769, 3)
    found = find_divergence(jax.jit(energies), "eager", points)
    if np.allclose(jax.jit(energies)(points), energies(points)):
        assert found is None
    else:
        assert_parts(found, energies, "compiler")
        assert "dot-library-rewriter cures it" in found.hint


PROGRAM = """
    @jax.jit
    def spread(x):
        h = x + 40
        variance = (h * h).mean(-1) - h.mean(-1) ** 2
        return jnp.abs(variance)

    healthy = jax.jit(lambda x: jnp.tanh(x) * 2, donate_argnums=0)
    x = jax.random.normal(jax.random.key(0), (8, 64), jnp.bfloat16)
    for rows in (8, 8, 4):
        print(healthy(x[:rows] + 0).shape, spread(x[:rows]).shape)
"""


def test_against_stops_once_for_each_signature_and_the_program_goes_on(programs):
    programs.write(PROGRAM)
    typed = ["p op_out.dtype, op_ref.dtype, h.shape", "back", "c", "c"]
    said = programs.jaxtui("run", "--against", "float32", "program.py", typed=typed).stdout
    assert said.count("program.py:6 in spread: amplified rounding") == 2
    assert "(dtype(bfloat16), dtype('float32'), (8, 64))" in said
    assert "program.py:5 in spread" in said and said.endswith("(4, 64) (4,)\n")
