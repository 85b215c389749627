"""Finds the breakpoints of a program, and the steps of a long loop at which they fire."""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from jaxtui.capture.stop_probe import StopProbe
from jaxtui.jax_internals.host_call import call_host
from jaxtui.jax_internals.lanes import Batch
from jaxtui.jax_internals.probe import Lowering, bind_probe
from jaxtui.jax_internals.programs import PROBE, Op, Program
from jaxtui.replay.lines.marks import Mark
from jaxtui.replay.running.evaluate import Loop
from jaxtui.replay.running.staged_loops import next_carry
from jaxtui.replay.running.staging import loop_parts


def probe_keys(program: Program) -> dict[Any, object]:
    """Names for the breakpoints that are the same in another trace of the program."""
    keys: dict[StopProbe, object] = {}
    for op in program.all_ops():
        if op.name == PROBE and isinstance(probe := op.params["probe"], StopProbe):
            place = probe.place.filename, probe.place.lineno
            alike = sum((p.place.filename, p.place.lineno) == place for p in keys)
            keys.setdefault(probe, (*place, alike))
    return keys


def steps_that_fire(loop: Loop, keys: Mapping[Any, object], device: int) -> dict[object, list[int]]:
    """Run the loop compiled, with each breakpoint only telling its step."""
    fired: defaultdict[object, list[int]] = defaultdict(list)
    if not any(op.params.get("probe") in keys for op in loop.body.all_ops()):
        return fired

    def tell(step: Any, op: Op, values: Sequence[Any]) -> Sequence[Any]:
        if key := keys.get(op.params["probe"]):
            axes = jax.sharding.get_abstract_mesh().manual_axes
            is_ours = jax.lax.axis_index(axes) == device if axes else True
            bind_probe(_Teller(fired[key].append), values[0].any() & is_ours, [step])
        return ()

    def run(*values: Any) -> list[Any]:
        def advance(step: Any, carry: list[Any]) -> list[Any]:
            return next_carry(loop.op, values, step, carry, functools.partial(tell, step))

        return list(jax.lax.fori_loop(0, loop.length, advance, loop_parts(loop.op, values)[2]))

    loop.machine.compile(run)(*loop.with_carry(loop.initial))
    jax.effects_barrier()
    return {key: sorted(steps) for key, steps in fired.items()}


@dataclass(frozen=True, eq=False, repr=False)
class _Teller(Mark):
    """`jax.debug.callback` would need a CPU among JAX_PLATFORMS."""

    note: Callable[[int], None]

    def stage(
        self, batch: Batch, condition: Any, arrays: Sequence[Any], where: Lowering
    ) -> Sequence[Any]:
        def on_host(position: Any, step: Any) -> Sequence[Any]:
            self.note(int(step))
            return ()

        def call() -> list[Any]:
            return call_host(on_host, arrays, [], where.placement, ordered=False)

        return list(jax.lax.cond(condition, call, list))
