"""Remembers the compiled functions and their latest calls, to tell of a hang or of memory later.

A launch through Python is noted before it runs. One that stays in C++ is noted once it has
returned, which on most devices is long before it has finished. No function is kept alive, and no
array but the small ones of a call that has a `while` loop.
"""

import contextlib
import sys
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

import jax

from jaxtui.base.faults import faults_reported
from jaxtui.base.live_frames import locals_of, stack_from
from jaxtui.base.threads import is_helper
from jaxtui.jax_internals.hooks import post_hook
from jaxtui.jax_internals.hooks.cache_miss import CacheMiss, find_cache_miss
from jaxtui.jax_internals.ir.flattening import has_while, is_users
from jaxtui.jax_internals.ir.sites import is_jax_file
from jaxtui.jax_internals.stack.callback import is_hidden

_SMALL_BYTES = 1 << 20
_CALLS = 48
"""JAX lets a thread run up to 32 calls ahead of a device."""


class CompiledFunction:
    """One executable of one function."""

    def __init__(self, launcher: Any, miss: CacheMiss | None) -> None:
        jaxpr = miss and miss.jaxpr
        self._launcher = weakref.ref(launcher)
        self._jaxpr = weakref.ref(jaxpr) if jaxpr else lambda: None
        self.name: str = miss.name if miss else _without_jit(launcher.name)
        self.device_count = len(launcher._local_devices)
        self.has_callbacks: bool = launcher.has_host_callbacks
        self.is_users = is_users(jaxpr) if jaxpr else True
        """False for one of JAX's eager operations."""
        self.static = miss.static if miss else ((), ())
        self.argument_types: Sequence[Any] = jaxpr.in_avals if jaxpr else ()
        self.result_types: Sequence[Any] = launcher.out_handler.out_avals
        names = jaxpr.jaxpr.debug_info.arg_names if jaxpr else ()
        self.argument_names: Sequence[str] = [
            (names[at] if len(names or ()) == len(self.argument_types) else "") or f"#{at}"
            for at in range(len(self.argument_types))
        ]
        self.keeps_values = bool(
            jaxpr
            and self.is_users
            and sum(map(bytes_of_type, (*self.argument_types, *self.result_types))) <= _SMALL_BYTES
            and has_while(jaxpr)
        )

    @property
    def jaxpr(self) -> Any:
        """None once JAX has let it go, and for a function that was compiled ahead of time."""
        return self._jaxpr()

    @property
    def executable(self) -> Any:
        """XLA's own. None once JAX has let it go."""
        launcher = self._launcher()
        return launcher.xla_executable if launcher else _latest_executable.get(self)

    def flat_arguments(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any] | None:
        """None if this executable is not for them."""
        numbers, names = self.static
        given = [x for at, x in enumerate(args) if {at, at - len(args)}.isdisjoint(numbers)]
        leaves = jax.tree.leaves((given, {k: x for k, x in kwargs.items() if k not in names}))
        if not self.argument_types:
            return leaves
        shapes = [getattr(x, "shape", ()) for x in leaves]
        return leaves if shapes == [kind.shape for kind in self.argument_types] else None


@dataclass(eq=False, slots=True)
class RecentCall:
    """One launch. C++ does not say which of a function's executables it has chosen."""

    candidates: Sequence[CompiledFunction]
    began: float
    site: tuple[CodeType, int] | None
    """The code and the instruction that made it."""
    has_returned: bool
    given: tuple[Sequence[Any], dict[str, Any]] | None = None
    leaves: Sequence[Any] | None = None
    results: Any = None
    error: int | None = None
    """The id of what the launch has raised."""

    def function_and_arguments(self) -> tuple[CompiledFunction, Sequence[Any] | None]:
        for function in reversed(self.candidates) if self.given else ():
            if self.given and (leaves := function.flat_arguments(*self.given)) is not None:
                return function, leaves
        function = self.candidates[-1]
        return function, self.leaves and self.leaves[-len(function.argument_types) :]

    def end(self, results: Any) -> None:
        self.has_returned = True
        if self.candidates[-1].keeps_values:
            self.results = results
        else:
            self.leaves = None


@dataclass(eq=False, slots=True)
class _Executables:
    functions: list[CompiledFunction]
    keeps_values: bool = True


recent: deque[RecentCall] = deque(maxlen=_CALLS)
last_return = [time.monotonic()]
"""When any launch last came back to Python, that of an eager operation too."""
_by_launcher: weakref.WeakKeyDictionary[Any, CompiledFunction | None] = weakref.WeakKeyDictionary()
_by_owner: dict[int, _Executables] = {}
"""By the id of what C++ dispatch knows them by. Its hash may cost as much as a small step."""
_latest_executable: dict[CompiledFunction, Any] = {}
"""That of `jit(lambda ...)(x)` is gone from JAX's caches before it has run."""


def note_quick_calls() -> None:
    post_hook.listen("recent calls", _after_quick_call)


def compiled_functions() -> list[CompiledFunction]:
    return list(dict.fromkeys([*filter(None, list(_by_launcher.values())), *_latest_executable]))


def call_of(function: Any, frame: FrameType, args: Any, kwargs: Any) -> RecentCall | None:
    """For a function that `frame` has called, and that C++ has not returned from."""
    if known := _by_owner.get(id(_owner_of(function, frame))):
        return RecentCall(known.functions, last_return[0], None, False, (args, kwargs))
    return None


def begin(launcher: Any, leaves: Sequence[Any]) -> RecentCall | None:
    """None if the call is one of ours."""
    if launcher not in _by_launcher:
        _by_launcher[launcher] = None
        with faults_reported("note a compiled function"):
            _note(launcher)
    if (function := _by_launcher[launcher]) is None or is_helper():
        return None
    frames = stack_from(sys._getframe())
    caller = next((frame for frame in frames if not is_hidden(frame.f_code.co_filename)), None)
    site = (caller.f_code, caller.f_lasti) if caller else None
    recent.append(call := RecentCall([function], time.monotonic(), site, False, leaves=leaves))
    return call


def noting(launch: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the method through which Python launches every executable."""

    def launch_and_note(launcher: Any, *leaves: Any) -> Any:
        call, results = begin(launcher, leaves), None
        try:
            results = launch(launcher, *leaves)
        except BaseException as error:
            if call:
                call.error = id(error)
            raise
        finally:
            last_return[0] = time.monotonic()
            if call:
                call.end(results)
        return results

    return launch_and_note


def bytes_of_type(aval: Any) -> int:
    return int(getattr(aval, "size", 0) * getattr(getattr(aval, "dtype", None), "itemsize", 8))


def _note(launcher: Any) -> None:
    miss = find_cache_miss(sys._getframe())
    if miss and miss.is_ours:
        return
    function = _by_launcher[launcher] = CompiledFunction(launcher, miss)
    if not function.is_users:
        return
    _latest_executable.clear()
    _latest_executable[function] = launcher.xla_executable
    owner = miss.owner if miss else launcher
    if id(owner) not in _by_owner:
        with contextlib.suppress(TypeError):  # Not every callable has weak references.
            weakref.finalize(owner, _by_owner.pop, id(owner), None).atexit = False
            _by_owner[id(owner)] = _Executables([])
    if known := _by_owner.get(id(owner)):
        known.functions = [*(x for x in known.functions if x.executable), function]
        known.keeps_values &= function.keeps_values


def _after_quick_call(function: Any, args: Any, kwargs: Any, results: Any) -> None:
    """Every call of every program under `jaxtui run` pays for this."""
    last_return[0] = now = time.monotonic()
    owner = getattr(function, "_fun", None)
    if known := _by_owner.get(
        id(_owner_of(function, sys._getframe(2)) if owner is None else owner)
    ):
        caller = sys._getframe(2)
        call = RecentCall(known.functions, now, (caller.f_code, caller.f_lasti), True)
        if known.keeps_values:
            call.given, call.results = (args, kwargs), results
        recent.append(call)


def _owner_of(function: Any, caller: FrameType) -> Any:
    """JAX also dispatches a jaxpr, as `grad` of a jitted function does, and an executable."""
    if (own := getattr(function, "_fun", None)) is not None:
        return own
    if not is_jax_file(caller.f_code.co_filename):
        return None
    variables = locals_of(caller)
    executable = getattr(variables.get("self"), "_executable", None)
    return variables.get("jaxpr") or getattr(executable, "unsafe_call", None)


def _without_jit(name: str) -> str:
    return name[4:-1] if name.startswith("jit(") else name
