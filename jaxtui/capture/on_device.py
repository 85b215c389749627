"""Turns `when=` into a boolean that the device computes."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtui.engine.scope import compile_expression
from jaxtui.engine.triggers import AN_ARRAY, TROUBLE_WORDS, ConditionError, check_syntax, trouble_in
from jaxtui.engine.variables.structure import arrays_in
from jaxtui.jax_internals import arrays
from jaxtui.jax_internals.aside import aside
from jaxtui.values.objects import is_definition
from jaxtui.values.source import names_in
from jaxtui.values.stop import Frame
from jaxtui.values.text import error_text


@dataclass(frozen=True)
class Test:
    condition: Any
    """A boolean scalar, traced or not."""
    text: str = ""
    """What the condition says, if it was given in words."""
    on_host: str | bool = True
    """What remains to be tested when the values have arrived."""

    def describe(self) -> str:
        """The part of the condition that is compiled in, for the list of breakpoints."""
        return self.text or (AN_ARRAY if arrays.is_tracer(self.condition) else "")


def check_condition(when: Any) -> None:
    """Raise if `when` is of no form that a condition may have."""
    if isinstance(when, str):
        try:
            check_syntax(when)
        except ConditionError as error:
            raise ValueError(str(error)) from None
    elif not isinstance(when, bool) and not (arrays.is_array(when) and when.dtype == bool):
        found = f"an array of {when.dtype}" if arrays.is_array(when) else type(when).__name__
        raise TypeError(
            'when= must be a boolean, a boolean array, "nan", "inf", "nonfinite" or an expression'
            f" in a string, not {found}. A comparison such as `x > 0` gives a boolean array."
        )


def compile_test(when: Any, frame: Frame | None, is_staged: bool) -> Test:
    """`frame` holds tracers. It is None if the stop opens on a frame that the trace cannot use."""
    if not isinstance(when, str):
        return Test(aside(lambda: any_of([when])) if np.ndim(when) else any_of([when]))
    when = when.strip()
    if frame is None:
        return Test(True, on_host=when)
    if when in TROUBLE_WORDS:
        candidates = list(arrays_in(list(frame.variables.values())))
        return Test(aside(lambda: has_trouble(when, candidates)), when)
    try:
        condition = aside(lambda: any_of([evaluate(when, {**frame.globals, **frame.locals})]))
    except NameError as error:
        raise ValueError(f"The condition `{when}` raised {error_text(error)}.") from None
    except Exception:
        return Test(True, on_host=when)
    if is_staged and not arrays.is_tracer(condition) and _reads_a_global(when, frame):
        return Test(True, on_host=when)  # The global may change from call to call.
    return Test(condition, when)


def evaluate(expression: str, names: dict[str, Any]) -> Any:
    return eval(compile_expression(expression), {"jax": jax, "jnp": jnp, "np": np, **names})


def has_trouble(word: str, candidates: Sequence[Any]) -> Any:
    found = []
    for array in candidates:
        if arrays.is_tracer(array):
            if jnp.issubdtype(array.dtype, jnp.inexact):
                found.append(_traced_trouble(array, word))
            continue
        arrays.wait_until_ready(array)
        found.append(bool(trouble_in(array, word)))
    return any_of(found)


def any_of(conditions: Sequence[Any]) -> Any:
    """A Python bool if that much is known now, else a traced scalar."""
    traced = [x if _is_flag(x) else jnp.any(x) for x in conditions if arrays.is_tracer(x)]
    for condition in conditions:
        if not arrays.is_tracer(condition) and (
            np.asarray(condition).any() if arrays.is_array(condition) else condition
        ):
            return True
    return functools.reduce(jnp.logical_or, traced) if traced else False


def _is_flag(array: Any) -> bool:
    return bool(array.dtype == bool and not array.ndim)


def _traced_trouble(array: Any, word: str) -> Any:
    if word == "nonfinite":
        return ~jnp.isfinite(array).all()
    return (jnp.isnan if word == "nan" else jnp.isinf)(array).any()


def _reads_a_global(expression: str, frame: Frame) -> bool:
    return any(
        name in frame.globals
        and name not in frame.locals
        and not is_definition(frame.globals[name])
        for name in names_in(compile_expression(expression))
    )
