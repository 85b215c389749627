"""Decides what is done around each compiled call: a check of its outputs, or steps through it."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from jaxtui.capture.postponed import Postponed, is_offered
from jaxtui.capture.stepping import is_stepping_in
from jaxtui.capture.stop_probe import StopProbe
from jaxtui.engine.pause import Motion
from jaxtui.jax_internals import hide_our_frames, interception, no_tracing, old_pmap
from jaxtui.jax_internals.callback import find_origin
from jaxtui.jax_internals.interception import Launch
from jaxtui.link.log import warn
from jaxtui.replay.lines.marks import Guarded
from jaxtui.replay.nans.checks import bad_elements
from jaxtui.replay.nans.hunter import Hunter
from jaxtui.replay.walk import Walk
from jaxtui.session import faults_reported, is_ignored


@dataclass(frozen=True)
class Policy:
    hunter: Hunter | None = None
    steps: bool = False


_everywhere = [Policy()]
_this_thread = threading.local()


def guard_everywhere(nans: bool, infs: bool) -> None:
    """From now on each stop in compiled code can step, and each call is checked if asked."""
    _everywhere[0] = Policy(Hunter(infs) if nans or infs else None, steps=True)
    is_offered.set()
    start()
    if nans or infs:
        old_pmap.watch(_after_old_pmap)
        interception.on_compile_ahead(_warn_of_compiling_ahead)


@contextlib.contextmanager
def guarding(policy: Policy) -> Iterator[None]:
    """The same for this thread's calls in the block, unless they are on JAX's fast path."""
    start()
    before, _this_thread.policy = getattr(_this_thread, "policy", None), policy
    try:
        yield
    finally:
        _this_thread.policy = before


@functools.cache
def start() -> None:
    hide_our_frames()
    no_tracing.allow_slow_launches()
    interception.intercept(_on_launch)


def _on_launch(launch: Launch) -> Sequence[Any] | None:
    policy: Policy = getattr(_this_thread, "policy", None) or _everywhere[0]
    probes = launch.traits.probes
    hunter = policy.hunter or next((p.hunter for p in probes if isinstance(p, Guarded)), None)
    if not (hunter or policy.steps) or is_ignored():
        return None
    if find_origin(sys._getframe()).compiled:  # A callback of another call makes this one.
        return None
    postponed = Postponed(Motion("step") if is_stepping_in() else None)
    may_step = postponed.request or any(isinstance(probe, StopProbe) for probe in probes)
    with interception.unwatched():
        with postponed.during_launch(sys._getframe()):
            results = launch.execute(bool(hunter or may_step))
        with faults_reported():
            if postponed.request:
                Walk(launch, results, postponed).run()
            if hunter:
                hunter.check(launch, results)
    return results


def _after_old_pmap(name: str, results: Sequence[Any], launch: Callable[[], Launch]) -> None:
    hunter = _everywhere[0].hunter
    if hunter and not is_ignored():
        with interception.unwatched(), faults_reported():
            if bad_elements(results):
                hunter.check(launch(), results)
            else:
                hunter.count(name)


@functools.cache
def _warn_of_compiling_ahead() -> None:
    warn("--nans does not check a function from lower(...).compile(). Call the jitted one instead.")
