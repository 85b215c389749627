"""Stops in the tests of a user, who has not turned output capture off."""

import re
import sys

import jaxtui

TESTS = """
import jaxtui, pytest
@pytest.fixture
def resource():
    yield
    jax.effects_barrier()
    open("torn down", "a").write(".")
@jax.jit
def step(x):
    y = x * 111
    jaxtui.breakpoint()
    return y
def test_first(resource):
    print("captured", "as ever")
    assert step(1) == 111
def test_second(resource):
    assert step(2) == 222
def test_third(resource):
    pass
"""
ARGUMENTS = ["-m", "pytest", "program.py", "-p", "no:cacheprovider"]
# Loading the plugins of our own tests would take most of the time.
NO_PLUGINS = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}


def test_the_app_opens_and_q_ends_the_run_cleanly(programs):
    command = f"PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 python {' '.join(ARGUMENTS)}"
    terminal = programs.in_terminal(TESTS, command=command)
    terminal.wait_for("y = x * 111", in_app=True)
    terminal.type("c")
    terminal.wait_for("· hit 2", in_app=True)
    terminal.type("q")
    assert terminal.wait_for_status() == 2 and terminal.is_restored
    assert re.search("`q` in jaxtui ended the run.*= 1 passed in", terminal.text, re.S)
    assert not re.search("[Tt]raceback|Error|captured as ever", terminal.text)
    assert (programs.folder / "torn down").read_text() == ".."


def test_line_mode_reads_and_writes_past_the_capture_and_lifts_time_limits(programs):
    command = [sys.executable, *ARGUMENTS, "-p", "pytest_timeout", "--timeout", "60"]
    typed = ["p y.item()", "p sys.modules['pytest_timeout'].is_debugging()", "c", "c"]
    done = programs.run(TESTS, command=command, typed=typed, env=NO_PLUGINS)
    assert re.search(r"\nStopped at program.py:12.*\n111\n.*\nTrue\n.*3 passed", done.stdout, re.S)


def test_without_a_terminal_it_dumps_and_says_so_though_the_tests_pass(programs):
    env = NO_PLUGINS | {"JAXTUI_UI": "", "TERM": "xterm"}
    done = programs.run(TESTS, command=[sys.executable, *ARGUMENTS], env=env)
    assert done.returncode == 0 and "captured as ever" not in done.stdout
    assert done.stdout.count("\nStopped at program.py:12") == done.stdout.count("jaxtui open") == 2
    assert [jaxtui.load(path).locals["y"] for path in programs.dumps] == [111, 222]
