"""A job that waits at its stops, and `jaxtui attach` from real terminals."""

import os
import stat

import jax
import pytest

import jaxtui
from jaxtui.frontends.tui.link import meeting
from jaxtui.session.session import Session, session_replaced

PROGRAM = """
import jaxtui
@jax.jit
def step(x):
    y = x * 111
    jaxtui.breakpoint()
    return y
try:
    for i in range(1, 4):
        print("result", step(i).item())
finally:
    print("cleaned up")
"""


def test_a_job_outlives_its_terminals_until_it_is_told_to_quit(programs):
    programs.write(PROGRAM)
    job = programs.submit(env={"JAXTUI_UI": "wait"})
    command = f"jaxtui attach {job.process.pid}"
    job.wait_for(command)
    assert job.log.startswith("Stopped at program.py:7 in step (hit 1)\n")
    (socket,) = (programs.folder / "sockets").iterdir()
    assert [stat.S_IMODE(p.stat().st_mode) for p in (socket.parent, socket)] == [0o700, 0o600]
    assert "Array(111" in programs.jaxtui("attach", typed=["p y"]).stdout
    job.wait_for(command, times=2)
    assert f"{job.process.pid}  program.py  Stopped at" in programs.jaxtui("attach", 1).stdout

    first = programs.in_terminal(command="python -m jaxtui attach")
    first.wait_for("y = x * 111", in_app=True)
    first.type(":kept = y * 2\r")
    first.wait_for("for this stop only")
    first.kill("jaxtui attach")
    job.wait_for(command, times=3)

    second = programs.in_terminal(command=f"python -m {command}")
    second.wait_for("y = x * 111", in_app=True)
    second.type("p kept + 1\r")
    second.wait_for("Array(223")
    second.type("c\r")
    second.wait_for("· hit 2")

    third = programs.in_terminal(command="python -m jaxtui attach")
    third.wait_for("· hit 2", in_app=True)
    assert second.wait_for_status() == 0 and second.is_restored
    assert "another terminal has attached" in second.text
    third.type("\x04")
    assert third.wait_for_status() == 0 and "stays paused" in third.text and third.is_restored

    third.type("python -m jaxtui attach\n")
    third.wait_for("· hit 2", in_app=True)
    third.type("q")
    third.wait_for("has ended", in_app=False)
    assert job.finish().endswith("cleaned up\n")
    assert "result 111" in job.log and "result 222" not in job.log
    assert (list(socket.parent.iterdir()), programs.dumps) == ([], [])
    assert "no process of yours is waiting" in programs.jaxtui("attach").stdout


@pytest.fixture
def run_steps(monkeypatch, capsys, as_plain_program):
    def run(**settings):
        for name, value in {"JAXTUI_UI": "wait", **settings}.items():
            monkeypatch.setenv(name, value)
        with session_replaced(Session()):
            step = jax.jit(lambda x: jaxtui.breakpoint(num_frames=1) or x)
            assert [step(i).item() for i in range(3)] == [0, 1, 2]
        return capsys.readouterr().err

    return run


def test_after_the_time_limit_it_dumps_and_goes_on(run_steps, programs):
    log = run_steps(JAXTUI_WAIT="0.05", JAXTUI_MAX_DUMPS="2")
    words = ["Stopped at", f"jaxtui attach {os.getpid()}", "nobody attached within 0.05 s"]
    assert [log.count(word) for word in words] == [2, 2, 2]
    assert len(programs.dumps) == 2 and "is passed from now on" in log


def test_a_folder_that_others_can_enter_is_not_used(run_steps, programs):
    (programs.folder / "sockets").mkdir()
    (programs.folder / "sockets").chmod(0o755)
    assert "is not a folder that is yours alone" in run_steps()
    assert (len(programs.dumps), os.listdir(programs.folder / "sockets")) == (3, [])
    assert "is not a folder that is yours alone" in programs.jaxtui("attach").stdout


@pytest.mark.skipif(not hasattr(meeting.socket, "SO_PEERCRED"), reason="Linux only")
def test_another_user_is_told_nothing(monkeypatch):
    ours, theirs = meeting.socket.socketpair()
    other = os.getuid() + 1
    monkeypatch.setattr(os, "getuid", lambda: other)
    with ours, theirs:
        theirs.sendall(b"A")
        assert not meeting.greet(ours, "a header")
        ours.shutdown(meeting.socket.SHUT_WR)
        assert theirs.recv(100) == b""


def test_the_socket_of_a_killed_job_is_not_listed(programs):
    with meeting.listening():
        os.rename(
            programs.folder / f"sockets/{os.getpid()}.socket", programs.folder / "sockets/1.socket"
        )
    assert meeting.jobs(is_running=False) == []
