"""Has the main thread do something between two instructions, with no signal to wake or end it."""

import ctypes
import threading
from collections import deque
from collections.abc import Callable


class _Errands:
    """Python tests its truth in C, where an exception reaches the program. ctypes would drop it.

    It is never queued while it runs: under a trace function, Python 3.11 would then spin for ever
    at the start of the next function.
    """

    def __init__(self) -> None:
        self._work: deque[Callable[[], None]] = deque()
        self._lock = threading.Lock()
        self._is_queued = False

    def add(self, work: Callable[[], None]) -> None:
        with self._lock:
            self._work.append(work)
            if not self._is_queued:
                api = ctypes.pythonapi
                self._is_queued = not api.Py_AddPendingCall(api.PyObject_IsTrue, _REFERENCE)

    def __bool__(self) -> bool:
        try:
            while True:
                with self._lock:
                    if not self._work:
                        self._is_queued = False
                        return False
                self._work.popleft()()
        except BaseException:  # What is left is done with the next errand.
            self._is_queued = False
            raise


_ERRANDS = _Errands()
_REFERENCE = ctypes.py_object(_ERRANDS)


def call_on_main_thread(work: Callable[[], None]) -> None:
    """It is done when that thread next runs Python, which may be never."""
    _ERRANDS.add(work)
