"""The values of one run of a program, for a search that goes through it backwards."""

import bisect
from collections.abc import Sequence
from typing import Any

from jaxtui.jax_internals.programs import Program
from jaxtui.replay.evaluate import run_op
from jaxtui.replay.machines import Machine

SEGMENT_BYTES = 1 << 29


class Tape:
    """It holds one segment of the run, and for the others only what was alive at their start."""

    def __init__(self, program: Program, arguments: Sequence[Any], machine: Machine) -> None:
        self.program, self._machine = program, machine
        values = {slot: machine.spread(constant) for slot, constant in program.constants.items()}
        values.update(zip(program.inputs, arguments, strict=True))
        self._starts, self._alive = [0], [dict(values)]
        held = 0
        for position in range(len(program.ops)):
            if held > SEGMENT_BYTES:
                values = {
                    s: x for s, x in values.items() if program.last_uses.get(s, 0) >= position
                }
                self._starts.append(position)
                self._alive.append(dict(values))
                held = 0
            held += self._run(position, values)
        self.outputs = [values[slot] for slot in program.outputs]
        self._segment, self._values = len(self._starts) - 1, values

    def around(self, position: int) -> tuple[list[Any], list[Any]]:
        """The operands and the results of an operation."""
        segment = bisect.bisect_right(self._starts, position) - 1
        if segment != self._segment:
            self._segment, self._values = segment, dict(self._alive[segment])
            end = [*self._starts, len(self.program.ops)][segment + 1]
            for earlier in range(self._starts[segment], end):
                self._run(earlier, self._values)
        op = self.program.ops[position]
        return [self._values[s] for s in op.inputs], [self._values[s] for s in op.outputs]

    def _run(self, position: int, values: dict[int, Any]) -> int:
        op = self.program.ops[position]
        results = run_op(op, [values[slot] for slot in op.inputs], self._machine)
        values.update(zip(op.outputs, results, strict=True))
        return sum(result.size * getattr(result.dtype, "itemsize", 8) for result in results)
