"""Writes down what the marks of a replayed program see: the lines of a recording."""

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxtui.capture import notices
from jaxtui.jax_internals.lanes import Batch
from jaxtui.jax_internals.programs import Address, Op
from jaxtui.replay.lines.drift import Computation
from jaxtui.replay.lines.marks import Gate, Keep, Line, invocation_of, module_of, path_of, tags_of
from jaxtui.replay.lines.recording import Entry
from jaxtui.replay.lines.snapshots import Bound, Cell, Snapshot
from jaxtui.replay.lines.store import Store
from jaxtui.replay.running.evaluate import Loop
from jaxtui.replay.running.machines import Machine, Shards
from jaxtui.values.arrays import Array
from jaxtui.values.stop import Device, Moment


@dataclass(frozen=True)
class Whereabouts:
    """One run of a body."""

    machine: Machine
    address: Address = ()
    iterations: tuple[int, ...] = ()
    """Those of the user's loops, as a header gives them."""
    masks: tuple[Array, ...] = ()
    """For each batched `while_loop` around it, the lanes that have not finished."""
    choice: Computation | None = None
    """What has chosen the branches that lead here."""

    def inside(self, op: Op, which: int) -> "Whereabouts":
        return replace(self, address=(*self.address, op.position, which))

    def in_step(self, loop: Loop, step: int) -> "Whereabouts":
        own = () if loop.op.site.builtins else (loop.iteration(step),)
        return replace(self.inside(loop.op, step), iterations=(*self.iterations, *own))


def device_of(machine: Machine) -> Device:
    if not isinstance(machine, Shards):
        return Device("")
    if machine.hardware is None:
        return Device(f"device {machine.device}", machine.device)
    return notices.named(machine.hardware)


class Scribe:
    def __init__(self, arguments: Sequence[Any], stops: set[Address], focus: object) -> None:
        """`focus` is the address of a stop, or a line's tag with its iterations, or None."""
        self.entries: list[Entry] = []
        self.stops: dict[Address, tuple[int, bool]] = {}
        self._due, self._focus = stops, focus
        self._store = Store(arguments)
        self._store.is_past_the_place = focus is None
        self._cells: dict[int, Cell] = {}
        self._latest: dict[str, Snapshot] = {}
        self._snapshots: dict[tuple[str, tuple[int, ...]], Snapshot] = {}
        self._calls = itertools.count()
        self._gates: dict[str, Array] = {}
        self._gap = ""

    def on_gap(self, loop: Loop, address: Address, steps: range) -> None:
        """These steps of the loop at this address are not recorded."""
        if not steps:
            return
        first, last = sorted(loop.iteration(step) for step in (steps[0], steps[-1]))
        self._gap = f"Iterations {first:,} to {last:,} ran compiled, and are not recorded."
        for stop in self._due:
            if stop[: len(address)] == address and stop[len(address)] in steps:
                self.stops[stop] = len(self.entries), False

    def on_probe(
        self, op: Op, values: Sequence[tuple[Any, Computation | None]], where: Whereabouts
    ) -> None:
        probe, batch, machine = op.params["probe"], op.params["batch"], where.machine
        if isinstance(probe, Keep):
            kept = zip(probe.slots, values[1:], batch.mapped[1:], strict=True)
            for slot, (array, computation), mapped in kept:
                stored, old = self._store.keep(array, machine), self._cells.get(slot)
                if old is None or old.stored is not stored:
                    self._cells[slot] = Cell(stored, batch.sizes, mapped, computation)
        elif isinstance(probe, Gate):
            self._gates[probe.scope] = machine.local(values[1][0]).reshape(*batch.lane_shape(1), -1)
        elif isinstance(probe, Line):
            self._on_line(op, probe, batch, where)
        elif (address := (*where.address, op.position)) in self._due:
            self._store.is_past_the_place |= address == self._focus
            self.stops[address] = self._position_of(op), True

    def _position_of(self, op: Op) -> int:
        """A line that calls a function has that function's lines after it."""
        tag = tags_of(op.site)[-1:]
        positions = reversed(range(len(self.entries)))
        found = (p for p in positions if (self.entries[p].snapshots[-1].line.tag,) == tag)
        return next(found, max(len(self.entries) - 1, 0))

    def _on_line(self, op: Op, line: Line, batch: Batch, where: Whereabouts) -> None:
        lanes, iterations = self._lanes_at(op, batch.sizes, where), where.iterations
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
                moment, (*callers, snapshot), iterations, device_of(where.machine),
                module_of(op.site), op.site.is_backward, said, path_of(op.site), where.choice,
            )
        )  # fmt: skip
        self._gap = ""
        self._store.is_past_the_place |= (line.tag, iterations) == self._focus

    def _lanes_at(
        self, op: Op, sizes: tuple[int, ...], where: Whereabouts
    ) -> tuple[int, ...] | None:
        """Under `vmap`, JAX runs each branch and each iteration for all lanes."""
        is_active = np.ones(sizes, bool)
        for mask in (*(self._gates[s] for s in op.site.scopes if s in self._gates), *where.masks):
            with contextlib.suppress(ValueError):  # A loop's mask may lack an outer `vmap`.
                is_active &= mask.reshape(mask.shape + (1,) * (len(sizes) - mask.ndim))
        return None if is_active.all() else tuple(np.flatnonzero(is_active).tolist())

    def _snapshot_at(self, tag: str, iterations: tuple[int, ...]) -> Snapshot | None:
        """A rule of the backward pass has its callers in the forward pass of the same iteration."""
        keys = ((tag, iterations[:depth]) for depth in reversed(range(len(iterations) + 1)))
        return next(filter(None, map(self._snapshots.get, keys)), None)
