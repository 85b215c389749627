"""Hears of each eager operation once it has run, at about the cost of `jax_debug_nans`.

JAX runs one as a small jitted function. Its first call goes through the launch hook. Later ones
stay in C++, which then calls the hook that `jax_debug_nans` uses.
"""

import functools
from collections.abc import Callable
from typing import Any

from jax._src import api
from jax._src.lib import jax_jit

from jaxtui.jax_internals.hooks import launch_hook
from jaxtui.jax_internals.hooks.cache_keys import traced_apart
from jaxtui.jax_internals.hooks.launch import Launch
from jaxtui.jax_internals.hooks.registry import Patch
from jaxtui.jax_internals.hooks.second_trace import trace_only

OnOperation = Callable[[Any, tuple[Any, ...], dict[str, Any], Any], None]
"""Gets the function, its arguments, its keywords and its result."""


class _KeptHook:
    """Stands for JAX's setting, which each `with jax.debug_nans(False)` would leave empty."""

    def __init__(self, setting: Any) -> None:
        self._setting = setting

    def set_global(self, hook: Any) -> None:
        self._setting.set_global(hook or launch_hook.after_eager.get("listener"))

    def set_local(self, hook: Any) -> None:
        self._setting.set_local(hook or launch_hook.after_eager.get("listener"))


_keeping = Patch("jax._src.api:_post_hook_state", _KeptHook, is_optional=True)


def listen(listener: OnOperation) -> None:
    """It is also called for our own operations, and must return at once if `is_unwatched`."""
    launch_hook.after_eager["listener"] = listener
    _keeping.install()
    if setting := getattr(api, "_post_hook_state", None):
        setting.set_global(None)
        setting.set_local(None)
    else:  # jax 0.7 falls back to this one wherever a thread has none.
        jax_jit.global_state().post_hook = listener


def launch_of(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Launch:
    """The launch behind an operation that a listener has heard of."""
    with traced_apart("eager operations"):
        return trace_only(functools.partial(function, *args, **kwargs), of_jax_too=True)
