"""Sends `jax.debug.breakpoint` to our own capture, and leaves importing JAX to the program."""

import functools
import sys
from types import ModuleType
from typing import Any

from jaxtui.capture.head_start import expect_stop
from jaxtui.jax_internals import before_backends, hide_our_frames
from jaxtui.jax_internals.needs import Part, works
from jaxtui.values.imports import when_imported


@functools.cache
def install() -> None:
    before_backends.append(_lift_time_limit)
    # The program may still have to set XLA_FLAGS or JAX_PLATFORMS.
    when_imported("jax", _redirect)


def _lift_time_limit() -> None:
    from jaxtui.jax_internals.collectives import lift_time_limit

    lift_time_limit()


def _redirect(jax: ModuleType) -> None:
    original = jax.debug.breakpoint

    @functools.wraps(original)
    def breakpoint(*, backend: str | None = None, **keywords: Any) -> Any:
        if backend not in (None, "tui"):
            return original(backend=backend, **keywords)
        if not works(Part.PROBES):
            return original(backend="tui", **keywords)
        expect_stop(keywords)
        from jaxtui.capture.breakpoint import break_in_caller

        return break_in_caller(breakpoint, sys._getframe(), keywords, strict=False)

    hide_our_frames()
    jax.debug.breakpoint = breakpoint
