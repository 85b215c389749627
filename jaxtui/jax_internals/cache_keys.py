"""Makes JAX trace functions again, by changing the key of its caches.

`jax.clear_caches` would do for good what is wanted for a while, and can abort jax 0.7.0.
"""

import functools
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax._src import config


def retrace_from_now_on() -> None:
    if hasattr(jax, "make_user_context"):
        generation = _contexts()[0]
        generation.set_global(generation.value + 1)
    else:
        jax.config.update("jax_pgle_profiling_runs", config.pgle_profiling_runs.value + 1)


def traced_apart(purpose: str, generation: int = 1) -> AbstractContextManager[Any]:
    """In the block, this thread has traces of its own, which the next such block finds again."""
    block: AbstractContextManager[Any]
    if hasattr(jax, "make_user_context"):
        apart = _contexts()[1]
        block = apart(_number((apart.value, purpose, generation)))
    else:  # A setting that is in every key, and that only a GPU profiler reads.
        block = config.pgle_profiling_runs(
            config.pgle_profiling_runs.value + 1000 * _number((purpose, generation))
        )
    return block


@functools.cache
def _contexts() -> tuple[Any, Any]:
    """Making one changes every key, and so has all that was compiled compiled again."""
    return jax.make_user_context(0), jax.make_user_context(0)


def prepare() -> None:
    """Call this before the program compiles, if a block of `traced_apart` may come later."""
    if hasattr(jax, "make_user_context"):
        _contexts()


@functools.cache
def _number(purpose: object) -> int:
    return _number.cache_info().currsize + 1
