"""The histogram, the grid and the heatmap, and the filters of the variables."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxtui import testing
from jaxtui.frontends.tui.serving import answers
from jaxtui.inspection.numerics import stats
from tests.support.helpers import click, enter, press, stop_with


async def test_the_grid_scrolls_both_ways_and_reads_out_the_exact_value():
    array = np.arange(2 * 500 * 300, dtype=np.float32).reshape(2, 500, 300) + np.float32(0.125)
    async with testing.pilot(stop_with(array=array)) as pilot:
        assert "[0,1,2] = 302.125" in await press(pilot, "g", "down", "right", "right")
        screen = await press(pilot, "end", "full_stop")
        assert "[1,499,299] = 299999.12" in screen
        assert "array[1, :, :]" in screen
        assert "[0,0,0] = 0.125" in await press(pilot, "comma", "home")
        assert "[0,2,1] = 601.125" in await click(pilot, "601.1")


@pytest.mark.parametrize(
    "array",
    [
        jnp.zeros((0, 3)), jnp.float32(2), jnp.full(4, jnp.nan), jnp.ones(3, bool),
        jnp.array([1 + 2j, 3j]), jnp.arange(4).astype(jnp.int4), jnp.ones((1,) * 5, jnp.bfloat16),
        jax.random.split(jax.random.key(0)), np.zeros(2, jax.dtypes.float0), np.array(["[b]\x1b"]),
    ],
    ids=lambda array: str(array.dtype),
)  # fmt: skip
async def test_any_array_can_be_looked_at(array):
    async with testing.pilot(stop_with(value=array), size=(80, 24)) as pilot:
        screens = [
            await press(pilot, *keys) for keys in ([], "hhh", ["g", "down", "end"], "m!<>xy.;+-m")
        ]
    assert f"[{','.join(map(str, array.shape))}]" in screens[0]
    assert not any("***" in screen or "reading…" in screen for screen in screens)


async def test_the_histogram_has_three_modes_and_counts_the_rest_apart():
    values = np.append(np.linspace(1e-9, 1, 1000), [0, 0, np.nan, np.inf, -np.inf, 1e6])
    async with testing.pilot(stop_with(values=values)) as pilot:
        screen = await press(pilot)
        for text in ("1 up to 1e6 ▸", "zero 2 (<1%)", "NaN 1 first at [1002]", "+inf 1 -inf 1"):
            assert text in screen
        assert "log counts" in await press(pilot, "h")
        screen = await press(pilot, "h")
    assert "f16 <1% underflow, <1% overflow" in screen
    assert "bf16 holds all" in screen


@pytest.mark.parametrize("no_color", [False, True])
async def test_a_heatmap_shows_one_nan_in_millions_and_the_keys_find_it(monkeypatch, no_color):
    if no_color:
        monkeypatch.setenv("NO_COLOR", "1")
    array = np.ones((2, 1500, 1000), np.float32)
    array[0, 777, 333], array[1, 5, 6], array[1, 9, 9], array[0, 3, 4] = np.nan, np.inf, -7, 9
    async with testing.pilot(stop_with(array=array)) as pilot:
        screen = await press(pilot, "m")
        assert "N NaN peak of" in screen
        assert "[0,3,4] = 9.0" in screen
        assert "[0,777,333] = NaN" in await press(pilot, "!")
        screen = await press(pilot, "!")
        assert "[1,5,6] = inf" in screen and "∞ inf" in screen and "N NaN" not in screen
        assert "[1,9,9] = -7.0" in await press(pilot, "<")
        screen = await press(pilot, ">", *"+" * 6, "right")
        assert "[0,3,5] = 1.0" in screen and "peak of" not in screen
        assert "[0,3,5] = 1.0" in await press(pilot, "g")


async def test_an_image_is_drawn_in_its_colours():
    image = np.zeros((2, 16, 16, 3), np.uint8)
    image[1, :, :, 2] = 255
    async with testing.pilot(stop_with(image=image)) as pilot:
        await press(pilot, "m", "m", ".")
        strips = pilot.app.screen._compositor.render_strips()
    halves = [style for strip in strips for text, style, _ in strip if text.count("▀") > 8]
    assert {style.color.get_truecolor().hex for style in halves[:8]} == {"#0000ff"}


async def test_axes_are_chosen_stepped_and_typed():
    async with testing.pilot(stop_with(a=np.arange(120).reshape(2, 3, 4, 5))) as pilot:
        assert "a[0, 1, :, :]" in await press(pilot, "g", ";", ".")
        screen = await press(pilot, "x", "right")
        assert "a[:, 1, :, 0]" in screen and "[1,1,0,0] = 80" in screen
        await press(pilot, "=")
        assert "Axis 1 ends at 2." in await enter(pilot, "0, 7")
        await press(pilot, "escape", "=")
        screen = await enter(pilot, "-1, ::-1, 2, 3:")
        assert "a[1, 2::-1, 2, 3:]" in screen and "[1,2,2,3] = 113" in screen
        assert "It holds no NaN and no inf." in await press(pilot, "!")
        await press(pilot, "=")
        assert "[0,1,2,3] = 33" in await enter(pilot, "0,1,2,3")


async def test_variables_are_filtered_sorted_and_copied():
    params = {"a": {"kernel": np.ones(3), "bias": np.array([np.nan])}, "b": {"kernel": np.ones(9)}}
    stop = stop_with(small=np.full(2, 50.0), params=params, loss=float("inf"), count=3)

    def names():
        return [row.expression for row in pilot.app.main.browser.variables.rows]

    async with testing.pilot(stop) as pilot:
        await press(pilot, "/")
        assert "/kern" in await enter(pilot, "kern")
        assert [name for name in names() if "kernel" in name] == [
            "params['a']['kernel']", "params['b']['kernel']",
        ]  # fmt: skip
        assert "small" not in names()
        await press(pilot, "end", "C")
        assert pilot.app.clipboard == "params['b']['kernel']"
        assert "Nothing matches." in await press(pilot, "e")
        await press(pilot, "escape", "e")
        assert names() == ["params", "params['a']", "params['a']['bias']", "loss"]
        await press(pilot, "e", "S")
        assert names()[:2] == ["params", "small"]
        await press(pilot, "S")
        assert names() == ["params", "loss", "small", "count"]


async def test_a_large_array_is_estimated_and_says_so_while_the_keys_work(monkeypatch):
    go_on, summarize = threading.Event(), stats.summarize

    def held_up(array, *rest):
        assert array.size <= stats.SAMPLE or go_on.wait(60)
        return summarize(array, *rest)

    monkeypatch.setattr(stats, "summarize", held_up)
    monkeypatch.setattr(answers, "_ESTIMATE_FROM", 1 << 19)
    monkeypatch.setattr(testing, "settle", lambda pilot: pilot.pause())
    async with testing.pilot(stop_with(large=np.arange(1e6), other=np.ones(2))) as pilot:
        while "estimate, 0% read" not in await press(pilot, "home"):
            pass
        while "[1] = 1.0" not in await press(pilot, "g", "home", "down"):
            pass
        go_on.set()
        while "estimate" in (screen := await press(pilot, "v")):
            pass
    assert "0 … 1e6" in screen
