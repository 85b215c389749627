"""The screens that say where in a model a stop is, and what is wrong there."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxtui
from jaxtui import testing
from jaxtui.stops.stop import Device
from tests.session.test_places import set_breakpoint
from tests.support.helpers import press, stops_of

SIZES = pytest.mark.parametrize("size", [(120, 40), (80, 24)], ids=["wide", "narrow"])


class Mix(nnx.Module):
    def __init__(self, gain):
        self.weight = nnx.Param(gain * np.linspace(0.5, 1, 16, dtype="f4").reshape(4, 4) / 3)
        self.shift = nnx.Param(np.linspace(-0.25, 0.5, 4, dtype="f4"))

    def __call__(self, x):
        mixed = x @ self.weight[...]
        return mixed + self.shift[...]


class Tower(nnx.Module):
    def __init__(self):
        self.stem = Mix(1.25)
        self.blocks = nnx.Sequential(*(Mix(1 + i / 64) for i in range(12)))

    def __call__(self, x):
        return self.blocks(jax.lax.stop_gradient(self.stem(x)))


def loss(model):
    return model(jnp.arange(12.0).reshape(3, 4) / 8).mean()


def shown(stop):
    """Without what differs between machines and versions."""
    own = tuple(frame for frame in stop.frames if frame.filename == __file__)
    return dataclasses.replace(stop, frames=own, device=Device(""))


@SIZES
@pytest.mark.parametrize("keys", ["", "M", "M!", "L"], ids=["stop", "model", "trouble", "cut"])
async def test_a_stop_in_a_module(snapshot, size, keys):
    set_breakpoint("blocks.layers.9")
    with jaxtui.layers():
        (stop,) = stops_of(jax.jit(jax.grad(loss)), Tower())
    stop = dataclasses.replace(shown(stop), frames=shown(stop).frames[:3])
    async with testing.pilot(stop, size=size) as pilot:
        assert (screen := await press(pilot, *keys)) == snapshot
    assert ("gradient cut" in screen) == (keys == "L")


def norm(x):
    squares = x * x
    return jnp.sqrt(squares.sum())


@SIZES
@pytest.mark.parametrize("keys", ["", "i"], ids=["short", "whole"])
async def test_a_long_explanation(snapshot, size, keys):
    (stop,) = stops_of(jaxtui.stop_on_nan(jax.jit(jax.grad(norm))), jnp.zeros(3))
    stop = dataclasses.replace(shown(stop), frames=shown(stop).frames[:1])
    async with testing.pilot(stop, size=size) as pilot:
        assert await press(pilot, *keys) == snapshot
