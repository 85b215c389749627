"""`jaxtui run`, with a user who steps in each call and checks every step against the notes."""

import json
from collections import Counter

import numpy as np

from jaxtui.cli import main
from jaxtui.engine.console import Console
from jaxtui.engine.resume import Continue
from jaxtui.session.session import Session, session_replaced
from tests.differential import support


def check(step):
    """Each lane's `x` must be one that the compiled call had at that line, or be labelled."""
    real = support.noted.get(step.place.lineno)
    if not real or "note(x)" not in step.place.source.line(step.place.lineno):
        return
    for lane in step.lanes.matching if step.lanes else [None]:
        frame = (step if lane is None else step.in_lane(lane)).place
        if not isinstance(frame.locals["x"], np.ndarray) or frame.note_on("x"):
            yield "labelled"
        elif any(np.allclose(frame.locals["x"], x, 1e-4, 1e-6, True) for x in real):
            yield "right"
        else:
            yield f"wrong value at {frame.place}"


def show(debugger):
    stop, timeline = debugger.stop, debugger.stop.timeline
    if timeline:
        steps = map(timeline.moved_to, range(len(timeline.moments)))
        report(Counter(verdict for step in steps for verdict in check(step)))
        debugger.go_to_moment(len(timeline.moments) - 1)
        # The step out of the call passes over its later stops.
        return Console(debugger).run("until 99999") or Continue()
    if any("could not be replayed" in notice for notice in stop.notices):
        report({f"refused: {stop.notices[0].partition(': ')[2][:70]}": 1})
    elif stop.hit and debugger.steps.records and stop.hit in (1, 2, 7, 30):
        return Console(debugger).run("n")
    return Continue()


def report(counts):
    print(f"\n%{json.dumps(counts)}", flush=True)


with session_replaced(Session(show, keeps=False)):
    main()
