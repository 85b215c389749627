"""A call, with all that it takes to run it again."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from jaxtui.jax_internals.hooks.launch import Launch
from jaxtui.jax_internals.ir.nodes import Program


@dataclass(frozen=True, eq=False)
class Replayable:
    """What an analysis or a recording starts from, whether the call was compiled or eager."""

    name: str
    program: Program
    arguments: Sequence[Any]
    argument_name: Callable[[int], str]
    output_name: Callable[[int], str]
    results: Sequence[Any] = ()
    """What it really returned, if that is still there."""


def replayable(launch: Launch) -> Replayable:
    return Replayable(
        launch.name, launch.program(), launch.arguments, launch.argument_name, launch.output_name
    )
