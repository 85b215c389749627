"""`jaxtui.breakpoint`: right values and unchanged results, under every transform."""

import dataclasses
import functools
import threading

import brainstate
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax import lax
from jax.experimental import checkify
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxtui
from jaxtui import testing
from jaxtui.jax_internals.cache_keys import retrace_from_now_on
from jaxtui.values.arrays import Missing
from tests.helpers import Talk, stops_of

X = np.array([1.0, 2.0], np.float32)


def mesh(*names):
    return Mesh(np.array(jax.devices("cpu")).reshape(2, *[1] * (len(names) - 1)), names)


def cube(x, stop=True):
    y = x**3
    jaxtui.breakpoint(stop)
    return y


def summed(f):
    return lambda x: f(x).sum()


def with_custom_jvp(f):
    wrapped = jax.custom_jvp(lambda x: f(x))
    wrapped.defjvp(lambda primals, tangents: (wrapped(*primals), 5 * tangents[0]))
    return wrapped


def in_jvp_rule(f):
    def rule(primals, tangents):
        (x,), (tangent,) = primals, tangents
        return f(x), 5 * tangent

    wrapped = jax.custom_jvp(lambda x: x**3)
    wrapped.defjvp(rule)
    return wrapped


def with_custom_vjp(f):
    wrapped = jax.custom_vjp(lambda x: f(x))
    wrapped.defvjp(lambda x: (wrapped(x), None), lambda _, g: (5 * g,))
    return wrapped


def in_vjp_rule(f):
    wrapped = jax.custom_vjp(lambda x: x)
    wrapped.defvjp(lambda x: (x, x), lambda x, g: (f(x) * g,))
    return wrapped


def sharded(f, **keywords):
    return jax.shard_map(f, mesh=mesh("d"), in_specs=P("d"), out_specs=P("d"), **keywords)


def once_in_while(f):
    return lambda x: lax.while_loop(lambda c: c[0] < 1, lambda c: (c[0] + 1, f(c[1])), (0, x))[1]


WHOLE, EACH = [[1, 8]], [[1], [8]]
TRANSFORMS = {
    "eager": (lambda f: f, WHOLE),
    "grad": (lambda f: jax.grad(summed(f)), WHOLE),
    "jvp": (lambda f: lambda x: jax.jvp(f, (x,), (x,)), WHOLE),
    "hessian": (lambda f: jax.hessian(summed(f)), WHOLE),
    "grad of jit": (lambda f: jax.grad(summed(jax.jit(f))), WHOLE),
    "remat": (lambda f: jax.grad(summed(lambda x: jnp.sin(jax.checkpoint(f)(x)))), WHOLE),
    "scan": (lambda f: jax.grad(summed(lambda x: lax.map(f, x))), [1, 8]),
    "while": (once_in_while, WHOLE),
    "fori": (lambda f: lambda x: lax.fori_loop(0, 1, lambda _, c: f(c), x), WHOLE),
    "cond": (lambda f: jax.grad(summed(lambda x: lax.cond(x[0] > 0, f, jnp.sin, x))), WHOLE),
    "custom_jvp": (lambda f: jax.grad(summed(with_custom_jvp(f))), WHOLE),
    "jvp rule": (lambda f: jax.grad(summed(in_jvp_rule(f))), WHOLE),
    "jvp rule in jit": (lambda f: jax.grad(summed(jax.jit(in_jvp_rule(f)))), WHOLE),
    "custom_vjp": (lambda f: jax.grad(summed(with_custom_vjp(f))), WHOLE),
    "vjp rule": (lambda f: jax.grad(summed(in_vjp_rule(f))), WHOLE),
    "shard_map": (sharded, EACH),
    "shard_map unchecked": (functools.partial(sharded, check_vma=False), EACH),
    "grad of shard_map": (lambda f: jax.grad(summed(sharded(f))), EACH),
    "pmap": (lambda f: jax.pmap(f, backend="cpu"), [1, 8]),
    "checkify": (lambda f: lambda x: checkify.checkify(f)(x)[1], WHOLE),
    "filter_jit": (eqx.filter_jit, WHOLE),
    "donation": (lambda f: lambda x: jax.jit(f, donate_argnums=0)(x + 0), WHOLE),
}


@pytest.mark.filterwarnings("ignore:The jitted function .* includes a pmap")
@pytest.mark.parametrize("outer", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(("transform", "seen"), TRANSFORMS.values(), ids=TRANSFORMS)
def test_values_and_results(outer, transform, seen, capsys):
    with testing.collect_stops() as stops:
        result = outer(transform(lambda x: cube(x)))(jnp.asarray(X))
    assert capsys.readouterr().err == ""
    assert sorted(np.asarray(stop.locals["y"]).tolist() for stop in stops) == seen
    expected = outer(transform(lambda x: x**3))(jnp.asarray(X))
    jax.tree.map(np.testing.assert_allclose, result, expected)


@pytest.mark.parametrize(
    ("when", "reason"),
    [
        (lambda y: y > 20, ""),
        (lambda y: "y > 20", "y > 20"),
        (lambda y: "y[0] > 0 and y[1] > 20", "y[0] > 0 and y[1] > 20"),
        (lambda y: "float(y.max()) > 20", "float(y.max()) > 20"),
        (lambda y: "nan", "nan in root"),
        (lambda y: "nonfinite", "nan in root"),
    ],
)
@pytest.mark.parametrize("outer", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_conditions(outer, when, reason):
    @outer
    def step(x):
        y, root = x**3, {"of": jnp.sqrt(2.5 - x)}
        jaxtui.breakpoint(when(y))

    (stop,) = stops_of(lambda: [step(jnp.asarray(X)), step(jnp.asarray(X + 1))])
    assert (stop.locals["y"].tolist(), stop.reason, stop.hit) == ([8, 27], reason, 1)


@pytest.mark.parametrize("when", ["nan", "x.max() > 5", "layer == 3"])
def test_nothing_goes_to_the_host_unless_the_condition_holds(when, monkeypatch):
    monkeypatch.setattr("jaxtui.capture.stop_probe.StopProbe._arrival", pytest.fail)

    def step(x, layer=2):
        jaxtui.breakpoint(when)

    assert stops_of(jax.jit(step), X) == []


def test_a_condition_on_a_global_sees_it_change(monkeypatch):
    step = jax.jit(lambda x: jaxtui.breakpoint("EPOCH == 2"))

    def train():
        for epoch in range(4):
            monkeypatch.setitem(globals(), "EPOCH", epoch)
            step(epoch)

    assert [int(stop.locals["x"]) for stop in stops_of(train)] == [2]


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"when": "x >"}, ValueError, "not a Python expression"),
        ({"when": "nope > 1"}, ValueError, "name 'nope' is not defined"),
        ({"when": X}, TypeError, "not an array of float32"),
        ({"when": lambda: True}, TypeError, "not function"),
        ({"evry": 2}, ValueError, "Did you mean every="),
        ({"ignore": -1}, ValueError, "ignore= must be"),
        ({"num_frames": 0}, ValueError, "num_frames= must be"),
    ],
)
def test_bad_arguments_raise_at_the_call(keywords, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda x: jaxtui.breakpoint(**keywords), X)


def test_counting_keywords_and_order():
    def body(carry, x):
        jaxtui.breakpoint(x % 2 == 0, name="even", ignore=1, every=2, ordered=True, num_frames=1)
        return carry, x

    stops = stops_of(jax.jit(lambda: lax.scan(body, 0, jnp.arange(10))))
    assert [(int(stop.locals["x"]), stop.hit, len(stop.frames)) for stop in stops] == [
        (2, 2, 1), (6, 4, 1),
    ]  # fmt: skip


def test_off_compiles_nothing_in(monkeypatch):
    monkeypatch.setenv("JAXTUI_UI", "off")
    assert "jaxtui" not in str(jax.make_jaxpr(lambda x: jaxtui.watch(cube(x), "y"))(X))


def test_a_stop_names_its_device():
    def body(x):
        jaxtui.breakpoint(x[0] > 1)
        return lax.psum(x, "d") + x

    backwards = Mesh(np.array(jax.devices("cpu")[::-1]), ("d",))
    for devices, number in [(mesh("d"), 1), (backwards, 0)]:
        each = jax.shard_map(body, mesh=devices, in_specs=P("d"), out_specs=P("d"))
        (stop,) = stops_of(jax.jit(each), X)
        assert stop.header.endswith(f"(hit 1, device {number})")
    (stop,) = stops_of(jax.jit(cube), jax.device_put(X, jax.devices("cpu")[1]))
    assert stop.device.label == "cpu:1"


@pytest.mark.parametrize("outer", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_sharded_array_is_whole_and_shows_its_sharding(outer):
    x = jax.device_put(jnp.arange(8.0).reshape(4, 2), NamedSharding(mesh("d"), P("d")))
    talk = Talk(["p y.sum().item()", "stats y", "p y.sharding"], outer(cube), x)
    assert (len(talk.stops), talk.answers[0]) == (1, "784.0")
    assert "[2, 2] on each of 2 devices" in talk.answers[1]
    assert "arrays here are copies on the CPU" in talk.answers[2]
    assert talk.result.sharding.is_equivalent_to(x.sharding, 2)


def test_explicit_sharding():
    explicit = jax.make_mesh(
        (2,), ("d",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")
    )
    x = jax.device_put(jnp.arange(4.0), NamedSharding(explicit, P("d")))
    with (getattr(jax, "set_mesh", None) or jax.sharding.use_mesh)(explicit):
        (stop,) = stops_of(jax.jit(jax.vmap(lambda x: cube(x, x > 2))), x)
    assert (stop.lane, float(stop.locals["y"])) == (3, 27)


def test_shard_map_that_leaves_an_axis_to_the_compiler(programs):
    program = """
    import jaxtui
    jax.config.update("jax_num_cpu_devices", 4)
    mesh, P = jax.sharding.Mesh(np.reshape(jax.devices("cpu"), (2, 2)), ("d", "m")), jax.P
    def body(x):
        jaxtui.breakpoint(x > 0)
        return x
    jax.jit(jax.shard_map(body, mesh=mesh, in_specs=P("d"), out_specs=P("d"), axis_names={"d"}))(
        np.array([0.0, 7.0])
    )
    """
    said = programs.run(program, typed=["p x.tolist()", "c"]).stdout
    assert (said.count("Stopped at"), "device 2)" in said, "[7.0]" in said) == (1, True, True)


def test_the_training_loop_is_current_also_when_jax_would_run_ahead():
    step = jax.jit(sharded(cube))

    def train():
        x = jnp.ones((600, 600))
        for i in range(3):
            x = step(jnp.tanh(x @ x) * i)

    stops = stops_of(train)
    callers = [next(frame for frame in stop.frames if frame.function == "train") for stop in stops]
    assert [(frame.locals["i"], frame.note) for frame in callers] == [
        (i // 2, "") for i in range(6)
    ]


def test_each_thread_sees_its_own_caller_or_a_label():
    step = jax.jit(cube)

    def work(number):
        step(jnp.float32(number))

    threads = [threading.Thread(target=work, args=(number,)) for number in range(6)]
    with testing.collect_stops() as stops:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert len(stops) == 6
    for stop in stops:
        caller = stop.frames[1]
        assert caller.note.startswith("not captured") or caller.locals["number"] == stop.locals["x"]


def test_callers_within_one_trace_are_captured():
    def outer(x):
        shifted = x + 1
        return jax.vmap(jax.grad(lambda x: cube(x)))(shifted)

    for transform in (jax.jit, lambda f: f):
        (stop,) = stops_of(transform(outer), jnp.asarray(X))
        assert stop.frames[2].locals["shifted"].tolist() == [2, 3]
        assert stop.in_lane(1).frames[1].locals["x"] == 3


def test_the_maker_of_a_function_that_is_used_once_is_captured():
    def run(x, key):
        outside = x + 10

        def body(carry, _):
            lax.cond(carry[0] > 0, lambda: jaxtui.breakpoint(), lambda: None)
            return carry, None

        ended = lax.while_loop(lambda c: c < 1, lambda c: c + cube(1.0, False) + 1, 0.0)
        return lax.scan(body, x, length=1)[0].sum() + ended

    with jax.checking_leaks():
        (stop,) = stops_of(jax.jit(jax.grad(run)), X, jax.random.key(0))
    assert [frame.function for frame in stop.frames[:3]] == ["<lambda>", "body", "run"]
    assert stop.frames[2].locals["outside"].tolist() == [11, 12]
    assert stop.frames[2].locals["key"].dtype == jax.random.key(0).dtype


def test_a_function_that_is_used_twice_never_shows_the_first_callers_values():
    def run(x):
        def body(carry, _):
            jaxtui.breakpoint()
            return carry, None

        for i in range(2):
            current = x * i
            lax.scan(body, current, length=1)

    for stop in stops_of(jax.jit(run), X):
        current = stop.frames[1].locals["current"]
        assert stop.frames[1].note == "not captured"
        assert (current.shape, current.dtype) == ((2,), np.float32)
        assert current.reason == "not captured: JAX may reuse its trace of body"


@pytest.mark.parametrize(
    "wrap",
    [
        jax.jit, jax.checkpoint, with_custom_vjp, with_custom_jvp, once_in_while, sharded,
        lambda f: functools.partial(lax.cond, True, f, f), lambda f: functools.partial(lax.map, f),
    ],
)  # fmt: skip
def test_no_tracer_leaks_whatever_jax_has_cached(wrap):
    class Holder:
        def __call__(self, x):
            return cube(x)

    holder = Holder()
    inner = wrap(holder)

    def outer(x):
        holder.last = shifted = x + 1
        return inner(shifted)

    with testing.collect_stops() as stops:
        jax.eval_shape(outer, X)
        results = [jax.jit(lambda x: outer(x))(X), jax.jit(lambda x: outer(x * 1))(X), inner(X + 1)]
    assert [result.tolist() for result in results] == [[8, 27]] * 3
    assert {float(y) for stop in stops for y in np.ravel(stop.locals["y"])} == {8, 27}
    lasts = [stop.frames[1].locals["self"].last for stop in stops]
    assert all(isinstance(last, Missing) or last.tolist() == [2, 3] for last in lasts)


def test_awkward_values_show_their_contents():
    @dataclasses.dataclass
    class Pair:
        low: object
        high: object

    class Cache:
        position = 0

    def step(x, key):
        pair, mixed, later, mask, cache = Pair(x, x + 1), {1: x, "a": -x}, [], np.zeros(2), Cache()
        cache.position = 1
        shift = lambda v: v + x  # noqa: E731
        jaxtui.breakpoint()
        later.append(x)
        cache.position = mask[:] = 7
        return jax.random.normal(key)

    key = jax.random.key(3)
    lines = [
        "pair.high.tolist(), mixed['a'].tolist(), shift(1).tolist()",
        "jax.random.normal(key).item()",
    ]
    with jax.debug_key_reuse(True):
        talk = Talk([*lines, "later, cache.position, mask.tolist()"], jax.jit(step), X, key)
    assert talk.answers[0] == "([2.0, 3.0], [-1.0, -2.0], [2.0, 3.0])"
    assert float(talk.answers[1]) == pytest.approx(float(talk.result))
    assert talk.answers[2] == "([], 1, [0.0, 0.0])"


class Layer(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(2, 2, rngs=rngs)
        self.drop = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        y = self.linear(x)
        jaxtui.breakpoint("self.drop(y).sum() == self.drop(y).sum() + 0 * y.sum() or True")
        return self.drop(y)


def stacked_layers():
    return nnx.vmap(lambda key: Layer(nnx.Rngs(key)))(jax.random.split(jax.random.key(0), 3))


@pytest.mark.parametrize(
    ("make", "run", "count"),
    [
        (lambda: Layer(nnx.Rngs(0)), lambda m, x: m(x), 1),
        (
            lambda: Layer(nnx.Rngs(0)),
            nnx.grad(lambda m, x: nnx.remat(Layer.__call__)(m, x).sum()),
            1,
        ),
        (stacked_layers, nnx.vmap(lambda m, x: m(x), in_axes=(0, None)), 1),
        (
            stacked_layers,
            nnx.scan(lambda m, x: m(x), in_axes=(0, nnx.Carry), out_axes=nnx.Carry),
            3,
        ),
    ],
    ids=["jit", "grad remat", "vmap", "scan"],
)
def test_nnx_lifted_transforms(make, run, count, monkeypatch):
    talk = Talk(["bool(jnp.allclose(self.linear(x), y, atol=1e-2))"], nnx.jit(run), make(), X)
    assert (talk.answers, len(talk.stops)) == (["True"], count)
    monkeypatch.setenv("JAXTUI_UI", "off")
    retrace_from_now_on()
    jax.tree.map(np.testing.assert_allclose, talk.result, nnx.jit(run)(make(), X))


class Cell(linen.Module):
    @linen.compact
    def __call__(self, x, _=None):
        w = self.param("w", lambda _: jnp.full(2, 3.0))
        y = x * w
        jaxtui.breakpoint(not self.is_initializing())
        return y, None


@pytest.mark.parametrize(
    ("lift", "seen"),
    [
        (linen.jit, [[3, 6]]),
        (linen.remat, [[3, 6]]),
        (
            functools.partial(
                linen.vmap,
                variable_axes={"params": 0},
                split_rngs={"params": True},
                in_axes=None,
                axis_size=2,
            ),
            [[3, 6]],
        ),
        (
            functools.partial(
                linen.scan, variable_broadcast="params", split_rngs={"params": False}, length=2
            ),
            [[3, 6], [9, 18]],
        ),
        (
            lambda cell: linen.scan(
                linen.remat(cell),
                variable_broadcast="params",
                split_rngs={"params": False},
                length=1,
            ),
            [[3, 6]],
        ),
    ],
    ids=["jit", "remat", "vmap", "scan", "scan of remat"],
)
def test_linen_lifted_transforms(lift, seen):
    model = lift(Cell)()
    params = model.init(jax.random.key(0), X, None)
    for _ in range(2):
        loss = jax.jit(jax.grad(lambda params: model.apply(params, X, None)[0].sum()))
        assert [stop.locals["y"].tolist() for stop in stops_of(loss, params)] == seen


STATE = brainstate.State(jnp.zeros(2))


def test_brainstate_shows_the_values_inside_the_step():
    STATE.value = jnp.zeros(2)

    @brainstate.transform.jit
    def step(x):
        STATE.value = STATE.value + x
        jaxtui.breakpoint(STATE.value[0] == 2)
        STATE.value = STATE.value * 1

    talk = Talk(["p STATE.value.tolist()"], lambda: [step(X), step(X), step(X)])
    assert (talk.answers, STATE.value.tolist()) == (["[2.0, 4.0]"], [3, 6])
