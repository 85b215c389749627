"""Holds back a compiled call's later stops, once the user has asked to step through it.

Nothing can be replayed while the call is paused on its devices. So it is let run to its end, and
the steps are made in a recording of it. The stops that were passed come afterwards, in order.
"""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from jaxtui.base.live_frames import stack_from
from jaxtui.engine.resume import Step
from jaxtui.stops.arrays import Array

MAX_BYTES = 1 << 30
_HIT_BYTES = 1 << 13
_by_launcher: dict[FrameType, "HeldCall"] = {}


@dataclass(frozen=True)
class Firing:
    """Tells one hit in a compiled call from the others, so that a replay can find it again."""

    call: "HeldCall"
    probe: object
    device: int
    number: int
    """Among those of its probe on its device, in this call."""
    arrays: Sequence[Array | None] = field(compare=False)
    """What its probe was given, as far as that was copied whole."""


class HeldCall:
    """A compiled call that can be stepped through, with its hits that wait for their turn."""

    def __init__(self, step: Step | None = None) -> None:
        """With a `step`, the steps begin at the call's first line."""
        self.request: tuple[Firing | None, Step] | None = (None, step) if step else None
        self.hits: list[Any] = []
        """Each is a `Hit`, with its firing."""
        self.dropped = 0
        self.is_edited = False
        self.counts: defaultdict[int, Counter[object]] = defaultdict(Counter)
        """For each device, how often each probe has fired."""
        self._bytes = 0

    @contextlib.contextmanager
    def during_launch(self, launcher: FrameType) -> Iterator[None]:
        _by_launcher[launcher] = self
        try:
            yield
        finally:
            del _by_launcher[launcher]

    def firing(self, probe: object, device: int, arrays: Sequence[Array | None]) -> Firing:
        self.counts[device][probe] += 1
        return Firing(self, probe, device, self.counts[device][probe] - 1, arrays)

    def holds_back(self, firing: Firing, hit: object) -> bool:
        size = sum(array.nbytes for array in firing.arrays if array is not None)
        if self.request and self._bytes + size > MAX_BYTES:
            self.dropped += 1
        elif self.request:
            self._bytes += size + _HIT_BYTES
            self.hits.append(hit)
        return self.request is not None


def held_by(caller: FrameType | None) -> HeldCall | None:
    frames = stack_from(caller) if _by_launcher else ()
    return next(filter(None, map(_by_launcher.get, frames)), None)
