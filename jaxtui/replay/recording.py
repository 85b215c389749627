"""The lines of one call with their values, and the stop that each of them makes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from jaxtui.replay.snapshots import Lane, Snapshot
from jaxtui.values.stop import Device, Frame, Lanes, Moment, Stop, Timeline
from jaxtui.values.summary import unravel


@dataclass(frozen=True, eq=False)
class Entry:
    moment: Moment
    snapshots: tuple[Snapshot, ...]
    """Outermost first."""
    iterations: tuple[int, ...]
    sizes: tuple[int, ...]
    device: Device
    module: str
    is_backward: bool
    notices: tuple[str, ...]

    def stop(self, base: Stop) -> Stop:
        """`base` has the frames outside the call, and what all its stops say."""

        def frames_in(lane: int | None) -> Iterator[Frame]:
            view = Lane(self.sizes, None if lane is None else unravel(lane, self.sizes))
            yield from (snapshot.frame(view) for snapshot in reversed(self.snapshots))
            yield from base.frames

        every_lane = tuple(range(math.prod(self.sizes)))
        return replace(
            base,
            frames=tuple(frames_in(0)),
            top=0,
            lanes=Lanes(self.sizes, every_lane, 0, frames_in) if self.sizes else None,
            reason="return" if self.moment.is_return else "",
            culprit=next(iter(self.moment.changed[::-1]), None),
            iterations=self.iterations,
            device=self.device if self.device.label else base.device,
            context=(*base.context, *filter(None, [self.module])),
            backward=self.is_backward,
            notices=(*base.notices, *self.notices),
        )


@dataclass(frozen=True, eq=False)
class Recording:
    entries: Sequence[Entry]
    firings: Mapping[object, Sequence[tuple[int, bool]]]
    """For each breakpoint, the positions at which it fired, and whether that line is recorded."""
    outputs: Sequence[Any]

    def timeline(self, base: Stop, position: int, stops_at: Sequence[int] = ()) -> Timeline:
        entries, moments = self.entries, [entry.moment for entry in self.entries]
        for marked in stops_at:
            moments[marked] = replace(moments[marked], is_breakpoint=True)
        troubled = (at for at, moment in enumerate(moments) if moment.troubled)
        return Timeline(moments, position, lambda at: entries[at].stop(base), next(troubled, None))

    def position_of(self, tags: Sequence[str], iterations: tuple[int, ...]) -> int | None:
        """Find the run of a line to which an operation belongs, forwards or backwards."""
        for position, entry in enumerate(self.entries):
            own = [snapshot.line.tag for snapshot in entry.snapshots]
            # What is the same in each iteration may be computed once, before the loop.
            is_in_step = entry.iterations[: len(iterations)] == iterations
            if tags and own[-1] == tags[-1] and set(own) <= set(tags) and is_in_step:
                return position
        return None
