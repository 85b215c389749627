"""What takes a breakpoint's place in the parts of a replay that run compiled.

XLA cannot fuse across a breakpoint, so without one a loop would not round as the program's did.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from jaxtui.capture.stop_probe import StopProbe
from jaxtui.jax_internals.ir.nodes import Op, ProbeOp
from jaxtui.jax_internals.probes.host_call import call_host
from jaxtui.jax_internals.probes.lanes import Batch
from jaxtui.jax_internals.probes.probe import Lowering, bind_probe


def is_breakpoint(op: Op) -> bool:
    return isinstance(op, ProbeOp) and isinstance(op.probe, StopProbe)


def send(condition: Any, arrays: Sequence[Any], receive: Callable[..., object]) -> None:
    """Call `receive(*arrays)` on the host if the condition holds anywhere.

    `jax.debug.callback` would need a CPU among JAX_PLATFORMS.
    """
    bind_probe(_Sender(receive), condition, arrays)


@dataclass(frozen=True, eq=False)
class _Sender:
    receive: Callable[..., object]
    returns: int = 0
    ordered: bool = False
    is_programs: bool = False

    def __repr__(self) -> str:
        return "a replay's breakpoint"

    def run(self, batch: Batch, condition: Any, arrays: Sequence[Any]) -> Sequence[Any]:
        if condition.any():
            self.receive(*arrays)
        return ()

    def stage(
        self, batch: Batch, condition: Any, arrays: Sequence[Any], where: Lowering
    ) -> Sequence[Any]:
        where.launches()  # So that the launch waits for its callbacks.

        def on_host(position: Any, *values: Any) -> Sequence[Any]:
            self.receive(*values)
            return ()

        def call() -> list[Any]:
            return call_host(on_host, arrays, [], where.placement, ordered=False)

        return list(jax.lax.cond(condition.any(), call, list))

    def without(self, positions: frozenset[int]) -> None:
        """A replay is never differentiated."""
