"""Holds back a compiled call's later stops, once the user has asked to step through it.

Nothing can be replayed while the call is paused on its devices. So it is let run to its end, and
the steps are made in a recording of it. The stops that were passed come afterwards, in order.
"""

import contextlib
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from types import FrameType

from jaxtui.engine.pause import Motion, Steps
from jaxtui.engine.threads import main_frame
from jaxtui.jax_internals.callback import is_compiled_ahead
from jaxtui.session import Hit
from jaxtui.values.arrays import Array
from jaxtui.values.running import stack_from

MAX_BYTES = 1 << 30
_HIT_BYTES = 1 << 13
_by_launcher: dict[FrameType, "Postponed"] = {}
is_offered = threading.Event()
"""Set once `--step` is on."""


@dataclass(frozen=True)
class Firing:
    probe: object
    device: int
    number: int
    """Among those of its probe on its device, in this call."""
    arrays: Sequence[Array | None] = field(compare=False)
    """What its probe was given, as far as that was copied whole."""


class Postponed:
    def __init__(self, motion: Motion | None = None) -> None:
        """With a `motion`, the steps begin at the call's first line."""
        self.request: tuple[Firing | None, Motion] | None = (None, motion) if motion else None
        self.hits: list[tuple[Firing, Hit]] = []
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

    def steppable(
        self, hit: Hit, probe: object, device: int, arrays: Sequence[Array | None]
    ) -> Hit:
        firing = Firing(probe, device, self.counts[device][probe], arrays)
        self.counts[device][probe] += 1
        size = sum(array.nbytes for array in arrays if array is not None)

        def ask(motion: Motion) -> None:
            self.request = firing, motion

        steps = Steps(ask, records=True)

        def is_held_back() -> bool:
            if self.request and self._bytes + size > MAX_BYTES:
                self.dropped += 1
            elif self.request:
                self._bytes += size + _HIT_BYTES
                self.hits.append((firing, replace(hit, steps=steps)))
            return self.request is not None

        return replace(hit, steps=steps, is_held_back=is_held_back)


def no_steps(caller: FrameType | None) -> Steps:
    """Says why a compiled call cannot be stepped through, and what would help, if anything."""
    if is_compiled_ahead(caller or main_frame()):
        fix = "Call the jitted function itself" + ", under `jaxtui run --step`" * (
            not is_offered.is_set()
        )
        return Steps(why_not=f"A function from `lower(...).compile()` cannot be replayed. {fix}.")
    if is_offered.is_set():
        return Steps(why_not="This call was launched in a way that cannot be replayed.")
    return Steps(why_not="This is compiled code. `jaxtui run --step` can step through it.")


def postponed_by(caller: FrameType | None) -> Postponed | None:
    frames = stack_from(caller) if _by_launcher else ()
    return next(filter(None, map(_by_launcher.get, frames)), None)
