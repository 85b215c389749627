"""Records one call of a module: its output, and the gradient that flows back into it."""

import itertools
import sys
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from jaxtui.capture.layers.names import Names
from jaxtui.capture.passing import Passing
from jaxtui.capture.reports import report
from jaxtui.engine.layers import Site
from jaxtui.engine.variables.libraries import traits
from jaxtui.jax_internals import arrays, tracing
from jaxtui.jax_internals.gradient_tap import tap_gradients
from jaxtui.link.log import warn_once
from jaxtui.session import current_session, is_ignored
from jaxtui.values.arrays import type_label
from jaxtui.values.summary import Summary
from jaxtui.values.text import error_text, printable

_SUBJECT = "the recording of layers"
_this_thread = threading.local()
_serials = itertools.count()
_outermost_names: dict[str, int] = {}


@dataclass
class _Outermost:
    """What the modules share that one outermost call leads to."""

    names: Names = field(default_factory=Names)
    running: list[tuple[Any, str]] = field(default_factory=list)
    calls: Counter[str] = field(default_factory=Counter)
    step: int = field(default_factory=lambda: next(_serials))


def recorded_call(module: Any, path: tuple[str, ...] | None, run: Callable[[], Any]) -> Any:
    """`path` is given if the module knows its own."""
    outermost = getattr(_this_thread, "outermost", None) or _Outermost()
    running = outermost.running
    is_super_call = running and running[-1][0] is module
    if is_super_call or is_ignored() or tracing.is_thrown_away():
        return run()
    name = outermost.names.of(module, path, running, sys._getframe())
    if running and running[-1][1] == name:  # A transform has made a copy of the module.
        return run()
    outermost.calls[name] += 1
    label = printable(f"{name} #{count}" if (count := outermost.calls[name]) > 1 else name)
    first = _outermost_names.setdefault(running[0][1] if running else name, len(_outermost_names))
    rank, depth = (first, outermost.calls.total()), len(running)
    _this_thread.outermost = outermost
    running.append((module, name))
    try:
        output = run()
    finally:
        running.pop()
        _this_thread.outermost = outermost if running else None
    try:
        return _tapped(output, rank, label, type(module).__name__, depth, outermost.step)
    except Exception as error:
        warn_once(f"could not record {label} ({error_text(error)}). The program goes on.")
        return output


def _tapped(output: Any, rank: tuple[int, int], name: str, kind: str, depth: int, step: int) -> Any:
    leaves = jax.tree.leaves(output, is_leaf=lambda part: bool(traits(part)))
    floats = list(filter(_is_float_array, leaves))
    if not floats:
        return output
    first = floats[0]
    label = type_label(first.shape, first.dtype) + (f" +{len(floats) - 1}" if floats[1:] else "")
    site = Site(next(_serials), rank, name, printable(kind), depth, label)

    def on_output(summary: Summary, device: int, launch: object) -> None:
        current_session().memory.layers.record_output(site, launch or step, device, summary)

    def on_gradient(summary: Summary, device: int, launch: object) -> None:
        current_session().memory.layers.record_gradient(site, launch, device, summary)

    report(floats, on_output, _SUBJECT)
    passing = Passing(output, leaves)
    traced = passing.stored(filter(arrays.is_tracer, floats))
    if not traced:
        return output
    tapped = tap_gradients(
        traced, [], lambda found, _: report([*found.values()], on_gradient, _SUBJECT)
    )
    return passing.edited(zip(traced, tapped, strict=True))


def _is_float_array(leaf: Any) -> bool:
    if not isinstance(leaf, jax.Array) or (
        arrays.is_tracer(leaf) and not tracing.is_plain_array(leaf)
    ):
        return False
    return bool(jnp.issubdtype(leaf.dtype, jnp.inexact))
