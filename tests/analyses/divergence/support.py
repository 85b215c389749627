import inspect

import jax
import numpy as np


def normal(seed, *shape, dtype=np.float32, scale=1.0):
    return jax.numpy.asarray(np.random.default_rng(seed).normal(size=shape) * scale, dtype)


def marked_line(function, mark="# <- here"):
    lines, first = inspect.getsourcelines(inspect.unwrap(function))
    return first + next(at for at, line in enumerate(lines) if mark in line)


def assert_parts(found, function, reason="different maths", is_sure=True):
    assert found is not None
    assert (found.lineno, found.reason) == (marked_line(function), reason), found
    assert not (is_sure and found.suspects), found


def assert_names(found, function, mark="# <- here"):
    """The stop is on that line, or says that the mistake may be there."""
    assert marked_line(function, mark) in [found.lineno, *(x.lineno for x in found.suspects)], found
