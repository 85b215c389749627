"""A file that is no good is refused in one line. It is never shown wrongly, and never run."""

import json
import os
import pickle
import struct
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import jaxtui
from jaxtui import testing
from jaxtui.dumps import container
from jaxtui.dumps.container import DumpError
from jaxtui.dumps.reading.dump import Dump
from jaxtui.dumps.reading.series import DumpSeries
from jaxtui.frontends.dump.report import report_of
from jaxtui.stops.stop import Device
from tests.support.dumps import FIXTURE, rewritten, said_at, saved, stop_of
from tests.support.helpers import press

QUICK = settings(max_examples=250, suppress_health_check=list(HealthCheck))
GOOD = FIXTURE.read_bytes()


def everything_in(path):
    stop = jaxtui.load(path)
    stops = [stop, *map(stop.in_lane, (0, None))] if stop.lanes else [stop]
    stops += map(stop.timeline.moved_to, range(len(stop.timeline.moments))) if stop.timeline else ()
    return repr([(one, one.curves, [(f.locals, f.source) for f in one.frames]) for one in stops])


def refusal(path):
    with pytest.raises(DumpError) as caught:
        everything_in(path)
    assert str(caught.value).startswith(str(path)) and str(caught.value).isprintable()
    return str(caught.value)


@pytest.fixture(scope="module")
def intact():
    return everything_in(FIXTURE)


@pytest.fixture
def good(tmp_path):
    (tmp_path / "good.jaxtui").write_bytes(GOOD)
    return tmp_path / "good.jaxtui"


@QUICK
@given(st.integers(0, len(GOOD) - 1))
def test_a_file_that_is_cut_anywhere_is_refused(good, length):
    good.write_bytes(GOOD[:length])
    assert ("cut short" if length > 40 else "not a jaxtui dump") in refusal(good)


@QUICK
@given(st.randoms(use_true_random=True), st.binary(min_size=1, max_size=8), st.integers(0, 9))
def test_changed_bytes_are_refused_or_change_nothing(good, intact, random, new, replaced):
    start = random.randrange(len(GOOD))
    good.write_bytes(GOOD[:start] + new + GOOD[start + min(replaced, len(new)) :])
    try:
        assert everything_in(good) == intact
    except DumpError:
        refusal(good)


def places_in(node):
    for key in range(len(node)) if isinstance(node, list) else node:
        yield node, key
        if isinstance(node[key], list | dict):
            yield from places_in(node[key])


ODD = st.sampled_from([None, True, -1, 0, 1, 10**30, 0.5, "", "|O", "\x1b[2J", [], [-1], [[]], {}])


@QUICK
@given(st.randoms(use_true_random=True), ODD, st.sampled_from(["stop.json"] * 7 + ["jaxtui.json"]))
def test_any_nonsense_with_a_good_checksum_opens_or_is_refused(good, random, odd, member):
    def change(content):
        node, key = random.choice(list(places_in(content)))
        node[key] = odd

    path = rewritten(good, change, member)
    try:
        assert "\x1b" not in jaxtui.load(path).header
        everything_in(path)
    except DumpError as error:
        assert str(error).isprintable()


def test_foreign_files_are_refused(tmp_path):
    np.savez(tmp_path / "plain.npz", x=np.ones(3))
    (tmp_path / "pickled").write_bytes(pickle.dumps({"x": 1}))
    os.mkfifo(tmp_path / "pipe")
    assert refusal(tmp_path / "plain.npz").endswith("is not a jaxtui dump.")
    assert refusal(tmp_path / "pickled").endswith("is not a jaxtui dump.")
    assert refusal(tmp_path / "pipe").endswith("is not a file.")
    assert refusal(tmp_path / "absent").endswith("cannot be read: No such file or directory.")


def test_a_newer_version_is_refused_and_a_newer_field_or_kind_is_not(good):
    newer = rewritten(good, lambda label: label.update(version=2), "jaxtui.json")
    assert "has format version 2, and this jaxtui reads up to 1. Upgrade" in refusal(newer)

    def add(document):
        document["stop"]["mood"] = "calm"
        document["values"][document["frames"][0]["locals"]["x"]] = {"kind": "tensor"}

    assert repr(jaxtui.load(rewritten(good, add)).locals["x"]) == "<tensor>"


def test_files_past_the_limits_are_refused(good, monkeypatch):
    def nest(document):
        for _ in range(101):
            document["values"].append({"kind": "list", "items": [len(document["values"]) - 1]})

    def loop(document):
        document["values"].append({"kind": "list", "items": [len(document["values"])]})

    assert "nested more than 100 deep" in refusal(rewritten(good, nest))
    assert "does not come before it" in refusal(rewritten(good, loop))
    assert "nested more deeply" in refusal(rewritten(good, lambda _: "[" * 200_000))
    with monkeypatch.context() as patch:
        patch.setattr(container, "MAX_ARRAYS", 3)
        assert "more than the 3 arrays" in refusal(good)

    def claim(offset, number, after):
        start = GOOD.rindex(after) + offset
        good.write_bytes(GOOD[:start] + struct.pack("<I", number) + GOOD[start + 4 :])

    claim(-22, 1 << 31, b"stop.json")  # Its size, in the archive's directory.
    assert "stop.json over the limit of 128 MiB" in refusal(good)
    with good.open("wb") as file:  # A sparse file that is all directory.
        file.write(GOOD[:100])
        file.seek(1 << 30)
        file.write(struct.pack("<4s4H2IH", b"PK\5\6", 0, 0, 1, 1, (1 << 30) - 100, 100, 0))
    assert "longer list of members" in refusal(good)


def test_a_large_array_is_not_read_on_opening_and_is_checked_before_it_is_shown(tmp_path):
    path = saved(stop_of(small=np.ones(2), large=np.zeros(40 << 20, np.uint8)), tmp_path)
    with path.open("r+b") as file:
        file.seek(20 << 20)
        file.write(b"\7")
    assert jaxtui.load(path).locals["small"].sum() == 2
    assert "the array f/large fails its checksum" in refusal(path)
    total, tree, _ = said_at(path, "p large.sum()", "tree", f"dump '{tmp_path}/copy'")
    assert "damaged in the dump" in total and "damaged in the dump" in tree
    assert "damaged in the dump" in repr(jaxtui.load(tmp_path / "copy.jaxtui").locals["large"])


def test_an_array_of_objects_is_not_unpickled(good):
    def change(document):
        next(v for v in document["values"] if "member" in str(v)).update(dtype="|O", shape=[])

    assert "is not as described" in refusal(rewritten(good, change))


async def test_a_dumps_text_is_neither_run_nor_sent_to_the_terminal(tmp_path):
    code, escape = f"open({str(tmp_path / 'ran')!r}, 'w')", "\x1b]0;title\x07[bold]"
    stop = stop_of(**{escape: escape, "x": np.full(2, np.nan)})
    frame = replace(stop.place, filename=f"= {code} #", qualname=escape, note=escape)
    frame = replace(frame, source=replace(frame.source, lines=(code, escape), note=escape))
    stop = replace(
        stop, frames=(frame,), pair=(code, "x"), device=Device(escape), why=(escape,),
        context=(escape,), notices=(escape,), reason=escape,
    )  # fmt: skip
    path = saved(stop, tmp_path)
    report = report_of(DumpSeries([str(path)], print))
    async with testing.pilot(Dump(path).stop(), size=(220, 40)) as pilot:
        screen = await press(pilot, "b", "b")
    assert "That names no code" in screen
    assert "[bold]" in screen and "\x1b" not in screen + report
    assert jaxtui.load(path).pair is None and not (tmp_path / "ran").exists()
    assert json.loads(zipfile.ZipFile(path).read("stop.json"))["stop"]["pair"] == [code, "x"]
