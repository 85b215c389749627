"""Leaves our primitives out where they cannot live, so that the program runs as it would without.

A trace cannot know where it will be used, since JAX keeps it for the next caller. So a probe is
always traced, and is taken out of the jaxpr at the point where something would refuse it.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from jax._src import core, debugging
from jax._src.interpreters import ad, pxla

from jaxtui.link.log import warn_once
from jaxtui.values.imports import when_imported

PROBE, ASIDE = "jaxtui_probe", "jaxtui_aside"
GRADIENT_MARK, GRADIENT_TAP = "jaxtui_gradient_mark", "jaxtui_gradient_tap"
_EFFECTS = frozenset({debugging.debug_effect, debugging.ordered_debug_effect})
# The primitives whose bodies can have no effect, by module, with what the user calls them.
_BODIES = {
    "jax._src.lax.lax": {"reduce_p": "lax.reduce", "composite_p": "lax.composite"},
    "jax._src.lax.windowed_reductions": {"reduce_window_p": "lax.reduce_window"},
    "jax._src.lax.slicing": {"scatter_p": "a scatter"},
    "jax._src.custom_partitioning": {"custom_partitioning_p": "custom_partitioning"},
    "jax._src.pallas.pallas_call": {"pallas_call_p": "a Pallas kernel"},
}


class OptionalPrimitive(core.Primitive):
    """One that a transform from outside JAX's core, such as `jet`, need not know."""

    multiple_results = True

    def __init__(self, name: str, left_out: Callable[..., list[Any]]) -> None:
        """`left_out(operands, **params)` gives the results that stand in for the real ones."""
        super().__init__(name)
        self._left_out = left_out

    def bind_with_trace(self, trace: Any, operands: Any, *rest: Any) -> Any:
        try:
            return super().bind_with_trace(trace, operands, *rest)
        except Exception:
            if type(trace).__module__.startswith(("jax._src.", "jaxtui.")):
                raise
        place = f"the transform of {type(trace).__module__}"
        if probe := rest[-1].get("probe"):
            _tell(probe, place)
        elif rest[-1].get("jaxpr"):
            warn_once(f"a condition cannot be tested in {place}: it is false.")
        return self._left_out(operands, **rest[-1])


def without_probes(jaxpr: Any, place: str = "") -> Any:
    """A jaxpr, open or closed, without probes and what only they need.

    With a `place`, the user is told that they do not work there.
    """
    dropped: list[Any] = []
    bare = _Stripper(dropped).strip(jaxpr)
    for probe in dropped if place else ():
        _tell(probe, place)
    return bare


def silenced(jaxpr: Any) -> Any:
    """The same, and without the program's own `debug.print` and `debug.callback` either."""
    return _Stripper([], drops_prints=True).strip(jaxpr)


def is_jaxpr(value: object) -> bool:
    return type(value).__name__ in ("Jaxpr", "ClosedJaxpr")


def _tell(probe: Any, place: str) -> None:
    if repr(probe):
        warn_once(f"{probe!r} cannot work in {place}, and is left out there. The program goes on.")


class _Stripper:
    def __init__(self, dropped: list[Any], drops_prints: bool = False) -> None:
        self._dropped, self._drops_prints = dropped, drops_prints
        self._done: dict[int, Any] = {}

    def strip(self, value: Any) -> Any:
        """`value` is a jaxpr, or a parameter that may hold some."""
        if isinstance(value, tuple):
            parts = list(map(self.strip, value))
            if all(new is old for new, old in zip(parts, value, strict=True)):
                return value
            return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
        if not is_jaxpr(value) or not _EFFECTS & value.effects:
            return value
        if id(value) not in self._done:
            opened = getattr(value, "jaxpr", value)
            bare = self._strip_open(opened)
            if bare is not opened and value is not opened:  # Newer JAX has one class for both.
                bare = value.replace(jaxpr=bare)
            self._done[id(value)] = value if bare is opened else bare
        return self._done[id(value)]

    def _strip_open(self, jaxpr: Any) -> Any:
        passed: dict[Any, Any] = {}  # A probe's results are its first arrays.

        def source(atom: Any) -> Any:
            return passed.get(atom, atom) if isinstance(atom, core.Var) else atom

        equations, has_changed = [], False
        for equation in jaxpr.eqns:
            operands = list(map(source, equation.invars))
            if equation.primitive.name == PROBE:
                self._dropped.append(equation.params["probe"])
                passed.update(zip(equation.outvars, operands[1:], strict=False))
                has_changed = True
                continue
            if self._drops_prints and equation.primitive.name in ("debug_callback", "debug_print"):
                has_changed = True
                continue
            if equation.primitive.name == GRADIENT_MARK:
                passed.update(zip(equation.outvars, operands, strict=False))
                continue
            params = {name: self.strip(value) for name, value in equation.params.items()}
            effects = equation.effects
            if any(params[name] is not value for name, value in equation.params.items()):
                effects = _effects_left(effects, list(core.jaxprs_in_params(params)))
                has_changed = True
            equations.append(equation.replace(invars=operands, params=params, effects=effects))
        if not has_changed:
            return jaxpr
        results = list(map(source, jaxpr.outvars))
        needed = _needed(equations, results)
        return jaxpr.replace(
            eqns=needed, outvars=results, effects=_effects_left(jaxpr.effects, needed)
        )


def _effects_left(effects: Any, parts: Sequence[Any]) -> Any:
    """The program's own `debug.print` has the same effect as a probe."""
    return effects - (_EFFECTS - {effect for part in parts for effect in part.effects})


def _needed(equations: Sequence[Any], results: Sequence[Any]) -> list[Any]:
    used = {atom for atom in results if isinstance(atom, core.Var)}
    needed = []
    for equation in reversed(equations):
        if equation.effects or not used.isdisjoint(equation.outvars):
            used.update(atom for atom in equation.invars if isinstance(atom, core.Var))
            needed.append(equation)
    return needed[::-1]


@functools.cache
def install() -> None:
    """Each of these acts after its function is traced, so it is in time for the first probe."""
    for name in _BODIES:
        when_imported(name, _strip_bodies)
    when_imported("jax.experimental.sparse.transform", _strip_for_sparsify)
    _strip_for_export()
    _strip_for_transpose()


def _strip_bodies(module: ModuleType) -> None:
    for name, place in _BODIES[module.__name__].items():
        if primitive := getattr(module, name, None):
            primitive.bind = functools.partial(_bind_stripped, primitive.bind, place)


def _bind_stripped(bind: Any, place: str, /, *operands: Any, **params: Any) -> Any:
    return bind(*operands, **{name: without_probes(x, place) for name, x in params.items()})


def _strip_for_sparsify(module: Any) -> None:
    evaluate = module.eval_sparse
    module.eval_sparse = lambda jaxpr, *rest: evaluate(without_probes(jaxpr, "sparsify"), *rest)


def _strip_for_export() -> None:
    lower = pxla.lower_sharding_computation

    @functools.wraps(lower)
    def lower_for_export_too(jaxpr: Any, *arguments: Any, **keywords: Any) -> Any:
        if getattr(keywords.get("lowering_parameters"), "for_export", False):
            jaxpr = without_probes(jaxpr, "jax.export")
        return lower(jaxpr, *arguments, **keywords)

    pxla.lower_sharding_computation = lower_for_export_too


def _strip_for_transpose() -> None:
    """`linear_transpose` never runs its function, and the user's `when=x > 0` is not linear."""
    transpose = ad.backward_pass

    @functools.wraps(transpose)
    def backward_pass(jaxpr: Any, *arguments: Any, **keywords: Any) -> Any:
        if sys._getframe(1).f_code.co_qualname.startswith("linear_transpose."):
            jaxpr = without_probes(jaxpr)
        return transpose(jaxpr, *arguments, **keywords)

    ad.backward_pass = backward_pass
