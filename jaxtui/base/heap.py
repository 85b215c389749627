"""Gives freed memory back to the system.

glibc keeps what one of XLA's threads has freed for that thread, so a replay of many large
operations would grow by gigabytes that nothing uses.
"""

import ctypes
import gc
import threading

_INTERVAL = 1 << 26
_trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda keep: None)
_since_trim = 0
_was_large = threading.Event()


def note_allocated(size: int) -> None:
    global _since_trim
    _since_trim += size
    if _since_trim > _INTERVAL:
        _since_trim = 0
        _was_large.set()
        _trim(0)


def trim() -> None:
    _trim(0)


def release() -> None:
    """After a replay. Its scenes refer to one another, and the next step needs their memory."""
    if _was_large.is_set():
        _was_large.clear()
        gc.collect()
        _trim(0)
