"""Replays a marked program, and notes what each line held."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxtui.capture import notices
from jaxtui.jax_internals.lanes import Batch
from jaxtui.jax_internals.programs import PROBE, Op, Program
from jaxtui.replay import progress
from jaxtui.replay.lines.firings import probe_keys, steps_that_fire
from jaxtui.replay.lines.marks import Gate, Keep, Line, invocation_of, module_of, path_of, tags_of
from jaxtui.replay.lines.recording import Entry, Recording
from jaxtui.replay.lines.snapshots import Bound, Cell, Snapshot
from jaxtui.replay.lines.store import Store
from jaxtui.replay.running.evaluate import Loop, branch_of, cost, is_loop, run, run_op
from jaxtui.replay.running.machines import Machine, Shards
from jaxtui.replay.running.staging import has_lanes, interpret
from jaxtui.values.arrays import Array
from jaxtui.values.stop import Device, Moment

LOOP_BUDGET = 20_000
"""How many operations of a loop are recorded. The rest of its iterations run compiled."""
_MIN_ITERATIONS = 4


@dataclass(frozen=True)
class Focus:
    """What must be in the recording: a line in some iteration, or a breakpoint's nth firing."""

    tag: str = ""
    iterations: tuple[int, ...] = ()
    probe: object = None
    firing: int = 0
    device: int = 0


def record(
    program: Program, arguments: Sequence[Any], focus: Focus, known: dict[int, Any] | None = None
) -> Recording:
    """`known` has the values of slots that are computed already. It is emptied on the way."""
    # At a NaN the user is waiting for an answer, and has not asked to step.
    budget = LOOP_BUDGET // 10 if focus.tag else LOOP_BUDGET
    progress.stage("recording its lines", min(cost(program), len(program.ops) + budget))
    recorder = _Recorder(program, arguments, focus)
    recorder.run(program, arguments, Machine(), (), budget, known)
    return Recording(recorder.entries, recorder.firings)


def device_of(machine: Machine) -> Device:
    if not isinstance(machine, Shards):
        return Device("")
    if machine.hardware is None:
        return Device(f"device {machine.device}", machine.device)
    return notices.named(machine.hardware)


class _Recorder:
    def __init__(self, program: Program, arguments: Sequence[Any], focus: Focus) -> None:
        self.entries: list[Entry] = []
        self.firings: defaultdict[object, list[tuple[int, bool]]] = defaultdict(list)
        self._focus, self._keys = focus, probe_keys(program)
        self._store = Store(arguments)
        self._store.is_past_the_place = not (focus.tag or focus.probe)
        self._cells: dict[int, Cell] = {}
        self._latest: dict[str, Snapshot] = {}
        self._snapshots: dict[tuple[str, tuple[int, ...]], Snapshot] = {}
        self._calls = itertools.count()
        self._gates: dict[str, Array] = {}
        self._unfinished: list[Array] = []
        self._gap = ""

    def run(
        self,
        program: Program,
        arguments: Sequence[Any],
        machine: Machine,
        iterations: tuple[int, ...],
        budget: int,
        known: dict[int, Any] | None = None,
    ) -> list[Any]:
        def results_of(op: Op, values: Sequence[Any]) -> Sequence[Any]:
            if known and all(slot in known for slot in op.outputs):
                return [known.pop(slot) for slot in op.outputs]
            return run_op(op, values, machine)

        def apply(op: Op, values: Sequence[Any]) -> Sequence[Any]:
            if op.name == PROBE:
                self._on_probe(op, values, machine, iterations)
                return ()
            if not any(inner.name == PROBE for body in op.bodies for inner in body.all_ops()):
                return results_of(op, values)
            if is_loop(op):
                self._loop(Loop(op, values, machine), iterations, budget)
            elif op.name == "cond":
                branch = branch_of(op, values, machine)
                results = self.run(branch, values[1:], machine, iterations, budget)
                if machine.device is None:
                    return results
            elif machine.device is None:
                shards = Shards(op)
                shards = shards.on(min(self._focus.device, shards.count - 1))
                blocks = shards.enter(values)
                return shards.leave(self.run(op.bodies[0], blocks, shards, iterations, budget))
            return results_of(op, values)

        return interpret(program, arguments, apply, machine.spread)

    def _loop(self, loop: Loop, iterations: tuple[int, ...], budget: int) -> None:
        length, machine = loop.length, loop.machine
        width = min(length, max(_MIN_ITERATIONS, budget // max(cost(loop.body), 1)))
        fired = steps_that_fire(loop, self._keys, self._focus.device) if width < length else {}
        start = max(
            min(self._step_in_focus(loop, fired, iterations) - width // 2, length - width), 0
        )
        self._skip(loop, range(start), fired)
        carry = loop.carry_before(start)
        for step in range(start, start + width):
            inside = (*iterations, *(() if loop.op.site.builtins else (loop.iteration(step),)))
            inputs = loop.inputs(step, carry)
            if not has_lanes(loop.op):
                carry = self.run(loop.body, inputs, machine, inside, budget // width)[: len(carry)]
                continue
            (goes_on,) = run(loop.op.bodies[1], [*loop.tested, *carry], machine)
            self._unfinished.append(machine.local(goes_on))
            self.run(loop.body, inputs, machine, inside, budget // width)
            self._unfinished.pop()
            carry = loop.carry_before(step + 1, step, carry)
        self._skip(loop, range(start + width, length), fired)

    def _step_in_focus(
        self, loop: Loop, fired: dict[object, list[int]], iterations: tuple[int, ...]
    ) -> int:
        focus = self._focus
        due = focus.firing - len(self.firings[focus.probe])
        if 0 <= due < len(fired.get(focus.probe, ())):
            return fired[focus.probe][due]
        probes = (op.params["probe"] for op in loop.body.all_ops() if op.name == PROBE)
        is_around = any(isinstance(probe, Line) and probe.tag == focus.tag for probe in probes)
        if is_around and len(iterations) < len(focus.iterations):
            return int(loop.iteration(focus.iterations[len(iterations)]))
        return 0

    def _skip(self, loop: Loop, steps: range, fired: dict[object, list[int]]) -> None:
        if steps:
            first, last = sorted(loop.iteration(step) for step in (steps[0], steps[-1]))
            self._gap = f"Iterations {first:,} to {last:,} ran compiled, and are not recorded."
        for key, fired_at in fired.items():
            self.firings[key] += [(len(self.entries), False) for s in fired_at if s in steps]

    def _on_probe(
        self, op: Op, values: Sequence[Any], machine: Machine, iterations: tuple[int, ...]
    ) -> None:
        probe, batch = op.params["probe"], op.params["batch"]
        if isinstance(probe, Keep):
            for slot, value, mapped in zip(probe.slots, values[1:], batch.mapped[1:], strict=True):
                stored, old = self._store.keep(value, machine), self._cells.get(slot)
                if old is None or old.stored is not stored:
                    self._cells[slot] = Cell(stored, batch.sizes, mapped)
        elif isinstance(probe, Gate):
            self._gates[probe.scope] = machine.local(values[1]).reshape(*batch.lane_shape(1), -1)
        elif isinstance(probe, Line):
            self._on_line(op, probe, batch, machine, iterations)
        elif probe in self._keys and np.any(machine.local(values[0])):
            firings = self.firings[self._keys[probe]]
            is_focus = (self._keys[probe], len(firings)) == (self._focus.probe, self._focus.firing)
            self._store.is_past_the_place |= is_focus
            firings.append((self._position_of(op), True))

    def _position_of(self, op: Op) -> int:
        """A line that calls a function has that function's lines after it."""
        tag = tags_of(op.site)[-1:]
        positions = reversed(range(len(self.entries)))
        found = (p for p in positions if (self.entries[p].snapshots[-1].line.tag,) == tag)
        return next(found, max(len(self.entries) - 1, 0))

    def _on_line(
        self, op: Op, line: Line, batch: Batch, machine: Machine, iterations: tuple[int, ...]
    ) -> None:
        lanes = self._lanes_at(op, batch.sizes)
        if lanes == ():
            return
        before = None if line.is_first else self._latest.get(invocation_of(line.tag))
        variables, changed, troubled = {}, [], []
        for name, variable in line.variables.items():
            bound = Bound(variable, tuple(map(self._cells.get, variable.slots)))
            old = before.variables.get(name) if before else None
            if old and (old.variable, old.cells) == (variable, bound.cells):
                bound = old
            else:
                changed.append(name)
                if any(cell and cell.stored.is_troubled for cell in bound.cells):
                    troubled.append(name)
            variables[name] = bound
        snapshot = Snapshot(line, variables, before.call if before else next(self._calls))
        self._latest[invocation_of(line.tag)] = self._snapshots[line.tag, iterations] = snapshot
        tags = tuple(tag for tag in tags_of(op.site) if tag != line.tag)
        callers = tuple(filter(None, (self._snapshot_at(tag, iterations) for tag in tags)))
        frame = line.frame
        moment = Moment(
            frame.filename, frame.lineno, len(callers) + 1, snapshot.call, line.is_return,
            frame.library, tuple(changed), tuple(troubled), batch=batch.sizes, lanes=lanes,
        )  # fmt: skip
        said = (self._gap,) if self._gap else ()
        self.entries.append(
            Entry(
                moment, (*callers, snapshot), iterations, device_of(machine),
                module_of(op.site), op.site.is_backward, said, path_of(op.site),
            )
        )  # fmt: skip
        self._gap = ""
        self._store.is_past_the_place |= (line.tag, iterations) == (
            self._focus.tag,
            self._focus.iterations,
        )

    def _lanes_at(self, op: Op, sizes: tuple[int, ...]) -> tuple[int, ...] | None:
        """Under `vmap`, JAX runs each branch and each iteration for all lanes."""
        masks = [self._gates[s] for s in op.site.scopes if s in self._gates] + self._unfinished
        is_active = np.ones(sizes, bool)
        for mask in masks:
            with contextlib.suppress(ValueError):  # A loop's mask may lack an outer `vmap`.
                is_active &= mask.reshape(mask.shape + (1,) * (len(sizes) - mask.ndim))
        return None if is_active.all() else tuple(np.flatnonzero(is_active).tolist())

    def _snapshot_at(self, tag: str, iterations: tuple[int, ...]) -> Snapshot | None:
        """A rule of the backward pass has its callers in the forward pass of the same iteration."""
        keys = ((tag, iterations[:depth]) for depth in reversed(range(len(iterations) + 1)))
        return next(filter(None, map(self._snapshots.get, keys)), None)
