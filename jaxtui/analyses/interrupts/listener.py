"""Waits for SIGQUIT, and for `jaxtui attach`, on a thread that does nothing else. It needs no JAX.

A handler in Python would not do: while XLA runs a loop, the main thread runs no Python.
"""

import _thread
import atexit
import contextlib
import ctypes
import errno
import faulthandler
import functools
import os
import select
import signal
import socket
import time
from types import ModuleType
from typing import Any

from jaxtui.base import workers
from jaxtui.base.import_hooks import when_imported
from jaxtui.base.threads import spawn
from jaxtui.frontends.tui.link import meeting
from jaxtui.session import visitors

_handler_of = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))


def start(takes_ignored_signal: bool) -> None:
    """A shell has its background jobs ignore SIGQUIT. So may a program, once it runs."""
    signalled, on_signal = os.pipe()
    os.set_blocking(on_signal, False)
    ours = None
    if _handler_of(signal.SIGQUIT) in (signal.SIG_DFL, *[signal.SIG_IGN] * takes_ignored_signal):
        # It writes to the pipe from C. Python's table of handlers stays as the program expects it.
        faulthandler.register(signal.SIGQUIT, on_signal, all_threads=False)
        ours = _handler_of(signal.SIGQUIT)
        when_imported("multiprocessing.util", _shield_spawned_workers)
    stack, door = contextlib.ExitStack(), None
    with contextlib.suppress(OSError):  # `jaxtui attach` meets the same trouble, and names it.
        door = stack.enter_context(meeting.listening(is_running=True))
    # Here, since a short program may have closed the door before the thread begins.
    poll = select.poll()
    for descriptor in (signalled, *([door.fileno()] if door else [])):
        poll.register(descriptor, select.POLLIN)
    # `threading` does not list it, so a program that joins all its threads still ends.
    _thread.start_new_thread(_listen, (poll, signalled, door))
    visitors.stoppers.append(functools.partial(_break_in, is_visit=False))
    atexit.register(_close, os.getpid(), stack, ours)
    os.register_at_fork(after_in_child=functools.partial(_leave_to_parent, door, ours))


def _listen(poll: "select.poll", signalled: int, door: socket.socket | None) -> None:
    while True:
        for descriptor, events in poll.poll():
            if events != select.POLLIN:  # The program has closed our descriptors, as a daemon does.
                return
            try:
                if door and descriptor != signalled:
                    spawn(functools.partial(_answer, door.accept()[0]))
                elif not os.read(signalled, 1 << 16):
                    return
                elif not (visitors.paused_at or workers.parent()):
                    spawn(functools.partial(_break_in, is_visit=False))
            except OSError as error:
                if error.errno not in (errno.EMFILE, errno.ENFILE, errno.ECONNABORTED):
                    return
                time.sleep(0.5)


def _answer(connection: socket.socket) -> None:
    if kind := meeting.greet(connection, visitors.own_stop_header()):
        visitors.admit(connection, kind)
        _break_in(is_visit=True)
    else:
        connection.close()


def _break_in(is_visit: bool) -> None:
    from jaxtui.analyses.interrupts.breaking_in import break_in

    break_in(is_visit)


def _close(process: int, stack: contextlib.ExitStack, ours: int | None) -> None:
    """From here on no thread can make a stop, and Ctrl-\\ ends a process that hangs in its exit."""
    if os.getpid() == process:
        stack.close()
        if _handler_of(signal.SIGQUIT) == ours:
            faulthandler.unregister(signal.SIGQUIT)


def _leave_to_parent(door: socket.socket | None, ours: int | None) -> None:
    """A terminal sends Ctrl-\\ to the workers too, and they must live through it."""
    if door:
        door.close()
    if _handler_of(signal.SIGQUIT) == ours:
        faulthandler.unregister(signal.SIGQUIT)
        signal.signal(signal.SIGQUIT, signal.SIG_IGN)


def _shield_spawned_workers(module: ModuleType) -> None:
    """A new process keeps the signals that its parent's thread had blocked."""
    spawn_process = module.spawnv_passfds

    @functools.wraps(spawn_process)
    def spawn_shielded(*arguments: Any) -> Any:
        before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGQUIT])
        try:
            return spawn_process(*arguments)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    vars(module)["spawnv_passfds"] = spawn_shielded
