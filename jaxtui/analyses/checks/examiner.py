"""Puts the calls of one trace to all the checks, each as often as it needs."""

from collections.abc import Iterator, Sequence
from typing import Any

from jaxtui.analyses.checks.broadcasts import accidental_broadcasts
from jaxtui.analyses.checks.cuts import cut_gradients
from jaxtui.analyses.checks.flow import live_ops, placed_ops
from jaxtui.analyses.checks.indices import index_watches
from jaxtui.analyses.checks.keys import KeyCheck, KeyHistory
from jaxtui.analyses.checks.mistake import Mistake
from jaxtui.analyses.checks.overflow import overflow_watches
from jaxtui.analyses.checks.ranges import Ranges
from jaxtui.analyses.checks.rules import wrong_rules
from jaxtui.analyses.checks.sentinel import Sentinel
from jaxtui.analyses.checks.updates import UpdateCheck
from jaxtui.jax_internals.ir.passes import is_in_eager_forward_pass
from jaxtui.replay.call import Replayable

KEY_CALLS = 3


class Examiner:
    """It holds the program, and none of a call's arrays."""

    def __init__(self, call: Replayable) -> None:
        self.program = program = call.program
        self._ops, self._live = list(placed_ops(program)), live_ops(program)
        ranges, live = Ranges(program), [x for x in self._ops if x.op in self._live]
        watches = [*index_watches(self._ops, program, ranges), *overflow_watches(live, ranges)]
        self.sentinel = Sentinel(program, watches, is_in_eager_forward_pass())
        self.keys = KeyCheck(program, self._ops, self._live)
        self.updates = UpdateCheck(program)
        self._key_history, self._calls = KeyHistory(), 0

    def examine(self, call: Replayable) -> Iterator[Mistake]:
        number, arguments = self._calls, call.arguments
        self._calls += 1
        if not number:
            yield from self.examine_structure(arguments)
        if number < KEY_CALLS:
            yield from self.keys.examine(arguments, self._key_history)
        yield from self.sentinel.examine(arguments, number)
        yield from self.updates.examine(call, number)

    def examine_structure(self, arguments: Sequence[Any]) -> Iterator[Mistake]:
        """What one call tells for all."""
        yield from accidental_broadcasts(self._ops, self._live)
        yield from cut_gradients(self._ops)
        yield from wrong_rules(self.program, self._ops, self._live, arguments)
