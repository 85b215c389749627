"""Holds what a call's `io_callback`s returned, so that a replay need not call them again."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

_Entry = tuple[list[Any], list[Any]]


class IoAnswers:
    """Those of one call, by callback."""

    def __init__(self) -> None:
        self._entries: defaultdict[object, list[_Entry]] = defaultdict(list)

    def can_repeat(self, callback: Any) -> bool:
        seen: dict[bytes, bytes] = {}
        return all(
            seen.setdefault(_bytes(arguments), _bytes(results)) == _bytes(results)
            for arguments, results in self._entries[_key(callback)]
        )

    def repeat(self, callback: Any, avals: Sequence[Any], arguments: Sequence[Any]) -> list[Any]:
        """A replay rounds differently, so the call with the closest arguments is the one."""
        shapes = [aval.shape for aval in avals]
        entries = [e for e in self._entries[_key(callback)] if [x.shape for x in e[1]] == shapes]

        def answer(*given: Any) -> list[Any]:
            if not entries:  # It is in a branch that the call did not take.
                return [np.zeros(aval.shape, aval.dtype) for aval in avals]
            return min(entries, key=lambda entry: _distance(entry[0], given))[1]

        types = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]
        return list(jax.pure_callback(answer, types, *arguments))

    def note(self, callback: Any, arguments: Sequence[Any], results: Sequence[Any]) -> None:
        self._entries[_key(callback)].append(
            ([np.array(x) for x in arguments], [np.array(x) for x in results])
        )


def _key(callback: Any) -> object:
    """The same for the closures that two traces make from one piece of code."""
    function = getattr(callback, "callback_func", callback)
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__code__", type(function))


def _bytes(arrays: Sequence[Any]) -> bytes:
    return b"".join(repr(array.shape).encode() + array.tobytes() for array in arrays)


def _distance(noted: Sequence[Any], given: Sequence[Any]) -> float:
    if [np.shape(x) for x in noted] != [np.shape(x) for x in given]:
        return np.inf
    with np.errstate(all="ignore"):
        plain = [
            [np.nan_to_num(np.asarray(x, complex), nan=1e30) for x in xs] for xs in (noted, given)
        ]
        return float(sum(np.abs(a - b).sum() for a, b in zip(*plain, strict=True)))
