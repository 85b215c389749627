"""The loops and transforms that stand between a frame and its caller."""

import re

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax import lax

import jaxtui
from jaxtui import testing
from tests.session.test_stepping import stepping
from tests.support.helpers import Talk, press, stops_of
from tests.support.transforms import sharded


def inner(x, *rest):
    jaxtui.breakpoint()
    return x


def carrying(x, _):
    jaxtui.breakpoint()
    return x, None


def counting(_, x):
    jaxtui.breakpoint()
    return x


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        (lambda x: inner(x), ()),
        (lambda x: jax.jit(jax.vmap(jax.grad(inner)))(x), ("grad", "vmap", "jit")),
        (lambda x: jax.vmap(jax.jit(inner))(x), ("jit",)),
        (lambda x: jax.jvp(inner, (x,), (x,)), ("jvp",)),
        (lambda x: jax.vjp(inner, x), ("vjp",)),
        (lambda x: jax.checkpoint(inner)(x), ("remat",)),
        (lambda x: lax.scan(carrying, x, length=1), ("scan",)),
        (lambda x: lax.fori_loop(0, 1, counting, x), ("fori_loop",)),
        (lambda x: lax.fori_loop(0, jnp.int32(x[0]), counting, x), ("fori_loop",)),
        (lambda x: lax.map(inner, x), ("map",)),
        (lambda x: lax.while_loop(lambda x: x[0] < 2, lambda x: inner(x) + 1, x), ("while_loop",)),
        (lambda x: lax.cond(x[0] > 0, inner, jnp.sin, x), ("cond",)),
        (lambda x: lax.switch(jnp.int32(x[0]), [jnp.sin, inner], x), ("switch",)),
        (lambda x: sharded(inner)(x), ("shard_map",)),
    ],
)
def test_each_is_named(run, expected):
    stop, *_ = stops_of(jax.jit(run), jnp.ones(2))
    inside = stop.frames[: [frame.qualname for frame in stop.frames].index("stops_of")]
    assert tuple(name for frame in inside for name in frame.within) == (*expected, "jit")


async def test_the_frames_pane_shows_them():
    def step(x):
        return lax.scan(carrying, x, length=1)[0]

    async with testing.pilot(*stops_of(jax.jit(jax.grad(step)), 1.0)) as pilot:
        assert re.search("▸ carrying .*⋯ scan .* step .*⋯ grad in jit ", await press(pilot), re.S)
        assert "▸ step" in await press(pilot, "u")


@pytest.mark.parametrize("is_stepped", [True, False])
def test_a_recording_has_those_that_a_library_applies(is_stepped):
    def loss(model):
        jaxtui.breakpoint()
        return model(jax.numpy.ones(1)).sum()

    def step(model):
        return nnx.grad(loss)(model)

    model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    if is_stepped:
        stop = stepping(["n"], nnx.jit(step), model).stops[-1]
    else:
        stop = Talk(["s"], jaxtui.record(nnx.jit(step)), model).stops[-1]
    timeline = stop.timeline
    frames = timeline.moved_to([x.depth for x in timeline.moments].index(2)).frames
    assert [(x.function, x.within) for x in frames[:2]] == [("loss", ("grad",)), ("step", ("jit",))]
