"""Number formats and the reading of source."""

import math
import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxtui.base.text import cell_width, number, printable
from jaxtui.render.spans import fit, plain
from jaxtui.stops.arrays import type_label
from jaxtui.stops.source import Source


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


def test_a_cut_between_two_spans_shows():
    line = [("ab", "name"), ("cd", "plain"), (" ", "plain")]
    assert [plain(fit(line, width)) for width in range(6)] == [
        "",
        "…",
        "a…",
        "ab…",
        "abcd",
        "abcd ",
    ]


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
