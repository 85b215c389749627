"""Explains one element: the way to it, and what it would be without the input at the way's end."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxtui.base import progress
from jaxtui.base.text import number
from jaxtui.engine.errors import CommandError
from jaxtui.jax_internals.ir.nodes import Cond, Loop, ShardMap, Unreplayable
from jaxtui.jax_internals.transfers import on_host
from jaxtui.replay.attempt import replaying
from jaxtui.replay.attribution.dominance import Dominance, Waypoint, greatest, typical
from jaxtui.replay.attribution.naming import part_named
from jaxtui.replay.call import Replayable
from jaxtui.replay.recording.marks import tags_of
from jaxtui.replay.recording.recording import Recording
from jaxtui.replay.recording.snapshots import Cell, Lane
from jaxtui.replay.walker.backward import follow
from jaxtui.replay.walker.floats import is_float
from jaxtui.replay.walker.machines import Machine, Shards
from jaxtui.replay.walker.scene import Scene
from jaxtui.stops.stop import Explanation, Stop, Timeline
from jaxtui.stops.summary import Index, unravel

_MOST_SOURCES = 3
_LEAST_SHARE = 0.2


@dataclass(frozen=True)
class _Source:
    """An element of an argument, and the value without it and those before it."""

    name: str
    value: float
    replaced_by: float
    share: float
    outcome: float


def with_explanations(timeline: Timeline, recording: Recording, call: Replayable) -> Timeline:
    def explain(stop: Stop, frame: int, expression: str) -> Explanation:
        assert stop.timeline is not None
        entry = recording.entries[stop.timeline.position]
        if not 0 <= (depth := frame - stop.top) < len(entry.snapshots):
            raise CommandError("This frame is outside the recording. Go to one inside it.")
        sizes = entry.moment.batch
        lane = Lane(sizes, None if stop.lane is None else unravel(stop.lane, sizes))
        cell, positions = part_named(expression, entry.snapshots[-1 - depth], lane)
        with progress.shown(f"why {expression}"), replaying() as attempt:
            return _Question(call, recording, cell, stop.device.number or 0).answer(
                expression, positions
            )
        raise CommandError(f"`{expression}` cannot be explained: {attempt.reason}.")

    return replace(timeline, explain=explain)


class _Question:
    def __init__(self, call: Replayable, recording: Recording, cell: Cell, device: int) -> None:
        self._call, self._recording, self._cell, self._device = call, recording, cell, device

    def answer(self, expression: str, positions: Any) -> Explanation:
        scene = self._scene(self._call.arguments)
        if not is_float(scene.program.types[self._cell.slot]):
            raise Unreplayable("it is no float; `origin` goes to the line that made it")
        array = scene.local(self._cell.slot)
        within = greatest(array.reshape(-1)[positions])
        index = unravel(int(positions[within]), array.shape)
        if not np.isfinite(value := float(array[index])):
            raise Unreplayable("it is not finite; `nonfinite` goes to the first such value")
        self._check_against_recording(value, index)
        subject = f"{expression}{list(within)}, its greatest element," if within else expression
        sources, links = self._sources(scene, index, value)
        made = f", made at {_place(links[0])}" if links else ""
        summary = [f"{subject} is {number(value, 4)}{made}.", *_verdicts(sources)]
        strong = [source for source in sources if source.share >= _LEAST_SHARE]
        rows = [(f"{x.name} = {number(x.value, 4)}", None) for x in strong[:1]]
        return Explanation(summary, [*rows, *self._rows(links if strong else links[:1])])

    def _check_against_recording(self, value: float, index: Index) -> None:
        if (contents := self._cell.stored.contents) is not None:
            recorded = float(on_host(contents)[index])
            if not np.isclose(value, recorded, rtol=0.02, atol=0):
                raise Unreplayable(f"its replay gives {number(value, 4)}, and has drifted")

    def _sources(
        self, scene: Scene, index: Index, value: float
    ) -> tuple[list[_Source], list[Waypoint]]:
        """Each is put at its array's median, and the search starts again for what is left."""
        arguments, left, sources = list(self._call.arguments), value, list[_Source]()
        first: list[Waypoint] | None = None
        while len(sources) < _MOST_SOURCES and value and abs(left) >= _LEAST_SHARE * abs(value):
            end = follow(scene, self._cell.slot, index, dominance := Dominance())
            first = dominance.links if first is None else first
            if end is None or not is_float(arguments[end.operand]):
                break
            array = np.array(on_host(arguments[end.operand]))
            before = float(array[end.index])
            array[end.index] = typical(array) if array.size > 1 else 0
            arguments[end.operand] = Machine().with_local(arguments[end.operand], array)
            scene = self._scene(arguments)
            outcome = float(scene.local(self._cell.slot)[index])
            share = min((left - outcome) / value, 1) if np.isfinite(outcome) else 0
            name = self._call.argument_name(end.operand) + str(list(end.index) or "")
            sources.append(_Source(name, before, float(array[end.index]), share, outcome))
            if share < _LEAST_SHARE:
                break
            left = outcome
        return sources, first or []

    def _scene(self, arguments: Sequence[Any]) -> Scene:
        scene, address = Scene.of(self._call.program, arguments, Machine()), self._cell.address
        for position, which in zip(address[::2], address[1::2], strict=True):
            op = scene.program.ops[position]
            if isinstance(op, Loop):
                scene = scene.in_step(op, which)
            elif isinstance(op, ShardMap):
                scene = scene.in_shards(op, Shards(op).on(self._device))
            elif isinstance(op, Cond):
                scene = scene.in_branch(op)
            if scene.program is not op.body_at(which):
                raise Unreplayable("without its largest input, the call takes another branch")
        return scene

    def _rows(self, links: Sequence[Waypoint]) -> list[tuple[str, int | None]]:
        """One for each line on the way, in the order in which they ran, with its last operation."""
        rows = []
        for _, group in itertools.groupby(links, lambda x: (x.op.site.line, x.iterations)):
            link = next(group)
            site, at = link.op.site, f" at {list(link.index)}" * bool(link.index)
            position = self._recording.position_of(site, link.iterations) if tags_of(site) else None
            rows.append((f"{_place(link)}: {link.op.name} → {number(link.value, 4)}{at}", position))
        return rows[::-1]


def _verdicts(sources: Sequence[_Source]) -> list[str]:
    strong = [source for source in sources if source.share >= _LEAST_SHARE]
    if strong:
        return [
            f"{x.share:.0%} of it comes from {x.name} = {number(x.value, 4)}: with"
            f" {number(x.replaced_by, 2)} there{' too' * bool(at)}, it is {number(x.outcome, 4)}."
            for at, x in enumerate(strong)
        ]
    if not sources:
        return ["Its way back leads to no float among the call's arguments."]
    share = max(sources[0].share, 0)
    return [
        f"It is spread evenly over its inputs: the likeliest, {sources[0].name}, accounts for"
        f" {share:.0%}."
    ]


def _place(link: Waypoint) -> str:
    notes = [
        *(f"iteration {n}" for n in link.iterations),
        *["backward pass"] * link.op.site.is_backward,
    ]
    return link.op.site.where + f" ({', '.join(notes)})" * bool(notes)
