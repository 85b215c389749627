"""The whole screen, as text and colours. `pytest --snapshot-update` accepts a change."""

import dataclasses

import pytest

import jaxtui
from jaxtui import testing
from jaxtui.stops.stop import Device
from tests.support import sample
from tests.support.helpers import stops_of


@pytest.fixture(scope="module")
def stop():
    (stop,) = stops_of(sample.train)
    own = [frame for frame in stop.frames if frame.filename == sample.__file__]
    # Whether the caller is labelled depends on the thread that this version of JAX calls back on.
    return dataclasses.replace(stop, frames=tuple(dataclasses.replace(f, note="") for f in own))


def cells_by_colour(pilot):
    texts = {}
    for strip in pilot.app.screen._compositor.render_strips():
        for text, style, _ in strip:
            if text.strip() and style.color:
                texts.setdefault(style.color.get_truecolor().hex, []).append(text.strip())
    return texts


@pytest.mark.parametrize(
    ("size", "keys"),
    [
        pytest.param((120, 40), [], id="wide"),
        pytest.param((120, 40), ["g", "down"], id="wide-grid"),
        pytest.param((120, 40), ["h", "h"], id="wide-magnitudes"),
        pytest.param((80, 24), [], id="narrow"),
        pytest.param((80, 24), ["g", "!"], id="narrow-grid"),
        pytest.param((80, 24), ["w", "h"], id="narrow-histogram"),
        pytest.param((80, 24), ["question_mark"], id="narrow-help"),
    ],
)
async def test_screen(snapshot, stop, size, keys):
    async with testing.pilot(stop, size=size) as pilot:
        await pilot.press(*keys)
        await testing.settle(pilot)
        assert testing.screen_text(pilot) == snapshot


@pytest.fixture(scope="module")
def training():
    with testing.collect_stops() as stops, jaxtui.layers():
        sample.fit()
    return stops[0]


@pytest.mark.parametrize("size", [(120, 40), (80, 24)], ids=["wide", "narrow"])
@pytest.mark.parametrize("key", ["M", "L", "H", "m"], ids=["model", "layers", "history", "heatmap"])
async def test_view(snapshot, monkeypatch, training, size, key):
    monkeypatch.setenv("NO_COLOR", "1")  # A heatmap is then drawn in characters.
    async with testing.pilot(dataclasses.replace(training, device=Device("")), size=size) as pilot:
        await pilot.press(key)
        await testing.settle(pilot)
        assert testing.screen_text(pilot) == snapshot


@pytest.mark.parametrize(
    ("keys", "red"), [([], "#ff6b6b"), (["t"], "#cf1f2e")], ids=["dark", "light"]
)
async def test_only_trouble_is_red(stop, keys, red):
    async with testing.pilot(stop) as pilot:
        await pilot.press(*keys)
        await testing.settle(pilot)
        colours = cells_by_colour(pilot)
    assert set(colours[red]) == {"nan in logs", "NaN 3", "inf 1", "-inf 1"}
    assert len(colours) > 8
