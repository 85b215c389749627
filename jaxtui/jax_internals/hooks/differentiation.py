"""Lets an observer stand around the backward pass of `jax.grad`, and see its result.

`nnx.grad` and Equinox's `filter_grad` come here too. A `jax.vjp` of the program's own does not.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

from jaxtui.jax_internals.hooks.registry import Patch

Around = Callable[[Sequence[Any], Any, Callable[[], Sequence[Any]]], Sequence[Any]]
"""Gets the differentiated arguments and the loss, and returns what the backward pass returns."""
Observer = Callable[[], Around | None]
"""Is called before the forward pass."""
_observers: list[Observer] = []


def observe(observer: Observer) -> None:
    _observers.append(observer)
    for one in _PATCHES:
        one.install()


def _observed(vjp: Any) -> Any:
    @functools.wraps(vjp)
    def differentiate(function: Any, *primals: Any, **keywords: Any) -> Any:
        is_grad = sys._getframe(1).f_code.co_name == "value_and_grad_f"
        arounds = [around for observer in _observers if is_grad and (around := observer())]
        result, backward, *rest = vjp(function, *primals, **keywords)
        for around in arounds:
            backward = _BackwardPass(backward, functools.partial(around, primals, result))
        return result, backward, *rest

    return differentiate


class _BackwardPass:
    def __init__(self, original: Any, around: Callable[..., Any]) -> None:
        self._original, self._around = original, around

    def __call__(self, cotangent: Any) -> Any:
        return self._around(functools.partial(self._original, cotangent))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


# `grad` calls the first on jax 0.7, and the second later. `jax.vjp` stays the original.
_PATCHES = [Patch(f"jax._src.api:{name}", _observed, is_optional=True) for name in ("_vjp", "vjp")]
