"""The table of breakpoints, and the rules that turn a hit into a stop."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from jaxtui.engine.triggers import ConditionError, Trigger, Verdict, judge_stop
from jaxtui.values.stop import Planted, Stop

_ONCE = "It stops the program for this once only; `condition EXPR` sets another."


@dataclass(eq=False)
class Breakpoint:
    number: int
    filename: str
    lineno: int
    trigger: Trigger
    """The keywords of the latest call. What was set at a stop takes their place."""
    hits: int = 0
    enabled: bool = True
    is_cleared: bool = False
    condition: str | bool | None = None
    skips: int = 0
    reported: set[object] = field(default_factory=set)

    @property
    def when(self) -> object:
        return self.trigger.when if self.condition is None else self.condition

    def is_news(self, subject: object) -> bool:
        """True the first time that it is asked about a subject."""
        is_new = subject not in self.reported
        self.reported.add(subject)
        return is_new

    def consider(self, capture: Callable[[], Stop], problems: Sequence[str] = ()) -> Stop | None:
        """Count a hit, and return the stop if there is to be one. `capture` is the costly part."""
        if self.is_cleared or not self.enabled:
            return None
        notices = [problem for problem in problems if self.is_news(problem)]
        stop = None if isinstance(self.when, bool) else capture()
        try:
            verdict, stop = (
                judge_stop(self.when, stop) if stop else (Verdict(bool(self.when)), None)
            )
        except ConditionError as error:
            verdict = Verdict(False, "the condition failed")
            if self.is_news(("failed", self.when if isinstance(self.when, str) else None)):
                notices.append(f"{error} {_ONCE}")
        is_due = verdict.holds and self._count_hit()
        if not is_due and not notices:
            return None
        stop = stop or capture()
        return replace(
            stop,
            hit=self.hits if verdict.holds and self.number else None,
            name=self.trigger.name,
            reason=verdict.reason or stop.reason,
            culprit=verdict.culprit or stop.culprit,
            notices=(*notices, *stop.notices),
        )

    def _count_hit(self) -> bool:
        self.hits += 1
        if self.hits <= self.trigger.ignore or self.hits % self.trigger.every:
            return False
        if self.skips:
            self.skips -= 1
            return False
        return True


class Breakpoints:
    def __init__(self) -> None:
        self.detached = False
        self._count = 0
        self._by_site: dict[object, Breakpoint] = {}

    def __iter__(self) -> Iterator[Breakpoint]:
        """One that is cleared stays in the table, because compiled code may still hit it."""
        return (point for point in list(self._by_site.values()) if not point.is_cleared)

    def at(self, filename: str, lineno: int, trigger: Trigger) -> Breakpoint:
        """A breakpoint is a line and a name, so it outlives a new trace of its function."""
        if trigger.kind == "step":
            return Breakpoint(0, filename, lineno, trigger)
        lineno = trigger.line or lineno
        site = filename, lineno, trigger.name, trigger.kind
        if site not in self._by_site:
            self._count += 1
            self._by_site[site] = Breakpoint(self._count, filename, lineno, trigger)
        self._by_site[site].trigger = trigger
        return self._by_site[site]

    def planted(self, place: Planted, is_new: bool) -> Breakpoint:
        """If it `is_new`, it has just been set, and what was said of that place before is void."""
        kind: Any = "return" if place.is_return else "breakpoint"
        site = place.filename, place.lineno, None, kind
        point = self._by_site.get(site)
        if point and not is_new:
            return point
        if point and point.is_cleared:
            del self._by_site[site]
        point = self.at(place.filename, place.lineno, Trigger(place.condition or True, kind=kind))
        point.enabled, point.condition = True, None
        return point

    def of(self, stop: Stop) -> Breakpoint:
        """For a stop that was counted elsewhere, as one from a dump was."""
        point = self.at(stop.place.filename, stop.place.lineno, Trigger(name=stop.name))
        point.hits = stop.hit or 0
        return point

    def named(self, word: str) -> list[Breakpoint]:
        return [point for point in self if word in (str(point.number), point.trigger.name)]
