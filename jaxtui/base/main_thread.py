"""Has the main thread do something between two instructions, with no signal to wake or end it."""

import ctypes
from collections import deque
from collections.abc import Callable

_work: deque[Callable[[], None]] = deque()


class _Errand:
    """Python tests its truth in C, where an exception reaches the program. ctypes would drop it."""

    def __bool__(self) -> bool:
        _work.popleft()()
        return False


_ERRAND = _Errand()


def call_on_main_thread(work: Callable[[], None]) -> None:
    """It is done when that thread next runs Python, which may be never."""
    _work.append(work)
    api = ctypes.pythonapi
    if api.Py_AddPendingCall(api.PyObject_IsTrue, ctypes.py_object(_ERRAND)):
        _work.pop()  # Python's queue is full of our earlier errands.
