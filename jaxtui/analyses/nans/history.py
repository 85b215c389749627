"""What has been learnt from a function's earlier calls, so that a harmless NaN costs one replay."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxtui.analyses.nans.blame import Finding
from jaxtui.analyses.nans.outputs import bad_elements, count_bad
from jaxtui.analyses.nans.verdict import Verdict
from jaxtui.base.log import warn, warn_once
from jaxtui.engine.breakpoints import Breakpoint
from jaxtui.jax_internals.ir.nodes import Program
from jaxtui.jax_internals.ir.sites import UNKNOWN_LINE, SourceLine


@dataclass(frozen=True)
class _Gaps:
    """How many bad elements an output can have from its source alone."""

    argument: int | None
    """None for a constant."""
    factor: float

    def allow(self, result: Any, arguments: Sequence[Any]) -> bool:
        if math.isinf(self.factor):
            return True
        given = 1 if self.argument is None else count_bad(arguments[self.argument])
        return count_bad(result) <= round(self.factor * given)


@dataclass
class CallHistory:
    """That of one trace of a function."""

    harmless_inputs: set[int] = field(default_factory=set)
    """Their NaNs and infs were not what the last reported NaN was carried in by."""
    breakpoint: Breakpoint | None = None
    program: Program | None = None
    """That of the last replay, with the loops that it has compiled."""
    handled: dict[int, frozenset[int]] = field(default_factory=dict)
    """The outputs that lie beside a finite state, with the arguments that were bad then."""
    _gaps: dict[int, _Gaps] = field(default_factory=dict)

    def is_harmless(self, output: int, results: Sequence[Any], arguments: Sequence[Any]) -> bool:
        if output in self._gaps and self._gaps[output].allow(results[output], arguments):
            return True
        return output in self.handled and self.handled[output] >= bad_elements(arguments).keys()

    def settle(
        self,
        name: str,
        outputs: Mapping[int, tuple[str, Any]],
        arguments: Sequence[Any],
        verdict: Verdict,
    ) -> None:
        """Remember what a replay has found harmless, and say it once."""
        for finding, handler in verdict.handled:
            before = self.handled.get(finding.output, frozenset())
            self.handled[finding.output] = before.union(bad_elements(arguments))
            tell_handled(_birth(finding), handler.site.line)
        new = [finding for finding in verdict.passed_on if finding.output not in self._gaps]
        for finding in verdict.passed_on:
            self._gaps[finding.output] = _gaps_of(finding, outputs[finding.output][1], arguments)
        if names := [outputs[finding.output][0] for finding in new]:
            listed = ", ".join(names[:3]) + (", …" if names[3:] else "")
            warn(
                f"{name} only passes on a NaN or an inf, from an argument or a constant, in"
                f" {listed}. That is no stop until it spreads; --all-nans makes it one."
            )


def tell_handled(birth: str, handler: SourceLine | None) -> None:
    warn_once(
        f"a NaN {birth} is handled at {handler or UNKNOWN_LINE}, so it is no stop; --all-nans"
        " makes it one."
    )


def _birth(finding: Finding) -> str:
    if finding.blamed is None and finding.entry:
        return f"in the argument {finding.hunt.call.argument_name(finding.entry[0])}"
    return f"born at {finding.blamed.op.site.where if finding.blamed else UNKNOWN_LINE}"


def _gaps_of(finding: Finding, result: Any, arguments: Sequence[Any]) -> _Gaps:
    if finding.entry:
        position = finding.entry[0]
        return _Gaps(position, max(1, count_bad(result) / max(count_bad(arguments[position]), 1)))
    source = finding.trail.source
    if source is None or not source.ndim:  # A marker, which the program puts wherever it likes.
        return _Gaps(None, math.inf)
    return _Gaps(None, max(count_bad(source), count_bad(result)))
