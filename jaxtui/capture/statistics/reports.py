"""Sends the statistics of arrays to the host, from wherever they are computed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxtui.base.faults import faults_reported
from jaxtui.base.subnormals import subnormals_kept
from jaxtui.capture.statistics import device_moments
from jaxtui.capture.statistics.records import eager_records, stage_records
from jaxtui.inspection.numerics import stats
from jaxtui.jax_internals.arrays import is_tracer
from jaxtui.jax_internals.probes.host_call import call_host
from jaxtui.jax_internals.probes.lanes import Batch
from jaxtui.jax_internals.probes.probe import Lowering, bind_probe
from jaxtui.jax_internals.settings import own_arithmetic, under_mesh
from jaxtui.stops.summary import Summary

Receiver = Callable[[Summary, int, object], None]
"""Gets the summary, the device's position, and the launch, or None in eager code."""


def report(leaves: Sequence[Any], receive: Receiver, subject: str) -> None:
    """One summary covers all the leaves and all `vmap` lanes. `subject` names it in warnings."""
    on_device = [leaf for leaf in leaves if _is_jax(leaf)]
    # JAX would round NumPy's float64, and Python's, to float32.
    known = [stats.measure(np.asarray(leaf)) for leaf in leaves if not _is_jax(leaf)]
    bind_probe(_Reporter(receive, subject, known), True, on_device)


@dataclass(frozen=True, eq=False)
class _Reporter:
    """A probe that reduces its arrays when it is compiled, so that no transform sees that."""

    receive: Receiver
    subject: str
    known: Sequence[Summary]
    """Of the leaves that are on the host already."""
    returns: int = 0
    ordered: bool = False
    is_programs: bool = True

    def __repr__(self) -> str:
        return self.subject

    def run(self, batch: Batch, condition: Any, arrays: Sequence[Any]) -> Sequence[Any]:
        with own_arithmetic(arrays), under_mesh(None):
            records = [some for array in arrays for some in eager_records(array)]
        self._deliver(records, len(arrays), 0, None)
        return ()

    def stage(
        self, batch: Batch, condition: Any, arrays: Sequence[Any], where: Lowering
    ) -> Sequence[Any]:
        launches = where.launches()
        receipt = [] if where.placement.automatic_axes else [np.array(True)]

        # Each argument of a callback has its price, so all leaves travel as one.
        table, counted = stage_records(arrays, where.placement)
        count = len(arrays)

        def on_host(position: Any, table: Any) -> Sequence[Any]:
            self._deliver([counted(table)], count, int(position), launches.current)
            return receipt

        # The condition is true, once the probe before this one has run.
        return call_host(on_host, [table * condition], receipt, where.placement, ordered=False)

    def without(self, positions: frozenset[int]) -> None:
        """A tangent that never gets a value has no statistics."""

    def _deliver(self, records: Sequence[Any], count: int, device: int, launch: object) -> None:
        with faults_reported("keep statistics"), subnormals_kept():
            summary = stats.combined([device_moments.merge(records), *self.known])
            self.receive(replace(summary, arrays=count + len(self.known)), device, launch)


def _is_jax(leaf: Any) -> bool:
    return is_tracer(leaf) or isinstance(leaf, jax.Array)
