"""One call of a compiled function, as the observers of `launch_hook` get it."""

import contextlib
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import jax
import numpy as np

from jaxtui.base.live_frames import stack_from
from jaxtui.jax_internals.arrays import is_usable
from jaxtui.jax_internals.hooks.checks import is_check
from jaxtui.jax_internals.hooks.io_callbacks import noted_in
from jaxtui.jax_internals.ir.expansion import is_librarys
from jaxtui.jax_internals.ir.flattening import as_type, flatten, is_users, jaxprs_within
from jaxtui.jax_internals.ir.io_answers import IoAnswers
from jaxtui.jax_internals.ir.nodes import Program, Unreplayable
from jaxtui.jax_internals.ir.sites import Site
from jaxtui.jax_internals.ir.stripping import PROBE
from jaxtui.jax_internals.stack.tracing import is_jax_frame
from jaxtui.jax_internals.workbench import unchecked

_facts: WeakKeyDictionary[Any, "TraceFacts"] = WeakKeyDictionary()


@dataclass(eq=False)
class TraceFacts:
    """What all the calls of one trace share."""

    is_users: bool
    probes: tuple[Any, ...]
    has_io: bool
    has_callbacks: bool
    """A library's own primitive may hold one."""
    has_checks: bool
    """Those of `checkify`, which raise only once the call has returned."""


@dataclass(eq=False)
class Launch:
    """One call of a compiled function."""

    jaxpr: Any
    name: str
    given: Sequence[Any]
    facts: TraceFacts
    site: Site
    run: Callable[[], Sequence[Any]]
    """Launches it as JAX would."""
    donated: Sequence[bool]
    answers: IoAnswers
    repeat: Callable[[], object] | None = None
    """Makes the call again, if it is not on the stack."""

    traced_as: str = ""
    """Its name in that call, if that is not `name`."""
    copies: Sequence[tuple[Any, Any]] = ()
    """Arguments that are gone, or may change, each with the copy that is `given` in its place."""

    is_watched: bool = False
    """An observer sets this to be asked about the function's next call too."""
    keeps: bool = False
    """An observer sets this before the call runs, if it may want to replay it."""

    def execute(self) -> Sequence[Any]:
        """If it keeps what a replay needs, it still donates what the program does."""
        if self.keeps and any(self.donated):
            pairs = zip(self.given, self.donated, strict=True)
            donated = [x for x, is_donated in pairs if is_donated and _is_alive(x)]
            with unchecked():
                self._give(list(zip(donated, _copied(donated), strict=True)))
        if not (self.keeps and self.facts.has_callbacks):
            return self.run()
        with noted_in(self.answers):
            results = self.run()
            # The program meets the error where it would have: when it reads the results.
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                if jax.block_until_ready(results):
                    self.answers.failure = None  # It was one of another thread's call.
        return results

    def keep_arguments(self) -> None:
        """The program may change its NumPy arrays once the call has returned."""
        copies = {id(copy) for _, copy in self.copies}
        own = [x for x in self.given if isinstance(x, np.ndarray) and id(x) not in copies]
        self._give([(array, np.array(array)) for array in own])

    def original_of(self, array: Any) -> Any:
        return next((original for original, copy in self.copies if copy is array), array)

    def _give(self, copies: Sequence[tuple[Any, Any]]) -> None:
        twins = {id(original): copy for original, copy in copies}
        self.given = [twins.get(id(array), array) for array in self.given]
        self.copies = [*self.copies, *copies]

    @property
    def arguments(self) -> list[Any]:
        self.keep_arguments()
        return [as_type(x, aval) for x, aval in zip(self.given, self.jaxpr.in_avals, strict=True)]

    def argument_name(self, position: int) -> str:
        names = self.jaxpr.jaxpr.debug_info.arg_names or ()
        return (names[position] if len(names) == len(self.given) else "") or f"#{position}"

    def output_name(self, position: int) -> str:
        names = self.jaxpr.jaxpr.debug_info.result_paths
        is_known = isinstance(names, tuple) and len(names) == len(self.jaxpr.out_avals)
        return (names[position] if is_known else "") or f"result[{position}]"

    def program(self) -> Program:
        if not all(getattr(x, "is_fully_addressable", True) for x in self.given):
            # A replay would need the other processes to join in, and they may be waiting.
            raise Unreplayable("its arrays are spread over several processes")
        return flatten(self.jaxpr, self.site, self.answers)


def is_forward_half() -> bool:
    """Whether eager differentiation launches this call. Its results then include residuals."""
    names = {frame.f_code.co_name for frame in stack_from(sys._getframe()) if is_jax_frame(frame)}
    return any(name.startswith(("linearize", "direct_linearize")) for name in names)


def _is_alive(array: Any) -> bool:
    return isinstance(array, jax.Array) and is_usable(array)


@jax.jit
def _copied(arrays: list[Any]) -> list[Any]:
    return [array.copy() for array in arrays]


def facts_of(jaxpr: Any) -> TraceFacts:
    if jaxpr not in _facts:
        equations = [equation for inner in jaxprs_within(jaxpr) for equation in inner.eqns]
        primitives = {equation.primitive for equation in equations}
        checks = (is_check(Site(e.source_info)) for e in equations if e.primitive.name == "or")
        has_checks = any(checks)
        _facts[jaxpr] = TraceFacts(
            has_checks or is_users(jaxpr),  # `checkify` puts a function of its own around it.
            tuple(e.params["probe"] for e in equations if e.primitive.name == PROBE),
            any(e.primitive.name == "io_callback" and e.outvars for e in equations),
            any(p.name.endswith("_callback") or is_librarys(p) for p in primitives),
            has_checks,
        )
    return _facts[jaxpr]
