"""`jaxtui attach`."""

import argparse
import os
import socket
import sys
from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:
    from jaxtui.frontends.tui.link.meeting import Greeting


def add_to(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "attach",
        help="debug a job that waits at a stop",
        description="Run the app in this terminal, for a job on this host with JAXTUI_UI=wait.",
    )
    parser.add_argument(
        "pid", nargs="?", type=int, metavar="PID", help="which job, if several are waiting"
    )
    parser.set_defaults(act=_attach)


def _attach(options: argparse.Namespace) -> None:
    from jaxtui.frontends.tui.link import meeting

    try:
        job = _choose(meeting.waiting_jobs(), options.pid)
        if job.version != (ours := meeting.own_version()):
            _fail(
                f"that job has jaxtui {job.version}, and this is {ours}."
                f" Run: {job.python} -m jaxtui attach {job.pid}"
            )
        if not (os.isatty(0) and os.isatty(2)) or os.environ.get("TERM") == "dumb":
            _fail("attaching needs a terminal. Use `ssh -t` or `srun --pty`.", [job])
        connection = meeting.attach(job.pid)
    except OSError as error:
        _fail(f"could not attach: {error}.")
    from jaxtui.frontends.tui.app.main import run

    run(connection, attached_to=job.pid)


def _choose(jobs: "list[Greeting]", pid: int | None) -> "Greeting":
    chosen = [job for job in jobs if pid in (None, job.pid)]
    if len(chosen) > 1:
        _fail(f"{len(jobs)} processes are waiting. Choose one with `jaxtui attach PID`.", jobs)
    if not chosen:
        who = "no process of yours is" if pid is None else f"process {pid} is not"
        hint = "These are:" if jobs else "A job waits at its stops with JAXTUI_UI=wait."
        _fail(f"{who} waiting on {socket.gethostname()}. {hint}", jobs)
    return chosen[0]


def _fail(message: str, jobs: "list[Greeting] | None" = None) -> NoReturn:
    rows = (f"{job.pid:>9}  {job.program}  {job.header}" for job in jobs or ())
    sys.exit("\n".join([f"jaxtui: {message}", *rows]))
