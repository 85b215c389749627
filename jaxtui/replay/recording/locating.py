"""Finds where in a call its breakpoints really fired, and what the call held there.

One operation at a time, a loop may round its way to another iteration than the compiled call
stopped in. So the call is run compiled once more, with each breakpoint only telling its address.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxtui.base import progress
from jaxtui.capture.stop_probe import StopProbe
from jaxtui.jax_internals import arrays
from jaxtui.jax_internals.ir.nodes import Address, Cond, Loop, Op, Program, Unreplayable
from jaxtui.replay.call import Replayable
from jaxtui.replay.walker.staging import Route, stage_program
from jaxtui.replay.walker.stand_ins import is_breakpoint, send
from jaxtui.session.held_call import Firing

_OUT_OF_REACH = "the stop is in a loop's test or a library's kernel, where a replay has no lines"


@dataclass
class CompiledFacts:
    """What is known of the compiled call, in terms of a program that replays it."""

    addresses: dict[Firing, Address] = field(default_factory=dict)
    """Those of the firings that were found."""
    values: defaultdict[Address, dict[int, Any]] = field(default_factory=lambda: defaultdict(dict))
    """For one run of a body, what some of its slots held."""

    def note(self, program: Program, address: Address, operands: Mapping[int, Any]) -> None:
        """The operation at this address had these operands, by position."""
        *around, (_, op) = _along(program, address)
        known = {op.inputs[at]: value for at, value in operands.items()}
        for depth, (_, outer) in reversed(list(enumerate(around))):
            self.values[address[: 2 * depth + 2]].update(known)
            # What the body was only handed is the same value outside it.
            which = address[2 * depth + 1]
            handed = dict(zip(outer.body_at(which).inputs, outer.handed_in, strict=False))
            known = {handed[slot]: value for slot, value in known.items() if slot in handed}
            if isinstance(outer, Cond):
                known[outer.inputs[0]] = np.int32(which)
        self.values[()].update(known)


def breakpoint_keys(program: Program) -> dict[Any, object]:
    """Names for the breakpoints that are the same in another trace of the program."""
    keys: dict[Any, object] = {}
    for probe in (probe for probe in program.probes() if isinstance(probe, StopProbe)):
        place = probe.place.filename, probe.place.lineno
        alike = sum((p.place.filename, p.place.lineno) == place for p in keys)
        keys.setdefault(probe, (*place, alike))
    return keys


def compiled_facts(
    original: Program,
    call: Replayable,
    focus: Firing | None,
    later: Sequence[Firing],
    counts: Mapping[Any, int],
) -> CompiledFacts:
    """The firings are of one device. `focus` is where the user is, if that is at a stop.

    `counts` tells how often each of the original's breakpoints fired there in all.
    """
    marked, firings = call.program, [*filter(None, [focus]), *later]
    keys, twins = breakpoint_keys(original), breakpoint_keys(marked)
    places: defaultdict[object, list[Address]] = defaultdict(list)
    for address, op in _breakpoints(marked):
        places[twins[op.params["probe"]]].append(address)
    if focus and not places[keys.get(focus.probe)]:
        raise Unreplayable(_OUT_OF_REACH)
    # A breakpoint that is in no loop, and fired wherever it stands, needs no search.
    is_plain = all(
        len(found := places[keys.get(firing.probe)]) == counts[firing.probe]
        and not any(isinstance(op, Loop) for address in found for _, op in _along(marked, address))
        for firing in firings
        if places[keys.get(firing.probe)]
    )
    witness = None if is_plain else _Locator(marked, call.arguments, twins, firings[0].device)
    places = witness.firings() if witness else places
    known = CompiledFacts()
    for firing in firings:
        # With another count, a firing's number does not tell which of them it is.
        if len(found := places[keys.get(firing.probe)]) == counts[firing.probe]:
            known.addresses[firing] = found[firing.number]
    if witness and focus and focus.number < len(found := places[keys.get(focus.probe)]):
        *loops, (_, seen) = witness.operands_at(found[focus.number])
        if all(map(_is_same, focus.arrays, seen[1:])):
            known.addresses[focus] = found[focus.number]
            for address, operands in loops:
                known.note(marked, address, dict(enumerate(operands)))
    for firing, address in known.addresses.items():
        real = firing.arrays if _fits(firing, marked, address) else ()
        known.note(marked, address, {at: x for at, x in enumerate(real, 1) if x is not None})
    return known


class _Locator:
    def __init__(
        self, program: Program, arguments: Sequence[Any], keys: Mapping[Any, object], device: int
    ) -> None:
        progress.stage("finding the stop in it")
        self._arguments, self._keys, self._device = arguments, keys, device
        self._depth = max((len(address) for address, _ in _breakpoints(program)), default=0)
        self._fired: defaultdict[object, list[Address]] = defaultdict(list)
        self._seen: list[tuple[Address, Sequence[Any]]] = []

        def run(wanted: Any, *values: Any) -> list[Any]:
            route = Route(functools.partial(self._tell, wanted))
            return stage_program(program, *values, route=route)

        self._compiled = jax.jit(run)

    def firings(self) -> defaultdict[object, list[Address]]:
        """For each breakpoint, in the order of the program."""
        self._run(())
        return defaultdict(list, {key: sorted(found) for key, found in self._fired.items()})

    def operands_at(self, address: Address) -> list[tuple[Address, Sequence[Any]]]:
        """Those of each loop around a firing, outermost first, and then its own."""
        self._run(address)
        return self._seen

    def _run(self, wanted: Address) -> None:
        padded = np.array([*wanted, *[-1] * (self._depth - len(wanted))], np.int32)
        jax.block_until_ready(self._compiled(padded, *self._arguments))
        jax.effects_barrier()

    def _tell(self, wanted: Any, op: Op, values: Sequence[Any], route: Route) -> None:
        key, address = self._keys[op.params["probe"]], (*route.address, op.position)
        here = jax.numpy.stack([jax.numpy.asarray(part, np.int32) for part in address])
        axes = jax.sharding.get_abstract_mesh().manual_axes
        is_ours = jax.lax.axis_index(axes) == self._device if axes else True

        def note(here: Any, *_: Any) -> None:
            self._fired[key].append(tuple(here.tolist()))

        send(values[0].any() & is_ours, [here, *values[1:]], note)

        groups = [*route.loops, (len(address), values)]
        # A callback cannot take a key, and a replay does not round one.
        plain = [[np.False_ if arrays.is_key(x) else x for x in group] for _, group in groups]
        sizes = [(length, len(group)) for length, group in groups]

        def keep(here: Any, *flat: Any) -> None:
            rest = map(np.array, flat)
            at = tuple(here.tolist())
            self._seen = [(at[:length], [next(rest) for _ in range(n)]) for length, n in sizes]

        is_wanted = (here == wanted[: len(address)]).all() & is_ours
        send(is_wanted, [here, *(x for group in plain for x in group)], keep)


def _breakpoints(program: Program, prefix: Address = ()) -> Iterator[tuple[Address, Op]]:
    """In a loop, the address is that of the first step. The test of a `while_loop` has no lines."""
    for op in program.ops:
        if is_breakpoint(op):
            yield (*prefix, op.position), op
        for which, body in enumerate(op.bodies[:1] if isinstance(op, Loop) else op.bodies):
            yield from _breakpoints(body, (*prefix, op.position, which))


def _along(program: Program, address: Address) -> list[tuple[Program, Op]]:
    """The operations that lead to an address, outermost first, each with the body that it is in."""
    chain = [(program, program.ops[address[0]])]
    for which, position in zip(address[1::2], address[2::2], strict=True):
        body = chain[-1][1].body_at(which)
        chain.append((body, body.ops[position]))
    return chain


def _fits(firing: Firing, program: Program, address: Address) -> bool:
    """Whether the second trace has captured the same arrays as the first."""
    body, op = _along(program, address)[-1]
    types = [body.types[slot] for slot in op.inputs[1:]]
    return len(types) == len(firing.arrays) and all(
        array is None or (array.shape, array.dtype) == (kind.shape, kind.dtype)
        for array, kind in zip(firing.arrays, types, strict=True)
    )


def _is_same(real: Any, seen: Any) -> bool:
    return real is None or bool(real.tobytes() == seen.tobytes())
