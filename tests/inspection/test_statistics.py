"""Statistics, histograms and downsampling, against exact arithmetic and float64 NumPy."""

import math
import tracemalloc
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from jaxtui.base.text import cell_width
from jaxtui.inspection.numerics import chunks, elements, stats
from jaxtui.render.histograms import MODES, histogram_lines, sparkline
from jaxtui.render.spans import plain
from jaxtui.stops.plane import Plane

NARROW = [name for name in dir(ml_dtypes) if name.startswith(("bfloat", "float", "int", "uint"))]
DTYPES = [
    *map(np.dtype, "?bhiqBHIQefdFD"),
    *(np.dtype(getattr(ml_dtypes, name)) for name in NARROW),
]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(autouse=True)
def _small_chunks(request, monkeypatch):
    if "memory" not in request.node.name:
        monkeypatch.setattr(chunks, "CHUNK", 20)
        monkeypatch.setattr(stats, "SAMPLE", 40)


def random_array(dtype, seed, shape=(9, 21)):
    random = np.random.default_rng(seed)
    scale, shift = random.choice([1e-42, 1e-6, 1, 300, 1e30]), random.choice([0, 0, 3, 1000])
    values = (random.normal(size=shape) + shift) * (scale if dtype.kind in "fcV" else 50)
    if dtype.kind == "c":
        values = values + 1j * scale * random.normal(size=shape)
    odd = [0, 0, np.nan, np.inf, -np.inf, 1e4 * scale][: random.integers(7)]
    values.flat[random.integers(values.size, size=len(odd))] = odd
    return values.astype(dtype)


def as_float64(array):
    if array.dtype.kind != "c":
        return array.astype(np.float64)
    return np.where(np.isnan(array), np.nan, np.abs(array.astype(np.complex128)))


def expected_bins(values, histogram):
    """Each bin holds the edge that is nearer to zero; for integers, its lower edge."""
    counts = [0] * (len(histogram.counts) + 2)
    for value in values:
        at = (Fraction(value) - Fraction(histogram.start)) / Fraction(histogram.step)
        is_mirrored = value < 0 and isinstance(value, float)
        slot = math.ceil(at) - 1 if is_mirrored else math.floor(at)
        counts[min(max(slot + 1, 0), len(counts) - 1)] += bool(value or histogram.is_discrete)
    return counts


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_statistics_and_histograms_agree_with_float64(dtype):
    for seed in range(12):
        array = random_array(dtype, seed).T if seed % 2 else random_array(dtype, seed)
        wide, summary = as_float64(array), stats.summarize(array)
        assert (summary.nan, summary.inf) == (np.isnan(wide).sum(), np.isinf(wide).sum())
        assert summary.negative_inf == np.isneginf(wide).sum()
        finite, spread = wide[np.isfinite(wide)], summary.spread
        if not finite.size:
            assert spread is None
            continue
        assert (float(spread.low), float(spread.high)) == (finite.min(), finite.max())
        assert spread.zeros == (finite == 0).sum()
        assert spread.mean == pytest.approx(finite.mean(), rel=1e-9, abs=1e-12 * spread.peak)
        assert spread.deviation == pytest.approx(finite.std(), rel=1e-9, abs=1e-12 * spread.peak)
        exact = [int(x) for x in array.flat] if isinstance(spread.low, int) else finite.tolist()
        bins = spread.histogram
        assert [bins.below, *bins.counts, bins.above] == expected_bins(exact, bins)
        if spread.octaves:
            octaves = np.frexp(finite[finite != 0])[1] - 1 - spread.octaves.first
            assert tuple(np.bincount(octaves)) == spread.octaves.counts


@settings(max_examples=300)
@given(
    npst.arrays(
        st.sampled_from(["f2", "f4", "f8", "i1", "i8", "u8", "?"]),
        npst.array_shapes(min_dims=0, min_side=0, max_side=9),
    ),
    st.integers(2, 80),
)
def test_the_extremes_of_each_dtype_agree_with_exact_arithmetic(array, width):
    summary = stats.summarize(array)
    assert (summary.nan, summary.inf) == (np.isnan(array).sum(), np.isinf(array).sum())
    if summary.nan:
        assert summary.first_nan == tuple(np.argwhere(np.isnan(array))[0])
    finite = [Fraction(value) for value in array[np.isfinite(array)].tolist()]
    spread = summary.spread
    if not finite:
        assert spread is None
        return
    assert (spread.low, spread.high, spread.zeros) == (min(finite), max(finite), finite.count(0))
    bins = spread.histogram
    counted = len(finite) - (0 if bins.is_discrete else spread.zeros)
    assert bins.below + sum(bins.counts) + bins.above == counted
    mean, span = sum(finite) / len(finite), max(finite) - min(finite)
    assert abs(Fraction(spread.mean) - mean) <= max(map(abs, finite)) / 10**12 + Fraction(1e-320)
    if span > 1e-300:
        deviation = math.sqrt(sum(((value - mean) / span) ** 2 for value in finite) / len(finite))
        assert float(Fraction(spread.deviation) / span) == pytest.approx(deviation)
    sparkline(spread)
    for mode in MODES:
        histogram_lines(spread, width, 6, mode)
        assert all(cell_width(plain(line)) <= 60 for line in histogram_lines(spread, 60, 6, mode))


def test_arrays_that_are_not_numbers_have_no_statistics():
    assert stats.summarize(np.array(["a", None])).spread is None


def test_an_outlier_does_not_flatten_the_histogram():
    bins = stats.summarize(np.append(np.linspace(-1, 1, 999), 1e9)).spread.histogram
    assert bins.above < 30 and np.count_nonzero(bins.counts) > 100


def test_a_large_array_takes_little_memory_and_its_estimate_is_labelled():
    array = np.random.default_rng(0).standard_normal((5000, 4000), np.float32)
    tracemalloc.start()
    exact = [stats.summarize(array), stats.summarize(array[:1000].T)]
    elements.tiles(array, Plane.of(array.shape), (100, 100))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16 << 20
    assert (exact[0].progress, stats.estimate(array).progress) == (None, 0)
    assert stats.estimate(array).spread.deviation == pytest.approx(exact[0].spread.deviation, 0.05)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_downsampling_keeps_each_blocks_trouble_or_its_peak(dtype):
    for seed, text, block in [(1, "1", (2, 4)), (5, "::-1, 2", (1, 5)), (9, ":, 1::2, 3", (7, 1))]:
        array = random_array(dtype, seed, (3, 7, 60))
        plane = Plane.parse(text, array.shape)
        for cut in (plane, Plane(plane.shape, plane.fixed, plane.across, plane.down)):
            wide = eval(f"wide[{text}]", {"wide": as_float64(array)})
            wide = wide if cut is plane else wide.T
            tiles = elements.tiles(array, cut, block)
            (means,) = elements.picture(array, cut, block)[:1]
            for (y, x), tile in np.ndenumerate(tiles):
                part = wide[y * block[0] :, x * block[1] :][: block[0], : block[1]]
                np.testing.assert_equal(abs(tile), np.abs(part).max())
                assert np.isnan(tile) or tile in part
                if cut.channel_axis is None:
                    assert np.isfinite(means[y, x]) == np.isfinite(part).all()
                    assert not np.isfinite(tile) or means[y, x] == pytest.approx(part.mean())
            assert tiles.shape == tuple(np.ceil(np.divide(wide.shape, block)))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_searches_agree_with_numpy(dtype):
    for seed in range(5):
        array = random_array(dtype, seed)
        wide = as_float64(array)
        bad = [tuple(index) for index in np.argwhere(~np.isfinite(wide))]
        assert [elements.next_trouble(array, index) for index in bad] == bad[1:] + bad[:1]
        if (finite := wide[np.isfinite(wide)]).size:
            assert wide[elements.extreme(array, True)] == finite.max()
            assert wide[elements.extreme(array, False)] == finite.min()


@pytest.mark.parametrize(
    "text", ["", "0, 0, 0, 0", "9", "0, 2:2", "0, ::0", "x", "1.5", "0], f()[0", "..., ...", "0,,"]
)
def test_a_slice_that_is_no_plane_is_refused(text):
    with pytest.raises(ValueError, match=r"\.$"):
        Plane.parse(text, (2, 3, 4))
