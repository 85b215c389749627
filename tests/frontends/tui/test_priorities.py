from types import SimpleNamespace

import pytest

from jaxtui.frontends.tui.serving import priorities


def test_background_work_pauses_for_a_key_but_not_for_all_of_a_held_one(monkeypatch):
    now, slept = [100.0], []
    monkeypatch.setattr(
        priorities, "time", SimpleNamespace(monotonic=lambda: now[0], sleep=slept.append)
    )
    order = priorities.Priorities()
    with order.take(False, lambda: True) as checkpoint:
        for seconds in 0, 0.045, 0.03:
            now[0] += seconds
            order.make_room()
            checkpoint()
    with order.take(True, lambda: True) as checkpoint:
        checkpoint()
    assert slept == pytest.approx([0.04, 0.04])
