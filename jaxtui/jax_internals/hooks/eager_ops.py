"""Hears of each eager operation once it has run, at about the cost of `jax_debug_nans`.

JAX runs one as a small jitted function. Its first call goes through the launch hook. Later ones
stay in C++, which then calls the hook that `jax_debug_nans` uses.
"""

import functools
from collections.abc import Callable
from typing import Any

from jaxtui.jax_internals.hooks import launch_hook, post_hook
from jaxtui.jax_internals.hooks.cache_keys import traced_apart
from jaxtui.jax_internals.hooks.launch import Launch
from jaxtui.jax_internals.hooks.second_trace import trace_only

OnOperation = Callable[[Any, tuple[Any, ...], dict[str, Any], Any], None]
"""Gets the function, its arguments, its keywords and its result."""


def listen(listener: OnOperation) -> None:
    """It is also called for our own operations, and must return at once if `is_unwatched`."""
    launch_hook.after_eager["listener"] = listener
    post_hook.listen("eager operations", listener)


def launch_of(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Launch:
    """The launch behind an operation that a listener has heard of."""
    with traced_apart("eager operations"):
        return trace_only(functools.partial(function, *args, **kwargs), of_jax_too=True)
