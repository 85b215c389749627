"""Watches for bad integers on every call, and finds out whether one does harm.

The sentinel is a compiled program that computes only the integers in question. When it gives alarm,
the whole call is run with those integers put right and as they are. They do harm if that changes an
output, and are masked if it does not.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxtui.analyses.checks.mistake import Mistake, Reason
from jaxtui.analyses.checks.observing import compiled_quickly, steps_along
from jaxtui.jax_internals.arrays import is_key
from jaxtui.jax_internals.ir.nodes import Op, Program
from jaxtui.jax_internals.workbench import without_mesh
from jaxtui.replay.walker.staging import Listener, Route, stage_program
from jaxtui.replay.walker.stand_ins import send
from jaxtui.stops.arrays import Array
from jaxtui.stops.summary import Index

Choose = Callable[[Any, Any], Any]
"""From where the numbers are bad, and the numbers, to where they are to be put right."""
_REMEMBERED = 8
_MAX_ALARMS = 64


class Watch(Protocol):
    """One operation whose integers may be bad. Its first two methods are traced."""

    @property
    def op(self) -> Op: ...

    @property
    def reason(self) -> Reason: ...

    def bad(self, operands: Sequence[Any]) -> tuple[Any, Any]:
        """Where they are bad, and the numbers to tell the user of."""

    def put_right(self, operands: Sequence[Any], choose: Choose) -> Sequence[Any]:
        """The operation's results, had the chosen numbers been others."""

    def words(self, number: int, at: Index, count: int) -> tuple[str, str]:
        """What is wrong with the first of so many, and the usual fix."""


@dataclass
class _Line:
    """The watches of one line of the user's, in both passes and for all layers that share it."""

    harmless: list[int] = field(default_factory=list)
    resumes_at: float = 0
    """The number of the call from which on it is watched again."""


@dataclass(frozen=True)
class _Alarm:
    watch: Watch
    steps: tuple[int, ...]
    is_bad: Array
    numbers: Array


class Sentinel:
    """For the calls of one trace."""

    def __init__(self, program: Program, watches: Sequence[Watch], is_half: bool) -> None:
        """If it `is_half` of an eager `grad`, its arrays include unmasked ones for the other."""
        self._is_judged = np.array(
            [program.types[x].size == 1 or not is_half for x in program.outputs]
        )
        self._program = program
        self._watches = {watch.op: watch for watch in watches}
        keys = dict.fromkeys(map(_key_of, watches))
        self._positions = {key: position for position, key in enumerate(keys)}
        self._lines = [_Line() for _ in keys]
        self._alarms: defaultdict[int, list[_Alarm]] = defaultdict(list)
        self._outermost: list[Watch] = []
        """Outside loops and branches, extremes are results: a callback is slow to compile."""
        self._watching = jax.jit(functools.partial(self._watch, is_whole=False))
        self._fetching = compiled_quickly(functools.partial(self._watch, is_whole=True))
        self._trying = compiled_quickly(self._try)

    def examine(self, arguments: Sequence[Any], call: int) -> Iterator[Mistake]:
        is_on = np.array([line.resumes_at <= call for line in self._lines], bool)
        if not is_on.any():
            return
        # A line with no harmless numbers yet has its count at zero.
        known = [[*line.harmless, *[0] * _REMEMBERED][:_REMEMBERED] for line in self._lines]
        counts = np.array([len(line.harmless) for line in self._lines], np.int32)

        def alarms_of(compiled: Callable[..., Any]) -> dict[int, list[_Alarm]]:
            self._alarms.clear()
            returned = compiled(is_on, np.array(known).astype(np.int32), counts, *arguments)
            for watch, (low, high) in zip(self._outermost, np.asarray(returned), strict=False):
                if low <= high and is_on[at := self._positions[_key_of(watch)]]:
                    self._note(at, watch, np.empty(0), np.ones(2, bool), np.array([low, high]))
            return dict(self._alarms)

        as_it_is = functools.cache(lambda: self._steady_outputs(arguments))
        whole = functools.cache(lambda: alarms_of(self._fetching))
        for position, alarms in sorted(alarms_of(self._watching).items()):
            line, numbers = self._lines[position], _numbers_in(alarms)

            def does_harm(numbers: Sequence[int], position: int = position) -> bool:
                chosen = np.array([min(numbers), max(numbers)]).astype(np.int32)
                outputs = self._trying(np.int32(position), chosen, *arguments)
                before, is_steady = as_it_is()
                return bool((is_steady & ~np.asarray(_are_same(before, outputs))).any())

            if does_harm(numbers):
                line.resumes_at = np.inf
                alarms = whole()[position]
                yield _mistake(alarms, _one_of(_numbers_in(alarms), does_harm))
            elif len(line.harmless) + len(numbers) > _REMEMBERED:
                line.resumes_at = 2 * call + 2  # It is masked by design, and each look costs calls.
            else:
                line.harmless += numbers

    def _steady_outputs(self, arguments: Sequence[Any]) -> tuple[Any, Array]:
        """The outputs, and which of them to judge by. A GPU may add in another order."""
        one, other = (self._trying(np.int32(-1), np.zeros(2, np.int32), *arguments) for _ in "12")
        return one, np.asarray(_are_same(one, other)) & self._is_judged.astype(bool)

    def _watch(self, is_on: Any, known: Any, counts: Any, *arguments: Any, is_whole: bool) -> Any:
        """Unless it `is_whole`, an alarm has only the extremes, so that nothing is gathered."""
        extremes: dict[Watch, Any] = {}

        def apply(op: Op, operands: Sequence[Any], route: Route) -> Sequence[Any]:
            if (watch := self._watches.get(op)) and not op.site.is_backward:
                with without_mesh(keeps_manual_axes=True):
                    report(watch, *watch.bad(operands), route)
            return op.bind(operands)

        def report(watch: Watch, is_bad: Any, numbers: Any, route: Route) -> None:
            at, info = self._positions[_key_of(watch)], np.iinfo(np.int32)
            numbers, is_kept = _as_int32(numbers), np.arange(_REMEMBERED) < counts[at]
            is_bad &= ~((numbers[..., None] == known[at]) & is_kept).any(-1)
            if not is_whole:
                low, high = (jnp.where(is_bad, numbers, x) for x in (info.max, info.min))
                numbers = jnp.stack([low.min(initial=info.max), high.max(initial=info.min)])
                if not route.ops:
                    extremes[watch] = numbers
                    return
                is_bad = jnp.stack([is_bad.any()] * 2)
            note = functools.partial(self._note, at, watch)
            send(is_bad.any() & is_on[at], [steps_along(route), is_bad, numbers], note)

        stage_program(self._program, *arguments, route=Route(_Applying(apply)))
        self._outermost = list(extremes) or self._outermost
        with without_mesh():  # The last row is that of no alarm.
            return jnp.stack([*extremes.values(), np.array([1, 0], np.int32)])

    def _note(self, position: int, watch: Watch, steps: Any, is_bad: Any, numbers: Any) -> None:
        if len(alarms := self._alarms[position]) < _MAX_ALARMS:
            alarms.append(_Alarm(watch, tuple(steps.tolist()), np.array(is_bad), np.array(numbers)))

    def _try(self, position: Any, chosen: Any, *arguments: Any) -> list[Any]:
        """At this line, the bad numbers between the two that are `chosen` are put right."""

        def apply(op: Op, operands: Sequence[Any], route: Route) -> Sequence[Any]:
            if (watch := self._watches.get(op)) is None:
                return op.bind(operands)
            with without_mesh(keeps_manual_axes=True):
                is_due = position == self._positions[_key_of(watch)]
                return watch.put_right(operands, functools.partial(choose, is_due))

        def choose(is_due: Any, is_bad: Any, numbers: Any) -> Any:
            numbers = _as_int32(numbers)
            return is_bad & is_due & (chosen[0] <= numbers) & (numbers <= chosen[1])

        outputs = stage_program(self._program, *arguments, route=Route(_Applying(apply)))
        return [jax.random.key_data(x) if is_key(x) else x for x in outputs]


class _Applying(Listener):
    def __init__(self, apply: Callable[[Op, Sequence[Any], Route], Sequence[Any]]) -> None:
        self._apply = apply

    def apply(self, op: Op, values: Sequence[Any], route: Route) -> Sequence[Any]:
        return self._apply(op, values, route)


def _key_of(watch: Watch) -> object:
    return watch.reason, watch.op.site.line


def _numbers_in(alarms: Sequence[_Alarm]) -> list[int]:
    return sorted({number for x in alarms for number in x.numbers[x.is_bad].tolist()})


def _one_of(numbers: Sequence[int], does_harm: Callable[[Sequence[int]], bool]) -> int:
    """Padding that is masked may stand beside the number that is not."""
    while len(numbers) > 1:
        half = len(numbers) // 2
        numbers = numbers[half:] if does_harm(numbers[half:]) else numbers[:half]
    return numbers[0]


def _mistake(alarms: Sequence[_Alarm], number: int) -> Mistake:
    alarm = min((x for x in alarms if number in x.numbers[x.is_bad]), key=lambda x: x.steps)
    at = np.argwhere(np.atleast_1d(alarm.is_bad & (alarm.numbers == number)))[0]
    index = tuple(at.tolist())[: alarm.is_bad.ndim]
    words = alarm.watch.words(number, index, int(alarm.is_bad.sum()))
    return Mistake(alarm.watch.reason, alarm.watch.op, *words, alarm.steps)


def _as_int32(numbers: Any) -> Any:
    info = np.iinfo(np.int32)
    return (numbers.clip(info.min, info.max) if numbers.dtype == np.int64 else numbers).astype("i4")


@compiled_quickly
def _are_same(ones: Sequence[Any], others: Sequence[Any]) -> Any:
    pairs = zip(ones, others, strict=True)
    return jnp.array([((a == b) | ((a != a) & (b != b))).all() for a, b in pairs], bool)
