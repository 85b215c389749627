"""Keeps a second trace from showing: it has printed, logged and drawn its numbers once already.

The program's other threads go on meanwhile, and nothing here may reach them.
"""

import contextlib
import copy
import gc
import logging
import random
import sys
import threading
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np

from jaxtui.base.objects import own_attributes
from jaxtui.base.one_thread import replaced, warnings_ignored
from jaxtui.base.threads import HELPER_NAME
from jaxtui.stops.source import is_library

_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)


@contextlib.contextmanager
def unnoticed() -> Iterator[None]:
    modules = _own_modules()
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings_ignored())
        stack.enter_context(replaced(logging.Logger, "callHandlers", lambda logger, record: None))
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError):  # There is none, or it takes no attributes.
                stack.enter_context(replaced(stream, "write", len))
        if _is_alone():
            stack.enter_context(_draws_undone(modules))
            stack.enter_context(_rarely_collecting())
        for module, name, function in _private_draws(modules):
            stack.enter_context(replaced(module, name, function))
        yield


def _own_modules() -> list[ModuleType]:
    files = ((m, own_attributes(m).get("__file__")) for m in list(sys.modules.values()))
    own = [module for module, file in files if type(file) is str and not is_library(file)]
    return [*own, sys.modules["__main__"]]


def _shared_generators() -> dict[ModuleType, Any]:
    """What is behind the functions of these two modules."""
    return {random: random._inst, np.random: np.random.mtrand._rand}


def _private_draws(modules: list[ModuleType]) -> list[tuple[ModuleType, str, Any]]:
    """Each name of a function that draws from a global generator, and the same on a copy of it."""
    private = {}
    for module, generator in _shared_generators().items():
        twin = copy.deepcopy(generator)
        for name in module.__all__:
            if hasattr(twin, name) and hasattr(module, name):
                private[id(getattr(module, name))] = getattr(twin, name)
    return [
        (module, name, private[id(value)])
        for module in (*_shared_generators(), *modules)
        for name, value in list(own_attributes(module).items())
        if id(value) in private
    ]


@contextlib.contextmanager
def _draws_undone(modules: list[ModuleType]) -> Iterator[None]:
    """For the draws that go to a generator by another way. Only this thread can have made them."""
    named = [value for module in modules for value in own_attributes(module).values()]
    found = [x for x in [*_shared_generators().values(), *named] if type(x) in _GENERATORS]
    holders: list[Any] = [x.bit_generator if type(x) is np.random.Generator else x for x in found]
    states = [(holder, holder.__getstate__()) for holder in holders]
    try:
        yield
    finally:
        for holder, state in states if _is_alone() else ():
            holder.__setstate__(state)


@contextlib.contextmanager
def _rarely_collecting() -> Iterator[None]:
    """Nearly all that a trace allocates stays, and looking through it takes a tenth of the time."""
    thresholds = gc.get_threshold()
    gc.set_threshold(thresholds[0] and max(thresholds[0], 200_000))
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def _is_alone() -> bool:
    """XLA's threads are listed too, as dummies, once they have called back."""
    return all(
        thread is threading.current_thread()
        or thread.name == HELPER_NAME
        or isinstance(thread, threading._DummyThread)
        for thread in threading.enumerate()
    )
