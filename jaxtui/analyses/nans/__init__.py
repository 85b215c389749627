"""Notices a NaN in a call's outputs, follows it back to its birth, and stops there.

Launches come in through `guard`, and single functions through `functions`. `checker` decides
what is worth a replay, and `explain` makes a `Report` of one. Start with `explain`.
"""

from collections.abc import Collection

FLAGS = {
    "--nans": "when a jitted call returns a NaN, stop on the line that made it; implies --step",
    "--infs": "the same, for an inf too",
}


def start(flags: Collection[str]) -> None:
    from jaxtui.analyses.nans.guard import guard_everywhere

    guard_everywhere(infs="--infs" in flags)
