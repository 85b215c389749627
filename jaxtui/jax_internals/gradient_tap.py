"""An identity that reports the gradient which flows back through it.

`custom_vjp` could do that too, but it would rule out forward mode.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax._src import core
from jax._src.interpreters import ad, batching, mlir

from jaxtui.jax_internals.lanes import Batch

Report = Callable[[dict[int, Any], Sequence[Any]], None]
"""Gets the gradients by position, for the arrays that have one, and the kept values."""


def tap_gradients(arrays: Sequence[Any], keep: Sequence[Any], report: Report) -> list[Any]:
    """Return `arrays`. In the backward pass, call `report` for one lane at a time."""

    @jax.custom_jvp
    def identity(arrays: list[Any], keep: list[Any]) -> list[Any]:
        return arrays

    def rule(primals: Any, all_tangents: Any) -> Any:
        (arrays, keep), tangents = primals, list(all_tangents[0])
        # Tapping a zero would make JAX differentiate code that it had no need to.
        zero = jax.custom_derivatives.SymbolicZero
        live = tuple(i for i, tangent in enumerate(tangents) if not isinstance(tangent, zero))
        operands = [*(tangents[i] for i in live), *keep]
        if live:
            tapped = _tap_p.bind(*operands, report=report, live=live, batch=Batch.of(operands))
            for position, tangent in zip(live, tapped, strict=True):
                tangents[position] = tangent
        return arrays, tangents

    identity.defjvp(rule, symbolic_zeros=True)
    return list(identity(list(arrays), jax.lax.stop_gradient(list(keep))))


def _tangents(*operands: Any, report: Report, live: tuple[int, ...], batch: Batch) -> list[Any]:
    return list(operands[: len(live)])


def _batch(axis: Any, operands: Any, dims: Any, *, batch: Batch, **params: Any) -> Any:
    batch, operands = batch.extended(axis, operands, dims)
    results = _tap_p.bind(*operands, batch=batch, **params)
    return results, [None if dim is None else 0 for dim in dims[: len(results)]]


def _jvp(primals: Any, tangents: Any, **params: Any) -> Any:
    results = _tap_p.bind(*primals, **params)
    return results, list(tangents[: len(results)])


def _transpose(
    cotangents: Any, *operands: Any, report: Report, live: tuple[int, ...], batch: Batch
) -> list[Any]:
    def report_lane(*arrays: Any) -> None:
        report(dict(zip(live, arrays, strict=False)), arrays[len(live) :])

    kept = operands[len(live) :]
    if not all(isinstance(cotangent, ad.Zero) for cotangent in cotangents):
        batch.per_lane(report_lane)(*map(ad.instantiate_zeros, cotangents), *kept)
    pairs = zip(cotangents, operands, strict=False)
    return [ct if ad.is_undefined_primal(x) else None for ct, x in pairs] + [None] * len(kept)


_tap_p = core.Primitive("jaxtui_gradient_tap")
_tap_p.multiple_results = True
_tap_p.def_impl(_tangents)
_tap_p.def_abstract_eval(_tangents)
mlir.register_lowering(_tap_p, lambda context, *operands, **params: _tangents(*operands, **params))
batching.fancy_primitive_batchers[_tap_p] = _batch
ad.primitive_jvps[_tap_p] = _jvp
ad.primitive_transposes[_tap_p] = _transpose
