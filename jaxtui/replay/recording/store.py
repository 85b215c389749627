"""Holds a recording's arrays on the host, each once, within a bound."""

import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxtui.base.settings import size_setting
from jaxtui.inspection.numerics import stats
from jaxtui.jax_internals import arrays
from jaxtui.replay.walker.machines import Machine
from jaxtui.stops.summary import Summary

VARIABLE = "JAXTUI_MAX_RECORDING"
_ALWAYS_KEPT_BYTES = 256


class StoredArray:
    """An array of a recording, or only its statistics once the bound has pushed it out."""

    def __init__(self, contents: Any) -> None:
        self.contents: Any = contents
        """None once it is dropped."""
        self.shape: tuple[int, ...] = contents.shape
        self.summary: Summary | None = None

    def drop(self) -> None:
        self.summary, self.contents = stats.summarize(self.contents), None

    @property
    def is_troubled(self) -> bool:
        if self.summary is None and not arrays.is_key(self.contents):
            self.summary = stats.count_trouble(np.asarray(self.contents))
        return self.summary is not None and self.summary.is_troubled


class ArrayStore:
    """What lies around the place that is asked for stays, and the rest keeps statistics."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        self._limit = size_setting(VARIABLE, "1GiB")
        self._arguments = {id(array): array for array in arguments}
        self._known: dict[int, tuple[Any, StoredArray]] = {}
        self._before: deque[StoredArray] = deque()
        self._bytes_before = self._bytes_after = 0
        self.is_past_the_place = False

    def keep(self, value: Any, machine: Machine) -> StoredArray:
        held, stored = self._known.get(id(value), (None, None))
        if stored and held and held() is value:
            return stored
        if arrays.is_key(value):
            return StoredArray(value if machine.device is None else value[machine.device])
        if id(value) in self._arguments:  # The call keeps them anyway.
            stored = StoredArray(value)
        else:
            contents = machine.local(value)
            stored = StoredArray(contents if machine.device is None else contents.copy())
            self._make_room(stored)
        if not isinstance(value, np.generic):
            key, known = id(value), self._known
            known[key] = weakref.ref(value, lambda _: known.pop(key, None)), stored
        return stored

    def _make_room(self, stored: StoredArray) -> None:
        size = stored.contents.nbytes
        if size <= _ALWAYS_KEPT_BYTES:
            return
        spared = self._limit // 2 if self.is_past_the_place else 0
        while size <= self._limit and self._bytes_before > spared and not self._fits(size):
            oldest = self._before.popleft()
            self._bytes_before -= oldest.contents.nbytes
            oldest.drop()
        if not self._fits(size):
            stored.drop()
        elif self.is_past_the_place:
            self._bytes_after += size
        else:
            self._bytes_before += size
            self._before.append(stored)

    def _fits(self, size: int) -> bool:
        return self._bytes_before + self._bytes_after + size <= self._limit
