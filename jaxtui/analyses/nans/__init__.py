"""Notices a NaN in a call's outputs, follows it back to its birth, and stops there.

Launches come in through `guard`, eager operations through `eager`, and single functions through
`functions`. `checker` decides what is worth a replay, and `explain` makes a `Report` of one. Start
with `explain`.
"""

from collections.abc import Collection

FLAGS = {
    "--nans": "when a NaN does harm, stop on the line that made it; implies --step",
    "--infs": "the same, for an inf too",
    "--all-nans": "the same, also for a NaN that the program handles or only passes on",
}


def start(flags: Collection[str]) -> None:
    from jaxtui.analyses.nans.guard import guard_everywhere

    guard_everywhere(infs="--infs" in flags, is_strict="--all-nans" in flags)
