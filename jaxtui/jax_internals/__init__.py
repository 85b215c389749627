"""Every use of `jax._src` and every difference between JAX versions lives in this package."""

from collections.abc import Callable


def register_backend(name: str, backend: Callable[..., None]) -> None:
    from jax._src.debugger.core import register_debugger

    # The highest priority is the default, and jdb has -1: stay below it.
    register_debugger(name, backend, -100)
