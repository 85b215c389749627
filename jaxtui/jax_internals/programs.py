"""A jaxpr as a flat list of operations on numbered slots, with no side effects left in it.

Calls are inlined. Loops, branches and `shard_map` stay whole, and have programs of their own.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax._src import core
from jax._src.lax import parallel

from jaxtui.jax_internals.io_answers import Answers
from jaxtui.jax_internals.optional import ASIDE, GRADIENT_MARK, GRADIENT_TAP, silenced
from jaxtui.jax_internals.optional import PROBE as PROBE
from jaxtui.jax_internals.optional import is_jaxpr as is_jaxpr
from jaxtui.jax_internals.sites import Site, is_jax_file

_CALLS = {
    "jit", "pjit", "closed_call", "core_call", "eval_jaxpr", "remat2", "checkpoint",
    "custom_jvp_call", "custom_vjp_call", "custom_vjp_call_jaxpr", "custom_vmap_call", ASIDE,
}  # fmt: skip
# These return their first operands.
_IDENTITIES = {
    PROBE, ASIDE, GRADIENT_MARK, GRADIENT_TAP, "pvary", "sharding_constraint", "layout_constraint",
    "name", "optimization_barrier", "device_put", "stop_gradient", "copy", "stage",
}  # fmt: skip
_BODIES = {
    "scan": ("jaxpr",),
    "while": ("body_jaxpr", "cond_jaxpr"),
    "cond": ("branches",),
    "shard_map": ("jaxpr",),
}


Address = tuple[int, ...]
"""Leads to one run of an operation: a position, then a step or a branch, then a position in that
body, and so on. Without the last position it leads to a run of a body. Earlier runs sort first."""


class Unreplayable(Exception):
    """A call cannot be run again. The message says why."""


@dataclass(eq=False)
class Op:
    name: str
    position: int
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    site: Site
    equation: Any = field(repr=False)
    answers: Answers = field(repr=False)
    bodies: tuple["Program", ...] = field(default=(), repr=False)
    compiled: dict[object, Callable[..., Any]] = field(default_factory=dict, init=False, repr=False)

    @property
    def params(self) -> dict[str, Any]:
        params: dict[str, Any] = self.equation.params
        return params

    @property
    def is_opaque(self) -> bool:
        """It runs code that a replay cannot enter."""
        is_call = self.name.endswith(("callback", "_call"))
        has_code = any(True for _ in core.jaxprs_in_params(self.params))
        return is_call or (has_code and not self.name.startswith(("scatter", "reduce", "select")))

    def program_of(self, jaxpr: Any) -> "Program":
        """For one among its parameters that is not among its bodies."""
        return flatten(jaxpr, self.site, self.answers)

    def loop_counts(self) -> tuple[int, int, int]:
        """How many of a loop's operands are the test's constants, the body's, and the carry."""
        params, total = self.params, len(self.inputs)
        if self.name == "while":
            tested, used = params["cond_nconsts"], params["body_nconsts"]
            return tested, used, total - tested - used
        if "ft_in" in params:
            constants, carry, _ = params["ft_in"].update(self.inputs).unpack()
            return 0, len(list(constants)), len(list(carry))
        return 0, params["num_consts"], params["num_carry"]

    def bind(self, values: Sequence[Any]) -> list[Any]:
        primitive, params = self.equation.primitive, self.params
        if self.name == "io_callback":
            return self.answers.repeat(params["callback"], params["result_avals"], values)
        if self.name == "psum_invariant":  # A replay does not track what varies across devices.
            primitive, params = parallel.psum_p, {"axis_index_groups": None, **params}
        if not _is_jaxs(primitive):  # A library's rule may call the methods of JAX's arrays.
            values = [jax.numpy.asarray(value) for value in values]
        bound = primitive.get_bind_params(params)
        functions, params = bound if isinstance(bound, tuple) else ((), bound)
        with self.equation.ctx.manager:
            results = primitive.bind(*functions, *values, **params)
        return list(results) if primitive.multiple_results else [results]


@dataclass(eq=False)
class Program:
    ops: list[Op] = field(default_factory=list)
    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()
    constants: dict[int, Any] = field(default_factory=dict)
    builtin_constants: set[int] = field(default_factory=set)
    """Those that JAX's own functions bring along."""
    types: list[Any] = field(default_factory=list)

    @functools.cached_property
    def producers(self) -> dict[int, int]:
        """For each slot, the position of the operation that fills it."""
        return {slot: position for position, op in enumerate(self.ops) for slot in op.outputs}

    @functools.cached_property
    def last_uses(self) -> dict[int, int]:
        uses = {slot: position for position, op in enumerate(self.ops) for slot in op.inputs}
        return uses | dict.fromkeys(self.outputs, len(self.ops))

    def producer(self, slot: int) -> Op | None:
        return self.ops[self.producers[slot]] if slot in self.producers else None

    def all_ops(self) -> Iterator[Op]:
        for op in self.ops:
            yield op
            for body in op.bodies:
                yield from body.all_ops()


def flatten(jaxpr: Any, site: Site, answers: Answers) -> Program:
    builder = ProgramBuilder(answers)
    inputs = [builder.new_slot(variable.aval) for variable in _inputs_of(jaxpr)]
    return builder.finish(inputs, builder.inline(jaxpr, inputs, site))


class ProgramBuilder:
    def __init__(self, answers: Answers) -> None:
        self._program, self._answers = Program(), answers

    def new_slot(self, aval: Any) -> int:
        if "Ref" in type(aval).__name__:
            raise Unreplayable("it uses a Ref, which changes in place")
        self._program.types.append(aval)
        return len(self._program.types) - 1

    def constant(self, value: Any, aval: Any, site: Site) -> int:
        slot = self.new_slot(aval)
        self._program.constants[slot] = as_type(value, aval)
        if site.builtins:
            self._program.builtin_constants.add(slot)
        return slot

    def finish(self, inputs: Sequence[int], outputs: Sequence[int]) -> Program:
        self._program.inputs, self._program.outputs = tuple(inputs), tuple(outputs)
        return self._program

    def inline(self, closed: Any, inputs: Sequence[int], around: Site) -> list[int]:
        jaxpr, constants = _opened(closed)
        slots = dict(zip(_inputs_of(closed), inputs, strict=True))
        for variable, value in zip(jaxpr.constvars, constants, strict=False):
            slots[variable] = self.constant(value, variable.aval, around)

        def slot_of(atom: Any) -> int:
            is_literal = isinstance(atom, core.Literal)
            return self.constant(atom.val, atom.aval, around) if is_literal else slots[atom]

        for equation in jaxpr.eqns:
            outputs = self.add(equation, [slot_of(atom) for atom in equation.invars], around)
            slots.update(zip(equation.outvars, outputs, strict=True))
        return [slot_of(atom) for atom in jaxpr.outvars]

    def add(self, equation: Any, inputs: Sequence[int], around: Site) -> Sequence[int]:
        name, params = equation.primitive.name, equation.params
        if name in _CALLS and (called := next(_jaxprs_in(params), None)):
            builtin = params["name"] if "name" in params and not is_users(called) else ""
            return self.inline(called, inputs, Site(equation.source_info, around, builtin))
        site = Site(equation.source_info, around)
        if name == PROBE:
            self._append(name, inputs, (), site, equation)
            return inputs[1 : 1 + len(equation.outvars)]
        if name in _IDENTITIES or not (equation.outvars or name in _BODIES):
            return inputs[: len(equation.outvars)]  # With no results, it can only be an effect.
        if name == "io_callback" and not self._answers.can_repeat(params["callback"]):
            raise Unreplayable("an io_callback gave different results for the same arguments")
        jaxprs = _jaxprs_in({key: params[key] for key in _BODIES.get(name, ())})
        bodies = tuple(flatten(jaxpr, site, self._answers) for jaxpr in jaxprs)
        outputs = tuple(self.new_slot(variable.aval) for variable in equation.outvars)
        if equation.effects and not bodies:  # Such as a solver, with a breakpoint in its operator.
            equation = equation.replace(params={k: silenced(x) for k, x in params.items()})
        self._append(name, inputs, outputs, site, equation, bodies)
        return outputs

    def _append(
        self,
        name: str,
        inputs: Sequence[int],
        outputs: tuple[int, ...],
        site: Site,
        equation: Any,
        bodies: tuple[Program, ...] = (),
    ) -> None:
        ops = self._program.ops
        ops.append(
            Op(name, len(ops), tuple(inputs), outputs, site, equation, self._answers, bodies)
        )


def _is_jaxs(primitive: Any) -> bool:
    rule = getattr(primitive.impl, "func", primitive.impl)
    return str(getattr(rule, "__module__", "")).startswith("jax.")


def as_type(value: Any, aval: Any) -> Any:
    """A Python number or a NumPy array, in the dtype that JAX gave it."""
    if isinstance(value, jax.Array) or not isinstance(getattr(aval, "dtype", None), np.dtype):
        return value
    with np.errstate(all="ignore"):
        return np.asarray(value).astype(aval.dtype, copy=False)


def is_users(closed: Any) -> bool:
    """False for the trace of one of JAX's own functions, such as `jnp.std`."""
    jaxpr = _opened(closed)[0]
    filename = jaxpr.debug_info.func_filename
    if filename and not is_jax_file(filename):
        return True
    # `pmap`, `lax.map` and an eager `lax.scan` are JAX's functions around the user's.
    around = (equation for equation in jaxpr.eqns if equation.primitive.name in _BODIES)
    bodies = [body for e in around for body in _jaxprs_in(e.params)] if filename else [jaxpr]
    inside = (e for body in bodies for inner in jaxprs_within(body) for e in inner.eqns)
    return any(Site(equation.source_info).line for equation in inside)


def jaxprs_within(closed: Any) -> Iterator[Any]:
    """This jaxpr and every one inside it, each once."""
    seen, pending = set(), [_opened(closed)[0]]
    while pending:
        if id(jaxpr := pending.pop()) not in seen:
            seen.add(id(jaxpr))
            yield jaxpr
            pending += [inner for e in jaxpr.eqns for inner in core.jaxprs_in_params(e.params)]


def _inputs_of(closed: Any) -> list[Any]:
    """An open jaxpr has no values for its constants."""
    jaxpr, constants = _opened(closed)
    return [*jaxpr.constvars[len(constants) :], *jaxpr.invars]


def _opened(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    return (jaxpr.jaxpr, jaxpr.consts) if hasattr(jaxpr, "consts") else (jaxpr, ())


def _jaxprs_in(params: dict[str, Any]) -> Iterator[Any]:
    for value in params.values():
        for item in value if isinstance(value, tuple) else (value,):
            if is_jaxpr(item):
                yield item
