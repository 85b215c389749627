"""The mistakes of a run: each stops once, and all are listed at exit."""

from collections.abc import Callable

from jaxtui.analyses.checks.mistake import Mistake
from jaxtui.base import progress
from jaxtui.base.log import log
from jaxtui.base.text import counted
from jaxtui.capture.finished import show_finished
from jaxtui.engine.triggers import Trigger
from jaxtui.session.session import is_ignored
from jaxtui.stops.stop import Stop

_found: dict[object, str] = {}


def is_found(identity: object) -> bool:
    return identity in _found


def stop_once(mistake: Mistake, make_stop: Callable[[Mistake], Stop]) -> None:
    if is_found(mistake.identity) or is_ignored():
        return
    _found[mistake.identity] = mistake.heading
    with progress.shown(mistake.heading):
        stop = make_stop(mistake)
    show_finished(stop, Trigger(on_device=str(mistake.reason), kind="finding"))


def list_findings() -> None:
    if _found:
        heading = f"jaxtui: --checks has found {counted(len(_found), 'mistake')}:"
        log([heading, *(f"   {line}" for line in _found.values())])
