"""Orders the threads that answer the app: what it waits for goes first, then the newest work."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from jaxtui.inspection.numerics.chunks import Checkpoint

# A job ahead may be stuck in the user's `repr`, so nobody waits for it for ever.
_PATIENCE = 0.2


class Dropped(Exception):
    """The result of this work is no longer wanted."""


class Priorities:
    """A job takes its place here, and calls the checkpoint that it gets between pieces of work."""

    def __init__(self) -> None:
        self._urgent: list[object] = []
        self._background: list[object] = []
        self._changed = threading.Condition()

    @contextmanager
    def take(self, is_urgent: bool, is_wanted: Callable[[], bool]) -> Iterator[Checkpoint]:
        job, queue = object(), self._urgent if is_urgent else self._background

        def is_next() -> bool:
            return not self._urgent and self._background[-1] is job

        def checkpoint() -> None:
            if not is_wanted():
                raise Dropped
            if not is_urgent and not is_next():
                with self._changed:
                    self._changed.wait_for(is_next, _PATIENCE)

        queue.append(job)
        try:
            yield checkpoint
        finally:
            with self._changed:
                queue.remove(job)
                self._changed.notify_all()
