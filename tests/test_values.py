"""Statistics, number formats and the reading of source."""

import math
import textwrap
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from jaxtui.values import stats
from jaxtui.values.arrays import type_label
from jaxtui.values.render import histogram_lines, sparkline
from jaxtui.values.source import Source
from jaxtui.values.text import cell_width, fit, number, plain, printable

DTYPES = st.sampled_from(["f2", "f4", "f8", "i1", "i4", "i8", "u8", "?"])


@given(npst.arrays(DTYPES, npst.array_shapes(min_dims=0, min_side=0)), st.booleans())
def test_statistics_agree_with_exact_arithmetic(array, transposed):
    array = array.T if transposed else array
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stats, "_CHUNK", 7)
        summary = stats.summarize(array)
    assert (summary.nan, summary.inf) == (np.isnan(array).sum(), np.isinf(array).sum())
    if summary.nan:
        assert summary.first_nan == tuple(np.argwhere(np.isnan(array))[0])
    finite = [Fraction(value) for value in array[np.isfinite(array)].tolist()]
    spread = summary.spread
    if not finite:
        assert spread is None
        return
    assert (spread.low, spread.high) == (min(finite), max(finite))
    assert (sum(spread.bins), spread.zeros) == (len(finite), finite.count(0))
    mean, span = sum(finite) / len(finite), max(finite) - min(finite)
    assert abs(Fraction(spread.mean) - mean) <= max(map(abs, finite)) / 10**12 + Fraction(1e-320)
    if span > 1e-300:
        deviation = math.sqrt(sum(((value - mean) / span) ** 2 for value in finite) / len(finite))
        assert float(Fraction(spread.deviation) / span) == pytest.approx(deviation)
    assert all(cell_width(plain(line)) <= 60 for line in histogram_lines(spread, 60, 5))


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "int4", "float16"])
def test_narrow_dtypes_do_not_overflow(dtype):
    array = np.tile(np.array([2, 6], getattr(ml_dtypes, dtype, dtype)), 100_000)
    spread = stats.summarize(array).spread
    assert (spread.low, spread.high) == (2, 6)
    assert (spread.mean, spread.deviation) == pytest.approx((4, 2))


def test_complex_numbers_are_measured_by_magnitude():
    summary = stats.summarize(np.array([3 + 4j, 1j, complex(np.nan, np.inf)], np.complex64))
    assert (summary.nan, summary.inf, summary.spread.high) == (1, 0, 5)
    assert summary.spread.of_magnitudes


def test_arrays_that_are_not_numbers_have_no_statistics():
    assert stats.summarize(np.array(["a", None])).spread is None


def test_one_outlier_stays_visible():
    spread = stats.summarize(np.append(np.zeros(100_000), 1.0)).spread
    assert sparkline(spread) == "▆      ▁"


def test_a_window_runs_down_all_axes_but_the_last():
    window = stats.window(np.arange(24).reshape(2, 3, 4), top=2, left=3, height=2, width=5)
    assert window.cells == (("11",), ("15",))


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (0.0, "0"), (0.12345, "0.123"), (-1234.5, "-1234"), (99.96, "100"), (1e5, "1e5"),
        (1.5e-4, "1.5e-4"), (1e-10, "1e-10"), (3.4e38, "3.4e38"), (2**62, str(2**62)),
        (math.nan, "NaN"), (-math.inf, "-inf"),
    ],
)  # fmt: skip
def test_number(value, text):
    assert number(value) == text


def test_type_labels():
    names = ["float32", "bfloat16", "uint8", "int4", "complex64", "bool", "float8_e5m2"]
    labels = ["f32[2]", "bf16[2]", "u8[2]", "i4[2]", "c64[2]", "bool[2]", "f8e5m2[2]"]
    assert [type_label((2,), name) for name in names] == labels


@given(st.text(st.characters()), st.integers(0, 20))
def test_any_text_becomes_one_harmless_line_of_the_asked_width(text, width):
    line = printable(text)
    assert len(line.splitlines()) <= 1 and "\x1b" not in line and line.encode() is not None
    assert cell_width(plain(fit([(line, "plain")], width))) == width


def test_a_value_stands_beside_the_line_that_gave_it_or_is_marked():
    text = """\
    def f(x):
        a = 1
        a = 2
        if x:
            b = [i for i in x]
        with x as c:
            d = 4
        e = 5
        for j in x:
            stop()
            e = 6
        later = 7
    """
    source = Source(tuple(textwrap.dedent(text).splitlines()))
    found = {one.name: (one.lineno, one.certain) for one in source.assignments("f", 10)}
    assert found == {
        "a": (3, True), "b": (5, False), "c": (6, True), "d": (7, True), "e": (8, False),
        "j": (9, True),
    }  # fmt: skip
