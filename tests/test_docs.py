"""The manual's examples run, and its tables keep up with the code."""

import re
import shutil

import pytest

import jaxtui
from jaxtui import testing
from jaxtui.engine.commands import BY_NAME
from jaxtui.frontends.tui.app.keys import KEYS
from tests.support.dumps import FIXTURE
from tests.support.manual import ROOT, blocks, pages


@pytest.mark.parametrize("code", [pytest.param(code, id=name) for name, code in blocks("python")])
def test_example_runs(programs, code):
    done = programs.run(code, typed=["c"] * 10)
    assert done.returncode == 0, done.stdout
    assert "Stopped at" in done.stdout or "collect_stops" in code or "jaxtui.check(" in code


def test_every_command_and_key_is_in_the_manual():
    page = (ROOT / "docs" / "commands.md").read_text()
    labels = [key.label for key in KEYS if key.action]
    assert [n for n in [*BY_NAME, *labels] if not re.search(f"`{re.escape(n)}[` ]", page)] == []


def test_numpy_alone_reads_a_dump_as_the_manual_says(programs):
    shutil.copy(FIXTURE, programs.folder / "nan.jaxtui")
    ((_, code),) = blocks("py", "dump-format.md")
    done = programs.run(code, "print(logs.dtype)")
    assert done.stdout.startswith("Stopped at") and done.stdout.endswith("bfloat16\n")


def test_every_public_name_and_variable_is_in_the_api_page():
    page = (ROOT / "docs" / "api.md").read_text()
    source = "".join(path.read_text() for path in ROOT.glob("jaxtui/**/*.py"))
    names = {*jaxtui.__all__, *testing.__all__, *re.findall(r'"(JAXTUI_[A-Z_]+)"', source)}
    assert [name for name in names if f"`{name}" not in page] == []


@pytest.mark.parametrize("page", pages(), ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, _, anchor in re.findall(r"\]\(([^)#:]*)(#([^)]+))?\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.M) if anchor else ()
        slugs = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
        assert not anchor or anchor in slugs, f"{target}#{anchor}"
