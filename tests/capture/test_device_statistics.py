"""What the device reduces agrees with NumPy in float64, for every dtype and size of number."""

import functools
import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxtui
from jaxtui import testing
from jaxtui.inspection.numerics.stats import summarize
from jaxtui.jax_internals.settings import with_64_bits
from tests.support.helpers import Talk, summary_in_pieces

DTYPES = [
    "float32", "float64", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "complex64",
    "complex128", "int8", "uint8", "int16", "int32", "uint32", "int64", "uint64",
]  # fmt: skip
SIZE = 24


@st.composite
def arrays(draw, name):
    """Any bits, or bits near one number, which is where sums cancel."""
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    parts = 2 if dtype.kind == "c" else 1
    word = np.dtype(f"u{dtype.itemsize // parts}")
    top = int(np.iinfo(word).max)
    centre = draw(st.integers(0, top) | st.sampled_from([0, top // 2, top // 2 + 1, top]))
    reach = draw(st.sampled_from([0, 1, 9, 2**20, top]))
    near = st.integers(max(centre - reach, 0), min(centre + reach, top))
    bits = draw(st.lists(near, min_size=SIZE * parts, max_size=SIZE * parts))
    return np.array(bits, word).view(dtype)


def check(ours, array):
    exact = summarize(array)
    assert (ours.elements, ours.nan, ours.inf) == (exact.elements, exact.nan, exact.inf)
    if exact.spread is None:
        assert ours.spread is None
        return
    found, expected = ours.spread, exact.spread
    assert found.zeros == expected.zeros
    # The magnitude of a complex number is rounded, and may be flushed beside a far larger one.
    slack = 1e-6 * expected.peak + 1e-322 if array.dtype.kind == "c" else 0
    assert abs(found.low - expected.low) <= slack and abs(found.high - expected.high) <= slack
    slack += 1e-5 * expected.deviation + 1e-323
    assert abs(found.deviation - expected.deviation) <= slack
    assert abs(Fraction(found.mean) - Fraction(expected.mean)) <= slack + 1e-14 * expected.peak


def watched(x):
    return jaxtui.watch(x, "x")


def record_of(function, value):
    with testing.collect_stops() as stops:
        function(value)
        jaxtui.breakpoint(num_frames=1)
    return stops[0].curves[0].records[-1]


@pytest.mark.parametrize("name", DTYPES)
@settings(max_examples=60)
@given(data=st.data())
def test_a_watch(name, data):
    array = data.draw(arrays(name))
    with with_64_bits() if name.endswith(("t64", "128")) else jax.no_tracing(False):
        check(record_of(jax.jit(watched), jnp.asarray(array)), array)


@pytest.mark.parametrize("name", ["float32", "float64", "bfloat16", "int32", "uint64"])
@settings(max_examples=40)
@given(data=st.data())
def test_an_array_over_the_copy_limit(name, data):
    array = data.draw(arrays(name))
    ours, exact = summary_in_pieces(array, 7), summarize(array)
    check(ours, array)
    if ours.spread:
        bins = ours.spread.histogram
        binned = exact.finite - exact.spread.zeros * (not bins.is_discrete)
        assert sum(bins.counts) + bins.below + bins.above == binned
        assert math.isfinite(bins.start) and math.isfinite(bins.step)
        assert ours.spread.octaves == exact.spread.octaves


def test_the_histogram_of_large_integers_tells_them_apart():
    array = np.arange(2**31 - 257, 2**31 - 1, dtype=np.int32)
    bins = summary_in_pieces(array, 100).spread.histogram
    assert (bins.start, set(bins.counts)) == (2**31 - 257, {1})


@pytest.mark.parametrize(
    "array",
    [
        np.full(50_000, 1000.1, "f4"),
        np.where(np.arange(50_000) == 7, 1000.2, 1000.1).astype("f4"),
        np.resize(np.array([0, 1e-39, -1e-45, 2], "f4"), 50_000),
        np.zeros(50_000, "f4"),
    ],
    ids=["constant", "nearly", "subnormal", "zero"],
)
def test_a_large_array(array):
    check(record_of(jax.jit(watched), jnp.asarray(array)), array)


@pytest.mark.parametrize("outer", [lambda f: f, jax.jit])
def test_numbers_on_the_host_keep_their_64_bits(outer):
    found = record_of(
        lambda v: outer(lambda x: watched([x, *v])[0])(1.0), [1e200, np.array([3e200])]
    )
    assert (found.elements, found.inf, found.spread.high) == (3, 0, 3e200)


def test_the_rules_of_promotion_are_the_programs_alone():
    array = np.array([1, 2, 3], "f2")
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        check(record_of(jax.jit(watched), array), array)


@pytest.mark.parametrize(
    "stop", [jaxtui.breakpoint, functools.partial(jax.debug.breakpoint, backend="tui")]
)
def test_a_compiled_stop_shows_subnormal_numbers(stop):
    def step(x):
        stop(num_frames=1)
        return x * 1e30

    lines = ["p x.tolist()[0] > 0", "stats x"]
    array = np.array([1e-40, 1], "f4")
    talk = Talk(lines, jax.jit(step), array)
    assert talk.answers[0] == "True" and "zero 0" in talk.answers[1]
    assert talk.result.tolist() == jax.jit(lambda x: x * 1e30)(array).tolist()
