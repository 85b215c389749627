"""The manual's examples run, and its tables keep up with the code."""

import re
import runpy
from pathlib import Path

import pytest

from jaxtui import testing
from jaxtui.engine.commands import BY_NAME
from jaxtui.ui.keys import KEYS

ROOT = Path(__file__).parent.parent
EXAMPLES = [
    pytest.param(code, id=f"{page.name}-{number}")
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_example_runs(programs, code):
    done = programs.run(code, typed=["c"] * 10)
    assert done.returncode == 0, done.stdout
    assert "Stopped at" in done.stdout or "collect_stops" in code


def test_every_command_and_key_is_in_the_manual():
    page = (ROOT / "docs" / "commands.md").read_text()
    labels = [key.label for key in KEYS if key.action]
    assert [n for n in [*BY_NAME, *labels] if not re.search(f"`{re.escape(n)}[` ]", page)] == []


@pytest.mark.parametrize(
    ("demo", "cause"),
    [
        ("train_nnx", "in __call__: nan in probs (hit 1"),
        ("conditional_stop", "in descend: diverging (hit 3"),
        ("vmap_lanes", "in normalize: nan in scaled (hit 1, lane 7"),
        ("gradient_watch", "squared: nonfinite in grad (backward pass, hit 1"),
    ],
)
def test_each_demo_stops_once(demo, cause):
    with testing.collect_stops() as stops:
        runpy.run_path(str(ROOT / "demos" / f"{demo}.py"), run_name="__main__")
    assert [cause in stop.header for stop in stops] == [True]
