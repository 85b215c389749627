"""Gets an exception to the program from inside a callback, where XLA would make an error of it.

Python runs a signal's handler wherever the main thread is, which may be a callback of ours. What
the handler raises, `SystemExit(143)` say, is then raised in the frame that waits for XLA.
"""

import contextlib
import ctypes
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NoReturn

from jaxtui.jax_internals.callback import find_origin
from jaxtui.jax_internals.shutdown import forget_callbacks

# `signal` makes an enum of each handler, which a launch has no time for.
_signal = sys.modules["_signal"]
_NAMES = ("INT", "TERM", "HUP", "QUIT", "USR1", "USR2", "ALRM", "XCPU")
_NUMBERS = [int(getattr(signal, f"SIG{name}")) for name in _NAMES]
_sigaction = ctypes.PyDLL(None).sigaction
_ACTION_BYTES = 256  # More than any platform's struct sigaction.
_main = threading.local()
_leaving: set[FrameType] = set()
on_raise: list[Callable[[BaseException], None]] = []
"""Told of what a handler raises while the main thread waits for a computation."""


class Interrupted(BaseException):
    """Ends the stop that is open on the main thread. Its cause is what a handler has raised."""


@contextlib.contextmanager
def relayed(is_stop: bool = False) -> Iterator[None]:
    """For a launch, or for a stop, which then ends with `Interrupted`."""
    if threading.get_ident() != threading.main_thread().ident:
        yield
        return
    handlers = ((number, _signal.getsignal(number)) for number in _NUMBERS)
    relays = {n: _Relay(one) for n, one in handlers if callable(one) and type(one) is not _Relay}
    was_stop, _main.is_stop = getattr(_main, "is_stop", False), is_stop
    try:
        for number, relay in relays.items():
            _set_handler(number, relay)
        yield
    finally:
        _main.is_stop = was_stop
        for number, relay in relays.items():
            if _signal.getsignal(number) is relay:
                _set_handler(number, relay.handler)


def handler_of(number: int) -> Any:
    """The program's own."""
    handler = signal.getsignal(number)
    return handler.handler if type(handler) is _Relay else handler


def is_from_a_handler(error: BaseException) -> bool:
    return getattr(_main, "raised", None) == id(error)


def is_leaving(caller: FrameType | None) -> bool:
    """Whether this frame will raise when XLA returns to it, so that its call must stop no more."""
    return caller in _leaving


def raise_on_return_to(frame: FrameType, error: BaseException | type[BaseException]) -> None:
    """Raise in `frame` once XLA returns to it, whether with an error or with results."""

    def trace(*_: object) -> NoReturn:
        raise error

    frame.f_trace = trace
    sys.settrace(lambda *_: None)


def leave_call(caller: FrameType, error: BaseException) -> None:
    """The same, for a program that may catch the error and go on."""

    def trace(*_: object) -> NoReturn:
        _leaving.discard(caller)
        forget_callbacks()  # JAX would hand an aborted computation's error to later ones.
        raise error

    _leaving.add(caller)
    raise_on_return_to(caller, error)
    caller.f_trace = trace


class _Relay:
    def __init__(self, handler: Callable[[int, FrameType | None], object]) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        try:
            self.handler(number, frame)
        except BaseException as error:
            _main.raised = id(error)
            if getattr(_main, "is_stop", False):
                raise Interrupted from error
            origin = find_origin(sys._getframe())
            if origin.compiled and origin.caller and not is_leaving(origin.caller):
                leave_call(origin.caller, error)  # A second Ctrl-C aborts the computation.
                return
            for listener in on_raise:
                listener(error)
            raise


def _set_handler(number: int, handler: Any) -> None:
    """Change Python's table alone. C code, such as JAX's, may have put its own handler first."""
    action = ctypes.create_string_buffer(_ACTION_BYTES)
    _sigaction(number, None, action)
    _signal.signal(number, handler)
    _sigaction(number, action, None)
