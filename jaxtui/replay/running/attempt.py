"""The conditions under which a replay runs, and the words for one that has failed."""

import contextlib
from collections.abc import Iterator

from jaxtui.jax_internals import interception
from jaxtui.jax_internals.probe import muted
from jaxtui.jax_internals.programs import Unreplayable
from jaxtui.jax_internals.workbench import own_arithmetic
from jaxtui.values.text import error_line


@contextlib.contextmanager
def replaying() -> Iterator[None]:
    """A replay is free of the checks that the program has asked for, and of ours."""
    with own_arithmetic(), muted(), interception.unwatched():
        yield


def reason_for(error: Exception) -> str:
    return str(error) if isinstance(error, Unreplayable) else error_line(error)
