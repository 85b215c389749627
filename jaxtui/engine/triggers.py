"""What a breakpoint's keywords ask for, and whether its condition holds."""

import difflib
import operator
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Literal

import numpy as np

from jaxtui.engine.scope import Scope, compile_expression
from jaxtui.engine.variables.structure import arrays_in, safe_repr
from jaxtui.jax_internals import arrays
from jaxtui.values.arrays import Missing, Sampled
from jaxtui.values.numerics.stats import count_trouble
from jaxtui.values.stop import Frame, Stop
from jaxtui.values.text import error_text

TROUBLE_WORDS = ("nan", "inf", "nonfinite")
AN_ARRAY = "an array is true"
KEYWORDS = ("when", "name", "ignore", "every")
_JDB_KEYWORDS = ("stdin", "stdout", "completekey")
_JAX_KEYWORDS = ("num_frames", "filter_frames", "ordered", "token", "backend")


class ConditionError(Exception):
    """A condition cannot be tested. The message says why."""


@dataclass(frozen=True)
class Trigger:
    when: Any = True
    name: str | None = None
    ignore: int = 0
    every: int = 1
    on_device: str = ""
    """A condition that the device has tested already."""
    kind: Literal["breakpoint", "return", "nan", "step"] = "breakpoint"
    line: int | None = None
    """The one that the breakpoint goes by, if it stops on several, as a function's returns do."""


STEP = Trigger(kind="step")
"""For a stop that belongs to no breakpoint."""


@dataclass(frozen=True)
class Verdict:
    holds: bool
    reason: str = ""
    culprit: str | None = None


def read_keywords(keywords: Mapping[str, Any]) -> tuple[Trigger, list[str]]:
    """Return the trigger, and what is wrong with the keywords that it leaves out."""
    valid: dict[str, Any] = {}
    problems = []
    for keyword, value in keywords.items():
        if keyword not in KEYWORDS:
            close = difflib.get_close_matches(keyword, KEYWORDS + _JAX_KEYWORDS, n=1)
            hint = f"Did you mean {close[0]}=?" if close else f"Use {'=, '.join(KEYWORDS)}=."
            problems.append(f"Unknown keyword {keyword}=. {hint}")
        elif value is None:
            continue
        elif keyword == "when" or (keyword == "name" and isinstance(value, str)):
            valid[keyword] = value
        elif keyword == "name":
            problems.append(f"name= must be a string, not {_describe(value)}.")
        else:
            least = 1 if keyword == "every" else 0
            if isinstance(value, int | np.integer) and value >= least:
                valid[keyword] = operator.index(value)
            else:
                problems.append(
                    f"{keyword}= must be a Python integer from {least} up, not {_describe(value)}."
                )
    return Trigger(**valid), problems


def take_jdb_keywords(keywords: dict[str, Any]) -> dict[str, Any] | None:
    """Remove jdb's keywords, and return them if they ask for jdb's voice."""
    jdb = {name: keywords.pop(name) for name in _JDB_KEYWORDS if name in keywords}
    return jdb if jdb.get("stdin") is not None or jdb.get("stdout") is not None else None


def check_syntax(condition: str) -> None:
    try:
        compile_expression(condition)
    except (SyntaxError, ValueError) as error:
        raise ConditionError(
            f"The condition `{condition}` is not a Python expression ({error_text(error)})."
        ) from None


def judge(condition: Any, frame: Frame) -> Verdict:
    if not isinstance(condition, str):
        return Verdict(_constant(condition))
    if condition.strip() in TROUBLE_WORDS:
        return _find_trouble(condition.strip(), frame)
    check_syntax(condition)
    scope = Scope(frame, interrupted=lambda: False)
    try:
        holds = scope.run(lambda: _any(scope.evaluate(condition)))
    except (Exception, SystemExit) as error:
        raise ConditionError(f"The condition `{condition}` raised {error_text(error)}.") from None
    return Verdict(holds, condition.strip(), first_variable(condition, frame))


def judge_stop(condition: Any, stop: Stop) -> tuple[Verdict, Stop]:
    """Test each lane that is still in question, and open the stop on the first that passes."""
    if stop.lanes is None:
        return judge(condition, stop.frames[stop.opening_index]), stop
    verdicts = {
        lane: judge(condition, next(islice(stop.lanes.frames_in(lane), stop.opening_index, None)))
        for lane in stop.lanes.matching
    }
    matching = tuple(lane for lane, verdict in verdicts.items() if verdict.holds)
    if not matching:
        return Verdict(False), stop
    narrowed = replace(stop, lanes=replace(stop.lanes, matching=matching))
    return verdicts[matching[0]], narrowed.in_lane(matching[0])


def trouble_in(array: Any, word: str) -> str:
    """Return "nan" or "inf" if the array holds one that this of the TROUBLE_WORDS asks for."""
    if type(array) is Sampled:
        found = array.summary
    elif isinstance(contents := arrays.read(array), Missing):
        return ""
    else:
        found = count_trouble(contents)
    return "nan" if found.nan and word != "inf" else "inf" if found.inf and word != "nan" else ""


def first_variable(expression: str, frame: Frame) -> str | None:
    return next((n for n in compile_expression(expression).co_names if n in frame.locals), None)


def _constant(condition: Any) -> bool:
    if arrays.is_tracer(condition):
        raise ConditionError(
            "when= is a traced array, and jax.debug.breakpoint cannot pass on its value. Write the"
            ' condition as a string, such as when="loss > 10", or use jaxtui.breakpoint(when).'
        )
    if isinstance(condition, bool):
        return condition
    if arrays.is_array(condition) and condition.dtype == bool:
        return _any(condition)
    raise ConditionError(
        f'when= must be "nan", "inf", "nonfinite" or an expression in a string,'
        f" not {_describe(condition)}."
    )


def _any(result: Any) -> bool:
    return bool(np.asarray(result).any()) if arrays.is_array(result) else bool(result)


def _find_trouble(word: str, frame: Frame) -> Verdict:
    for name, value in frame.variables.items():
        for array in arrays_in(value):
            if found := trouble_in(array, word):
                return Verdict(True, f"{found} in {name}", name)
    return Verdict(False)


def _describe(value: Any) -> str:
    if arrays.is_array(value):
        return f"{'a traced' if arrays.is_tracer(value) else 'an'} array of {value.dtype}"
    return safe_repr(value)
