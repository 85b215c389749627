"""Commands that step: inside a recording at once, and else by letting the program go on."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from jaxtui.engine.commands import earlier
from jaxtui.engine.commands.arguments import nothing, whole_number
from jaxtui.engine.pause import CommandError, Motion, Pause, Resume
from jaxtui.values.stop import Moment, Timeline
from jaxtui.values.summary import Index


def next_line(pause: Pause, argument: str) -> Resume | None:
    nothing(argument, "next")
    return move(pause, Motion("next"))


def step(pause: Pause, argument: str) -> Resume | None:
    if argument not in ("", "lib"):
        raise CommandError("Use `s`, or `s lib` to enter a library's function too.")
    return move(pause, Motion("step", library=bool(argument)))


def finish(pause: Pause, argument: str) -> Resume | None:
    nothing(argument, "return")
    return move(pause, Motion("return"))


def until(pause: Pause, argument: str) -> Resume | None:
    line = whole_number(argument, 1, "until 40") if argument else None
    if line is not None and line <= pause.frame.lineno:
        raise CommandError(f"`until` needs a line after this one, which is {pause.frame.lineno}.")
    return move(pause, Motion("until", line))


def back(pause: Pause, argument: str) -> Resume | None:
    nothing(argument, "back")
    return None if pause.undo_step() else move(pause, Motion("back"))


def move(pause: Pause, motion: Motion) -> Resume | None:
    stop, timeline = pause.stop, pause.stop.timeline
    if pause.number != pause.live_number or (motion.kind == "back" and pause.steps.is_live):
        # The live program cannot go back, but the stops that it has made are kept.
        earlier.stop(pause, "prev" if motion.kind == "back" else "next")
        return None
    callers = stop.frames[stop.top + 1 : pause.index + 1]
    motion = replace(motion, up=motion.up or sum(not frame.library for frame in callers))
    pause.memory.choose_lane_of(stop)
    if timeline and motion.library and not _has_library_lines(timeline):
        if not pause.steps.records:
            raise CommandError("`s lib` needs a recording that was made at a breakpoint.")
        pause.motion = replace(motion, records_again=True)
        return Resume.STEP
    if timeline and (position := _destination(timeline, motion, pause.memory.lanes)) is not None:
        pause.step_to(position, can_undo=motion.kind != "back")
        return None
    if timeline and motion.kind == "back":
        raise CommandError("This is the first line of the recording.")
    if pause.steps.go is None:
        raise CommandError("This is the end of the recording." if timeline else pause.steps.why_not)
    if motion.kind == "back" and not pause.steps.records:
        raise CommandError("This stop has no recording to go back in.")
    pause.motion = motion
    return Resume.STEP


def origin(pause: Pause, argument: str) -> None:
    timeline, name = _timeline(pause), argument.partition(".")[0].partition("[")[0]
    if name not in pause.frame.locals:
        raise CommandError("Name a variable of this frame, as in `origin logits`.")
    moments = timeline.moments
    depth = moments[timeline.position].depth - (pause.index - pause.stop.top)
    earlier_ones = range(timeline.position, -1, -1)
    here = _first(timeline, earlier_ones, lambda moment: moment.depth <= depth)
    if here is None:
        raise CommandError("This frame is outside the recording.")
    own = [p for p in range(here, -1, -1) if moments[p].call == moments[here].call]
    assigned = _first(timeline, own, lambda moment: name in moment.changed)
    if assigned is None:
        raise CommandError(f"`{name}` is an operand of this line, and was not assigned by another.")
    # An argument gets its value on the caller's line.
    is_argument = assigned == own[-1]
    before = range(assigned - 1, -1, -1)
    found = _first(timeline, before, lambda moment: moment.depth <= depth - is_argument)
    if found is None:
        raise CommandError(f"`{name}` came in with the call.")
    pause.step_to(found)


def nonfinite(pause: Pause, argument: str) -> None:
    nothing(argument, "nonfinite")
    timeline = _timeline(pause)
    position = timeline.first_trouble
    if position is None:
        raise CommandError("No variable in this recording holds a NaN or an inf.")
    if pause.stop.reason.startswith("nonfinite in"):  # The first may be a mask: go on to the next.
        later = range(timeline.position + 1, len(timeline.moments))
        position = _first(timeline, later, lambda moment: bool(moment.troubled)) or position
    name = timeline.moments[position].troubled[0]
    pause.step_to(position, reason=f"nonfinite in {name}", culprit=name)


def why(pause: Pause, argument: str) -> None:
    nothing(argument, "why")
    if not pause.stop.why:
        raise CommandError("`why` explains a stop of `jaxtui run --nans` or jaxtui.stop_on_nan.")
    pause.say("\n".join(pause.stop.why))


def _destination(
    timeline: Timeline, motion: Motion, chosen: Mapping[Index, int | None]
) -> int | None:
    moments, position = timeline.moments, timeline.position
    here = moments[position]
    depth = here.depth - motion.up

    def is_in_lane(at: int) -> bool:
        lanes, lane = moments[at].lanes, chosen.get(moments[at].batch, 0)
        return lanes is None or lane is None or lane in lanes

    if motion.kind == "back":
        earlier_ones = filter(is_in_lane, range(position - 1, -1, -1))
        return _first(timeline, earlier_ones, lambda moment: moment.depth <= depth)
    caller = _first(timeline, range(position, -1, -1), lambda moment: moment.depth <= depth)
    start = here if caller is None else moments[caller]
    line = motion.line or start.lineno + 1

    def has_arrived(moment: Moment) -> bool:
        if motion.kind == "step":
            return motion.library or here.library or not moment.library
        if moment.depth > depth:
            return moment.is_breakpoint
        if motion.kind == "next" or start.is_return or moment.call != start.call:
            return True
        is_past = motion.kind == "until" and moment.lineno >= line
        return moment.is_return or moment.is_breakpoint or is_past

    return _first(timeline, filter(is_in_lane, range(position + 1, len(moments))), has_arrived)


def _has_library_lines(timeline: Timeline) -> bool:
    here = timeline.moments[timeline.position]
    return here.library or timeline.library_at == (here.filename, here.lineno)


def _first(timeline: Timeline, among: Iterable[int], test: Callable[[Moment], bool]) -> int | None:
    return next((position for position in among if test(timeline.moments[position])), None)


def _timeline(pause: Pause) -> Timeline:
    if pause.stop.timeline is None:
        raise CommandError(
            "This needs a recording. A step in compiled code makes one, and so does jaxtui.record."
        )
    return pause.stop.timeline
