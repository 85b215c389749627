import pytest

from jaxtui.base import faults

LINE = (
    "jaxtui: could not count (ZeroDivisionError: division by zero). The program goes on without it."
)


def count():
    with faults.faults_reported("count"):
        return 1 / 0


@pytest.mark.usefixtures("faults_as_for_users")
def test_the_user_gets_one_line_once(capsys):
    count(), count()
    assert capsys.readouterr().err.splitlines() == [LINE]


@pytest.mark.usefixtures("faults_as_for_users")
def test_the_traceback_is_there_for_the_asking(monkeypatch, capsys):
    monkeypatch.setenv("JAXTUI_DEBUG", "1")
    count()
    said = capsys.readouterr().err
    assert "return 1 / 0" in said and said.endswith(f"{LINE}\n")


def test_under_our_tests_it_raises_past_any_handler_and_leaves_a_trace():
    with pytest.raises(faults.Fault), faults.faults_reported("do more"):
        count()
    assert "could not count" in str(faults.raised.pop())
