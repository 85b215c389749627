"""Installs jaxtui as a user would. `make packaging` runs this; it needs a package index."""

import os
import subprocess
import sys
import zipfile
from importlib.metadata import version
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PROGRAM = """
import importlib.util
assert not importlib.util.find_spec("flax")

@jax.jit
def double(x):
    doubled = x * 2
    jax.debug.breakpoint(backend="tui")

double(2121)
jax.effects_barrier()
print("from", sys.modules["jaxtui"].__file__)
"""
IMPORTS = """
import runpy, sys
sys.argv = ["jaxtui", sys.argv[1]]
try:
    runpy.run_module("jaxtui", run_name="__main__")
finally:
    print("loaded:", [name for name in ("jax", "numpy", "textual") if name in sys.modules])
"""


def run(*command, cwd):
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, capture_output=True, text=True, timeout=150
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip(python, *arguments):
    return run(sys.executable, "-m", "pip", "--python", python, *arguments, cwd=python.parent)


@pytest.fixture(scope="module", autouse=True)
def _away_from_the_checkout():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTHONPATH", raising=False)
        yield


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT, cwd=folder)
    (built,) = folder.glob("jaxtui-*.whl")
    return built


@pytest.fixture(scope="module")
def python(tmp_path_factory, wheel):
    folder = tmp_path_factory.mktemp("venv")
    run(sys.executable, "-m", "venv", "--without-pip", folder, cwd=folder)
    pip(folder / "bin" / "python", "install", "--no-compile", wheel)
    return folder / "bin" / "python"


def reach_a_stop(programs, python):
    terminal = programs.in_terminal(PROGRAM, command=f"{python} program.py")
    terminal.wait_for("4242", in_app=True)
    terminal.type("c")
    assert terminal.wait_for_status() == 0 and terminal.is_restored
    assert f"from {python.parents[1]}{os.sep}" in terminal.text.replace("\n", "")


def test_the_wheel_has_the_package_alone_with_its_types_and_styles(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    assert {"jaxtui/py.typed", "jaxtui/frontends/tui/app/app.tcss"} <= set(names)
    assert all(name.startswith(("jaxtui/", "jaxtui-")) for name in names)


@pytest.mark.parametrize(
    ("flag", "answer"), [("--help", "usage: jaxtui"), ("--version", f"jaxtui {version('jaxtui')}")]
)
def test_the_command_answers_without_jax(python, tmp_path, flag, answer):
    assert answer in run(python.parent / "jaxtui", flag, cwd=tmp_path)
    assert "loaded: []" in run(python, "-c", IMPORTS, flag, cwd=tmp_path)


def test_the_wheel_reaches_a_stop(programs, python):
    reach_a_stop(programs, python)


def test_an_install_from_git_reaches_a_stop(programs, python, tmp_path):
    # A repository of its own has uncommitted work too, and needs no history in the checkout.
    git = "git", f"--git-dir={tmp_path / 'repository'}", f"--work-tree={ROOT}"
    run("git", "init", "--bare", tmp_path / "repository", cwd=tmp_path)
    run(*git, "add", "--all", cwd=ROOT)
    run(*git, "-c", "user.name=test", "-c", "user.email=", "commit", "-m", "All", cwd=ROOT)
    pip(python, "uninstall", "--yes", "jaxtui")
    pip(python, "install", f"git+{(tmp_path / 'repository').as_uri()}")
    reach_a_stop(programs, python)
