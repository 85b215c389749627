"""`jaxtui diff`."""

import argparse
import json
import math
import os
import signal
import sys
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from jaxtui.base.text import counted, encodable, printable

if TYPE_CHECKING:
    from jaxtui.analyses.divergence.variables import VariableDifference
    from jaxtui.stops.divergence import Divergence

_SAME, _DIFFERENT, _TROUBLE = range(3)
_MAX_ROWS = 40


def add_to(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "diff",
        help="name the first line at which two dumps part",
        description="Compare two recordings line by line, or the variables of two stops. The status"
        " is 0 if they agree, 1 if they differ, and 2 if they cannot be compared.",
    )
    parser.add_argument("a", metavar="A", help="the dump whose lines are named")
    parser.add_argument("b", metavar="B", help="the reference")
    parser.add_argument("--json", action="store_true", help="print JSON, for scripts")
    parser.add_argument(
        "--tolerance", type=_tolerance, metavar="ERROR", help="the relative error that is allowed"
    )
    parser.set_defaults(act=_diff)


def _tolerance(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is no relative error, such as 1e-3")


def _diff(options: argparse.Namespace) -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.environ["JAX_PLATFORMS"] = "cpu"  # JAX would take a GPU's memory from the job that uses it.
    from jaxtui.base.faults import report_fault
    from jaxtui.base.log import warn
    from jaxtui.dumps.container import DumpError

    try:
        status = _compare(options)
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    except (DumpError, ValueError) as error:
        warn(str(error))
        status = _TROUBLE
    except Exception as error:  # noqa: BLE001  # Python's own status would say that they differ.
        report_fault(error, "compare these dumps")
        status = _TROUBLE
    sys.exit(status)


def _compare(options: argparse.Namespace) -> int:
    from jaxtui.dumps.reading.dump import Dump

    paths = options.a, options.b
    stops = [Dump(path).stop(checks_at_once=True) for path in paths]
    from jaxtui.analyses.divergence import saved, variables
    from jaxtui.dumps.fields import to_json

    calls = [
        saved.SavedCall(p, s.timeline) for p, s in zip(paths, stops, strict=True) if s.timeline
    ]
    has_recordings = len(calls) == 2 and all(call.returned for call in calls)
    found = (
        saved.divergence_between(calls[0], calls[1], options.tolerance) if has_recordings else None
    )
    rows = [] if has_recordings else variables.differences(stops[0], stops[1], options.tolerance)
    counts = Counter(row.standing for row in rows)
    is_same = not (found or counts[variables.Standing.DIFFERENT])
    if is_same and not (has_recordings or counts[variables.Standing.SAME]):
        raise ValueError("the two stops have no variable in common, and not both have a recording.")
    if options.json:
        facts = {"same": is_same, "divergence": found, "variables": rows}
        text = json.dumps(to_json(facts), indent=1, allow_nan=False)
    else:
        text = _of_recordings(found) if has_recordings else _of_variables(rows)
    print(encodable(text, sys.stdout))
    return _SAME if is_same else _DIFFERENT


def _of_recordings(found: "Divergence | None") -> str:
    if found is None:
        return "The results of the two recordings agree."
    return "\n".join([repr(found), "", *map(printable, found.chain)])


def _of_variables(rows: Sequence["VariableDifference"]) -> str:
    listed = [row for row in rows if row.standing != "same"]
    listed.sort(key=lambda row: row.standing != "different")
    lines = [f"{x.function}: {x.path}  {x.standing}. {x.description}".rstrip() for x in listed]
    lines[_MAX_ROWS:] = [f"and {len(lines) - _MAX_ROWS:,} more"] * (len(lines) > _MAX_ROWS)
    counts = Counter(str(row.standing) for row in rows)
    parts = ", ".join(f"{count:,} {standing}" for standing, count in counts.most_common())
    return "\n".join(map(printable, [*lines, f"{counted(len(rows), 'value')}: {parts}."]))
