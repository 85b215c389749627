"""A saved recording as one side, or as both."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxtui.analyses.divergence import wording
from jaxtui.analyses.divergence.ledgers.dump_ledger import ledger_of_recording, returned_in
from jaxtui.analyses.divergence.outputs import outputs_in, paired
from jaxtui.analyses.divergence.report import without_a_stop
from jaxtui.analyses.divergence.verdicts.judge import judge
from jaxtui.analyses.divergence.verdicts.parting import Incomparable, Side
from jaxtui.dumps.reading.dump import Dump
from jaxtui.stops.divergence import Divergence
from jaxtui.stops.stop import Timeline

_HOW = "Record the function with `jaxtui.record`, and save that with `dump FILE`."


class SavedCall:
    """The recording of a call, from a dump."""

    def __init__(self, path: str, timeline: Timeline) -> None:
        self.name, self._timeline = os.path.basename(path), timeline
        self.returned = outputs_in(returned_in(timeline))

    @staticmethod
    def opened(path: str | os.PathLike[str]) -> "SavedCall":
        path = os.fspath(path)
        if not os.path.exists(path):
            raise FileNotFoundError(f"There is no recording {path}. {_HOW}")
        timeline = Dump(path).stop(checks_at_once=True).timeline
        if timeline is None:
            raise Incomparable(f"{path} is a stop with no recording. {_HOW}")
        if not (call := SavedCall(path, timeline)).returned:
            raise Incomparable(
                f"The recording in {path} has no result: its function returns no array, or that was"
                " too large to be saved."
            )
        return call

    def side_for(self, ours: Mapping[str, Any], name: str, is_alone: bool = False) -> Side:
        """With its outputs in the order of ours. It `is_alone` if no side can be run."""
        try:
            order = paired(ours, self.returned, (name, self.name), is_foreign=False)
        except Incomparable as error:
            raise Incomparable(
                f"{error} A recording has only what the user's own function returns, so call `grad`"
                " or `vmap` inside one."
            ) from None
        outputs = {path: np.asarray(self.returned[path]) for path in order}
        return Side(
            self.name, outputs, lambda _: ledger_of_recording(self._timeline, outputs, is_alone)
        )


def divergence_between(a: SavedCall, b: SavedCall, tolerance: float | None) -> Divergence | None:
    ours, theirs = (one.side_for(a.returned, a.name, is_alone=True) for one in (a, b))
    parting = judge(ours, theirs, tolerance)
    return without_a_stop(parting, wording.NOT_RUN) if parting else None
