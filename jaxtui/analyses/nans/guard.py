"""Decides which compiled calls have their outputs checked, and by which checker."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from jaxtui.analyses.nans.checker import NanChecker
from jaxtui.analyses.nans.eager import EagerWatch
from jaxtui.analyses.nans.outputs import bad_elements
from jaxtui.base.faults import faults_reported
from jaxtui.base.log import warn_once
from jaxtui.base.per_thread import PerThread
from jaxtui.jax_internals.hooks import launch_hook, old_pmap
from jaxtui.jax_internals.hooks.launch import Launch
from jaxtui.jax_internals.hooks.launch_hook import Proceed
from jaxtui.jax_internals.hooks.unwatched import unwatched
from jaxtui.replay.compiled_steps import observe_launches
from jaxtui.replay.recording.marks import Mark
from jaxtui.session.session import is_ignored

_everywhere: list[NanChecker] = []
_in_block: PerThread[NanChecker | None] = PerThread(None)


@dataclass(frozen=True, eq=False, repr=False)
class Guarded(Mark):
    """`stop_on_nan` is inside this computation, and asks for a check of all its outputs."""

    checker: NanChecker


def guard_everywhere(infs: bool, is_strict: bool) -> None:
    _everywhere.append(checker := NanChecker(infs, is_strict))
    start()
    EagerWatch(checker).start()
    old_pmap.watch(_after_old_pmap)
    launch_hook.on_compile_ahead(_warn_of_compiling_ahead)


def guarding(checker: NanChecker) -> AbstractContextManager[None]:
    """The same for this thread's calls in the block, unless they are on JAX's fast path."""
    return _in_block.set_to(checker)


def start() -> None:
    observe_launches(_on_launch)


def _on_launch(launch: Launch, proceed: Proceed) -> Sequence[Any]:
    inside = (probe.checker for probe in launch.facts.probes if isinstance(probe, Guarded))
    checker = _in_block.value or next(itertools.chain(_everywhere, inside), None)
    if checker is None or is_ignored():
        return proceed()
    launch.is_watched = launch.keeps = True
    try:
        results = proceed()
    except Exception:
        if launch.answers.failure:
            with faults_reported("explain this error"):
                checker.check(launch, ())
        raise
    with faults_reported("check this call"):
        checker.check(launch, results)
    return results


def _after_old_pmap(name: str, results: Sequence[Any], launch: Callable[[], Launch]) -> None:
    if not is_ignored():
        with unwatched(), faults_reported("check this call"):
            if bad_elements(results):
                _everywhere[0].check(launch(), results)
            else:
                _everywhere[0].count(name)


def _warn_of_compiling_ahead() -> None:
    warn_once(
        "--nans does not check a function from lower(...).compile(). Call the jitted one instead."
    )
