"""Sends `jax.debug.breakpoint` to our own capture, and leaves importing JAX to the program."""

import functools
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from jaxtui.jax_internals import before_backends, hide_from_stacks


@functools.cache
def install() -> None:
    before_backends.append(_lift_time_limit)
    if "jax" in sys.modules:
        _redirect(sys.modules["jax"])
    else:
        sys.meta_path.insert(0, _AfterJax())


def _lift_time_limit() -> None:
    from jaxtui.jax_internals.collectives import lift_time_limit

    lift_time_limit()


def _redirect(jax: ModuleType) -> None:
    original = jax.debug.breakpoint

    @functools.wraps(original)
    def breakpoint(*, backend: str | None = None, **keywords: Any) -> Any:
        if backend not in (None, "tui"):
            return original(backend=backend, **keywords)
        from jaxtui.capture.breakpoint import break_at

        return break_at(sys._getframe(1), keywords, strict=False)

    hide_from_stacks(os.path.dirname(os.path.dirname(__file__)))
    jax.debug.breakpoint = breakpoint


class _AfterJax:
    """An import hook. The program may still have to set XLA_FLAGS or JAX_PLATFORMS first."""

    def __init__(self) -> None:
        self._is_searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "jax" or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec and (loader := spec.loader):
            execute = loader.exec_module

            def execute_and_redirect(module: ModuleType) -> None:
                execute(module)
                sys.meta_path.remove(self)
                _redirect(module)

            loader.exec_module = execute_and_redirect  # type: ignore[method-assign]
        return spec
