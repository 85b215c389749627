"""Where the debugger runs JAX while the program's own client is busy with a stop."""

import functools
from collections.abc import Callable
from typing import TypeVar

from jaxtui.base.threads import run_aside
from jaxtui.jax_internals.workbench import Workbench

T = TypeVar("T")

workbench = functools.cache(Workbench)


def on_workbench(work: Callable[[], T], interrupted: Callable[[], bool] = lambda: False) -> T:
    """Run anything that may call JAX. So may the user's flatten functions and reprs."""

    def run() -> T:
        with workbench().in_use():
            return work()

    return run_aside(run, interrupted)
