"""Keeps `jax.no_tracing` to what it is for.

JAX raises whenever a call misses its C++ dispatch, and a call that we watch, or that has a probe,
always does. It checks a second time where it really traces, and that check stays.
"""

import functools
import sys
from typing import Any

from jax._src import config


class _Lenient:
    """Stands for the setting where JAX reads it. `jax.no_tracing` is still the setting itself."""

    def __init__(self, setting: Any) -> None:
        self._setting, self.is_lifted = setting, False

    @property
    def value(self) -> bool:
        if not self._setting.value or self.is_lifted:
            return False
        return sys._getframe(1).f_code.co_name != "cache_miss"

    def __call__(self, *arguments: Any) -> Any:
        return self._setting(*arguments)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._setting, name)


@functools.cache
def allow_slow_launches() -> _Lenient:
    config.no_tracing = lenient = _Lenient(config.no_tracing)  # type: ignore[assignment]
    return lenient


def lift() -> None:
    """For good: we have made JAX forget its traces, and cannot tell those from new ones."""
    allow_slow_launches().is_lifted = True
