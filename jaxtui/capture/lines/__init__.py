"""Breakpoints that need no edit. Until one is reached, nothing here imports JAX."""

import ast
import atexit
import builtins
import functools
import linecache
import os
import sys
import threading
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from types import CodeType, FrameType, FunctionType
from typing import Any

from jaxtui.capture.lines import loaded
from jaxtui.capture.lines.exports import when_exported
from jaxtui.capture.lines.rewrite import HOOK, Place, rewrite
from jaxtui.capture.lines.spec import Spec
from jaxtui.jax_internals.needs import Part, problem_with, works
from jaxtui.link.log import warn_once
from jaxtui.values.one_thread import warnings_ignored
from jaxtui.values.source import is_library, nested_code
from jaxtui.values.stop import Planted

_EDITED = (
    "The code that runs is not what {} holds now: the file was edited after it was loaded, or an"
    " import hook has rewritten it. Undo the edit, or start the program again."
)
_SPAWNERS = ("multiprocessing.popen_spawn_posix", "multiprocessing.popen_forkserver")


@dataclass
class _Setting:
    """What the hook at one place does. The latest spec that names the place decides."""

    spec: Spec
    is_cleared: bool = False


_specs: list[Spec] = []
_settings: dict[tuple[str, Place], _Setting] = {}
_this_thread = threading.local()


def add(spec: Spec) -> None:
    """Put this breakpoint into each file that is loaded from now on. Raise if it cannot be."""
    if spec.file and os.path.isabs(spec.file):
        try:
            tree = ast.parse("".join(linecache.getlines(spec.file)))
        except SyntaxError:
            return  # Running the file reports that.
        if not rewrite(tree, "", [spec]):
            what = f"no code on line {spec.lineno}" if spec.lineno else f"no {spec.function}"
            raise ValueError(f"`{spec.text}` names no code: {spec.file} has {what}.")
    _start()
    _specs.append(spec)
    if spec.function and not spec.file:
        when_exported(spec.function, functools.partial(_follow_export, spec))


def _follow_export(spec: Spec, function: FunctionType) -> None:
    """`jax.nn.logsumexp` is defined in `jax._src.ops.special`, which its name does not tell."""
    code, module = function.__code__, function.__globals__.get("__name__", "")
    if not spec.found_in and os.path.isfile(code.co_filename):
        spec.defined_as = module, code.co_qualname
        _recompile(code.co_filename, module, spec)


def compile_file(source: str | bytes, filename: str, module: str) -> tuple[CodeType, bool]:
    """The code of a file that is about to be run, and whether it has any hook."""
    code, placed = _with_hooks(source, filename, module)
    if placed:
        with warnings_ignored():
            loaded.remember(code, compile(source, filename, "exec", dont_inherit=True))
    for spec, place in placed:
        _set(filename, place, spec)
    return code, bool(placed)


def _with_hooks(
    source: str | bytes, filename: str, module: str
) -> tuple[CodeType, list[tuple[Spec, Place]]]:
    tree = ast.parse(source, filename)
    placed = rewrite(tree, module, [spec for spec in _specs if spec.may_be_in(filename, module)])
    return compile(tree, filename, "exec", dont_inherit=True), placed


def _set(filename: str, place: Place, spec: Spec) -> None:
    spec.found_in += (filename,)
    spec.was_found.set()
    old = _settings.get((filename, place))
    if old is None or _specs.index(old.spec) < _specs.index(spec):
        _settings[filename, place] = _Setting(spec)
        if old and old.spec.was_reached and old.spec.condition == spec.condition:
            spec.was_reached.set()  # It is compiled in already.


def _recompile(filename: str, module: str, spec: Spec) -> list[Place] | None:
    """The spec's places in a file that is loaded. None if the file has changed there."""
    if spec.function:
        with open(filename, "rb") as file:
            if f"def {spec.def_name}".encode() not in file.read():
                return []
    source = "".join(linecache.getlines(filename))
    try:
        with warnings_ignored():
            hooked, placed = _with_hooks(source, filename, module)
            plain = compile(source, filename, "exec", dont_inherit=True)
    except SyntaxError:
        return None
    places = [place for one, place in placed if one is spec]
    live = [place for place in places if loaded.put_in(hooked, plain, place.lineno)]
    for place in live:
        _set(filename, place, spec)
    return live if live or not places else None


class _Planter:
    """What the commands at a stop do to these breakpoints."""

    def add(self, text: str) -> list[Planted]:
        """Add one while the program runs, also to the functions that exist already."""
        if problem := problem_with(Part.PROBES):
            raise ValueError(problem)
        spec, before = Spec.parse(text), self.places()
        add(spec)
        files = [file for file in loaded.loaded_files() if spec.may_be_in(*file)]
        edited = [name for name, module in files if _recompile(name, module, spec) is None]
        planted = self.places(spec)
        if edited and not planted:
            _specs.remove(spec)
            raise ValueError(_EDITED.format(os.path.basename(edited[0])))
        if any(place not in before for place in planted):
            from jaxtui.jax_internals.cache_keys import retrace_from_now_on

            retrace_from_now_on()
        return planted

    def places(self, spec: Spec | None = None) -> list[Planted]:
        return [
            Planted(name, at.lineno, loaded.is_running(name, at.lineno), at.is_return, condition)
            for (name, at), setting in list(_settings.items())
            for condition in [setting.spec.condition]
            if spec in (None, setting.spec) and _is_set(name, at)
        ]

    def waiting(self) -> list[str]:
        return list(dict.fromkeys(spec.text for spec in _specs if not spec.found_in))

    def clear(self, filename: str, lineno: int, is_return: bool) -> None:
        if setting := _settings.get((filename, Place(lineno, is_return))):
            setting.is_cleared = True

    def forget(self, text: str) -> None:
        _specs[:] = [spec for spec in _specs if spec.found_in or spec.text != text]


PLANTER = _Planter()


def is_planted_in(frame: FrameType) -> bool:
    """Whether a hook has just run for the line that this frame is at."""
    code = frame.f_code
    return HOOK in code.co_consts and _is_set(code.co_filename, Place(frame.f_lineno, False))


def _is_set(filename: str, place: Place) -> bool:
    setting = _settings.get((filename, place))
    if setting is None or setting.is_cleared:
        return False
    return not (setting.spec.is_bare and setting.spec.is_in_own_code and is_library(filename))


def _reach(lineno: int, is_return: bool, *returned: Any) -> Any:
    frame, place = sys._getframe(1), Place(lineno, is_return)
    filename = frame.f_code.co_filename
    # The breakpoint may be in a function that making a stop calls, or that importing JAX does.
    is_busy = getattr(_this_thread, "is_busy", False) or _is_importing_jax()
    if _is_set(filename, place) and not is_busy:
        spec, _this_thread.is_busy = _settings[filename, place].spec, True
        spec.was_reached.set()
        try:
            if works(Part.PROBES):
                from jaxtui.capture.breakpoint import break_at

                shown = {"__return__": returned[0]} if returned else None
                break_at(frame, {"when": spec.condition}, False, shown, planted=place)
        finally:
            _this_thread.is_busy = False
    return returned[0] if returned else None


def _is_importing_jax() -> bool:
    return bool(getattr(getattr(sys.modules.get("jax"), "__spec__", None), "_initializing", False))


@functools.cache
def _start() -> None:
    setattr(builtins, HOOK, _reach)
    load = SourceFileLoader.get_code

    def get_code(self: SourceFileLoader, fullname: str) -> CodeType | None:
        code = load(self, fullname)
        wanted = [spec for spec in _specs if spec.may_be_in(self.path, fullname)]
        if code is None or not wanted:
            return code
        defined = {inner.co_name for inner in nested_code(code)}
        if not any(spec.lineno or spec.def_name in defined for spec in wanted):
            return code
        # Compiled here and not by the loader, which would save our hooks in the .pyc file.
        with warnings_ignored():
            rewritten, has_hooks = compile_file(self.get_data(self.path), self.path, fullname)
        return rewritten if has_hooks else code

    SourceFileLoader.get_code = get_code  # type: ignore[method-assign,assignment]
    atexit.register(_report_unused, os.getpid())


def _report_unused(process: int) -> None:
    in_force = [setting.spec for setting in _settings.values() if not setting.is_cleared]
    for spec in _specs if os.getpid() == process else ():
        if not spec.was_found:
            warn_once(f"the breakpoint `{spec.text}` names no code that the program loaded.")
        elif spec in in_force and not spec.was_reached:
            # A process that is not forked loads the program anew, with no hooks.
            is_spawning = any(name in sys.modules for name in _SPAWNERS)
            where = " in this process; a spawned worker has no breakpoints" * is_spawning
            warn_once(f"the breakpoint `{spec.text}` was never reached{where}.")
