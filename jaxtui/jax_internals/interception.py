"""Stands between a jitted function and its executable, for the calls of the user's own code."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

import jax
import numpy as np
from jax._src import core, pjit

from jaxtui.jax_internals.arrays import is_tracer, is_usable
from jaxtui.jax_internals.io_answers import Answers
from jaxtui.jax_internals.programs import (
    PROBE,
    Program,
    Unreplayable,
    as_type,
    flatten,
    is_users,
    jaxprs_within,
)
from jaxtui.jax_internals.sites import Site
from jaxtui.jax_internals.tracing import is_jax_frame, stages
from jaxtui.jax_internals.workbench import unchecked
from jaxtui.values.running import locals_of, stack_from

_this_thread = threading.local()
_traits: WeakKeyDictionary[Any, "Traits"] = WeakKeyDictionary()


@dataclass(eq=False)
class Traits:
    """What all the calls of one trace share."""

    is_users: bool
    probes: tuple[Any, ...]
    has_io: bool


@dataclass(eq=False)
class Launch:
    """One call of a compiled function."""

    jaxpr: Any
    name: str
    given: Sequence[Any]
    traits: Traits
    site: Site
    run: Callable[[], Sequence[Any]]
    """Launches it as JAX would."""
    donated: Sequence[bool]
    answers: Answers
    repeat: Callable[[], object] | None = None
    """Makes the call again, if it is not on the stack."""

    copies: Sequence[tuple[Any, Any]] = ()
    """Arguments that are gone, or may change, each with the copy that is `given` in its place."""

    def execute(self, keeps: bool) -> Sequence[Any]:
        """If it `keeps` what a replay needs, it still donates what the program does."""
        if keeps and any(self.donated):
            pairs = zip(self.given, self.donated, strict=True)
            donated = [x for x, is_donated in pairs if is_donated and _is_alive(x)]
            with unchecked():
                self._give(list(zip(donated, _copied(donated), strict=True)))
        if not (keeps and self.traits.has_io):
            return self.run()
        with self.answers.noted():
            return list(jax.block_until_ready(self.run()))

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


Handler = Callable[[Launch], Sequence[Any] | None]
"""Returns the results of a launch that it has executed. None leaves the launch to JAX."""


class _Traced(BaseException):
    """Ends a second call as soon as its trace is there."""


def intercept(handler: Handler) -> None:
    """Call this once."""
    impl = pjit._pjit_call_impl_python
    pjit._pjit_call_impl_python = functools.partial(_launch, impl, handler)


def on_compile_ahead(notify: Callable[[], None]) -> None:
    """What `lower(...).compile()` returns is launched past us."""
    compile_ahead = jax.stages.Lowered.compile

    @functools.wraps(compile_ahead)
    def compile(*arguments: Any, **keywords: Any) -> Any:
        notify()
        return compile_ahead(*arguments, **keywords)

    jax.stages.Lowered.compile = compile  # type: ignore[method-assign]


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """The block's own calls go straight to JAX."""
    before, _this_thread.is_busy = getattr(_this_thread, "is_busy", False), True
    try:
        yield
    finally:
        _this_thread.is_busy = before


def is_forward_half() -> bool:
    """Whether eager differentiation launches this call. Its results then include residuals."""
    names = {frame.f_code.co_name for frame in stack_from(sys._getframe()) if is_jax_frame(frame)}
    return any(name.startswith(("linearize", "direct_linearize")) for name in names)


def trace_again(launch: Launch) -> Launch:
    """Repeat the call that is being launched, as far as its trace. JAX must have forgotten that."""
    again = trace_only(
        launch.repeat or _call_on_stack(launch), launch.name if not launch.repeat else ""
    )
    again.answers, again.site = launch.answers, launch.site
    return again


def trace_only(call: Callable[[], object], name: str = "") -> Launch:
    """Make a call, and end it when it is about to launch the user's code."""
    _this_thread.wanted = name
    try:
        call()
    except _Traced as traced:
        launch: Launch = traced.args[0]
        return launch
    finally:
        _this_thread.wanted = None
    raise Unreplayable("it did not launch the same computation again")


def _call_on_stack(launch: Launch) -> Callable[[], object]:
    entry = _api_frame()
    if entry is None or launch.site.is_backward:
        raise Unreplayable("it is a part of a call that is differentiated outside `jit`")
    known = locals_of(entry)
    tracers = [x for x in jax.tree.leaves((known["args"], known["kwargs"])) if is_tracer(x)]

    def call() -> None:
        with core.set_current_trace(
            max((x._trace for x in tracers), key=_depth, default=core.eval_trace)
        ):
            known["fun"](*known["args"], **known["kwargs"])

    return call


def _launch(impl: Any, handler: Handler, *arguments: Any, **params: Any) -> Any:
    wanted = getattr(_this_thread, "wanted", None)
    if getattr(_this_thread, "is_busy", False) and wanted is None:
        return impl(*arguments, **params)
    traits = _traits_of(params["jaxpr"])
    if not traits.is_users:
        return impl(*arguments, **params)
    others: list[Any] = []

    def run() -> Sequence[Any]:
        results, *rest = impl(*arguments, **params)
        others.extend(rest)
        return list(results)

    launch = Launch(
        params["jaxpr"], params["name"], arguments, traits, Site.here(), run,
        params["donated_invars"], Answers(),
    )  # fmt: skip
    if wanted is not None:
        if wanted in ("", launch.name) and not stages(stack_from(sys._getframe())):
            raise _Traced(launch)
        return impl(*arguments, **params)  # It is evaluated while the function is traced.
    results = handler(launch)
    # Without an executable, JAX comes back here for the next call too.
    return impl(*arguments, **params) if results is None else (results, None, *others[1:])


def _is_alive(array: Any) -> bool:
    return isinstance(array, jax.Array) and is_usable(array)


@jax.jit
def _copied(arrays: list[Any]) -> list[Any]:
    return [array.copy() for array in arrays]


def _traits_of(jaxpr: Any) -> Traits:
    if jaxpr not in _traits:
        equations = [equation for inner in jaxprs_within(jaxpr) for equation in inner.eqns]
        _traits[jaxpr] = Traits(
            is_users(jaxpr),
            tuple(e.params["probe"] for e in equations if e.primitive.name == PROBE),
            any(e.primitive.name == "io_callback" and e.outvars for e in equations),
        )
    return _traits[jaxpr]


def _api_frame() -> FrameType | None:
    """The outermost entry to JAX that has none of the user's code between it and the launch."""
    found, is_inside = None, False
    for frame in stack_from(sys._getframe()):
        is_inside = is_inside or frame.f_code is _launch.__code__
        if is_inside and not (is_jax_frame(frame) or frame.f_code is _launch.__code__):
            break
        if is_inside and frame.f_code.co_name == "reraise_with_filtered_traceback":
            found = frame
    return found


def _depth(trace: Any) -> int:
    return 0 if trace is None else 1 + _depth(getattr(trace, "parent_trace", None))
