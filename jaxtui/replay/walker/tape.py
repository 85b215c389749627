"""The values of one run of a program, for a search that goes through it backwards."""

import bisect
from collections.abc import Sequence
from typing import Any

from jaxtui.jax_internals.ir.nodes import Program
from jaxtui.replay.walker.forward import run_op
from jaxtui.replay.walker.machines import Machine

SEGMENT_BYTES = 1 << 29


class Tape:
    """It runs only as far as it is asked to. Of earlier segments it holds what was alive at their
    start, and computes the rest again."""

    def __init__(self, program: Program, arguments: Sequence[Any], machine: Machine) -> None:
        self.program, self._machine = program, machine
        self._front = {slot: machine.spread(value) for slot, value in program.constants.items()}
        self._front.update(zip(program.inputs, arguments, strict=True))
        self._done = self._front_bytes = 0
        self._starts, self._alive = [0], [dict(self._front)]
        self._revisited: tuple[int, dict[int, Any]] = -1, {}

    def output(self, number: int) -> Any:
        return self.value(self.program.outputs[number])

    def value(self, slot: int) -> Any:
        if (op := self.program.producer(slot)) is None:
            return self._alive[0][slot]
        while self._done <= op.position:
            self._advance()
        return self._front[slot] if slot in self._front else self._values_at(op.position)[slot]

    def hand_over(self) -> dict[int, Any]:
        """Give up the values that it holds, by slot, so that another run need not compute them."""
        values, self._front, self._alive, self._revisited = self._front, {}, [], (-1, {})
        return values

    def _advance(self) -> None:
        if self._front_bytes > SEGMENT_BYTES:
            uses = self.program.last_uses
            self._front = {s: x for s, x in self._front.items() if uses.get(s, -1) >= self._done}
            self._starts.append(self._done)
            self._alive.append(dict(self._front))
            self._front_bytes = 0
        self._front_bytes += self._run(self._done, self._front)
        self._done += 1

    def _values_at(self, position: int) -> dict[int, Any]:
        segment = bisect.bisect_right(self._starts, position) - 1
        if self._revisited[0] != segment:
            self._revisited = segment, dict(self._alive[segment])
            for earlier in range(self._starts[segment], self._starts[segment + 1]):
                self._run(earlier, self._revisited[1])
        return self._revisited[1]

    def _run(self, position: int, values: dict[int, Any]) -> int:
        op = self.program.ops[position]
        results = run_op(op, [values[slot] for slot in op.inputs], self._machine)
        values.update(zip(op.outputs, results, strict=True))
        return sum(result.size * getattr(result.dtype, "itemsize", 8) for result in results)
