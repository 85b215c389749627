"""An exception opens the debugger at the user's line, and changes nothing about how it ends."""

import sys

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jaxtui
from tests.support.helpers import Talk
from tests.support.programs import RUN

X = jnp.array([[1.0, -2.0, 3.0]])


def shapes(x):
    return x @ x  # raises


def asserts(x):
    chex.assert_shape(x, (2, 2))  # raises


def branches(x):
    return x if x.sum() > 0 else -x  # raises


def converts(x):
    return np.sin(x)  # raises


def checks(x):
    error, _ = jax.jit(checkify.checkify(lambda x: checkify.check((x > 0).all(), "negative")))(x)
    error.throw()  # raises


def errors_if(x):
    eqx.filter_jit(lambda x: eqx.error_if(x, x < 0, "negative"))(x).block_until_ready()  # raises


def logs(x):
    return jnp.log(x)  # raises


def debugs_nans(x):
    with jax.debug_nans(True):
        jax.jit(logs)(x)


def after(function, *lines):
    def run():
        try:
            function(X)
        except Exception:
            jaxtui.post_mortem()

    return Talk(lines, run)


@pytest.mark.parametrize(
    ("function", "words", "is_traced"),
    [
        (jax.jit(shapes), "TypeError: dot_general requires", True),
        (jax.jit(asserts), "AssertionError: [Chex] Assertion assert_shape failed", True),
        (jax.jit(branches), "write `jnp.where(test, a, b)`", True),
        (jax.jit(converts), "use `jnp` in place of `np`", True),
        (jax.grad(shapes), "TypeError", False),
        (checks, "negative", False),
        (errors_if, "negative", False),
        (debugs_nans, "FloatingPointError: invalid value (nan) encountered in log", False),
    ],
)
def test_it_opens_at_the_line_with_the_message(function, words, is_traced):
    talk = after(function, "p x.shape, str(x.dtype)", "p x", "n")
    (stop,) = talk.stops
    assert stop.place.source.line(stop.place.lineno).endswith("# raises")
    assert words in " ".join(stop.notices)
    assert talk.answers[0] == "((1, 3), 'float32')" and "cannot go on" in talk.answers[2]
    assert ("<f32[1,3] traced" if is_traced else "[[ 1., -2.,  3.]]") in talk.answers[1]


def test_with_no_exception_it_says_what_it_needs(monkeypatch):
    monkeypatch.delattr(sys, "last_value", raising=False)
    with pytest.raises(ValueError, match="in an `except` block"):
        jaxtui.post_mortem()


PROGRAM = """
atexit.register(print, "cleaned up")
jax.jit(lambda x: x @ x)(jnp.ones((2, 3)))
"""


def test_the_program_ends_as_without_us(programs):
    plain = programs.run(PROGRAM)
    ours = programs.run(PROGRAM, command=[*RUN, "program.py"], typed=["q"])
    off = programs.run(PROGRAM, command=[*RUN, "--no-post-mortem", "program.py"])
    assert plain.returncode == ours.returncode == off.returncode == 1
    assert ours.stdout.startswith("Stopped at program.py:4 in <lambda>: TypeError")
    assert ours.stdout.endswith(plain.stdout) and off.stdout == plain.stdout


def test_in_the_app_the_traceback_comes_afterwards(programs):
    terminal = programs.in_terminal(PROGRAM, command="python -m jaxtui run program.py")
    terminal.wait_for("TypeError: dot_general requires", in_app=True)
    terminal.type("q")
    assert terminal.wait_for_status() == 1
    assert "Traceback" in terminal.text and terminal.is_restored
