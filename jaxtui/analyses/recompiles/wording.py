"""The lines of a stop at a recompilation, and the table at exit."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from jaxtui.analyses.recompiles.changes import Cause, Change
from jaxtui.base.text import counted, number, shorten

_SHOWN = 3
_TABLE_ROWS = 20
_FIXES = {
    Cause.NEW_FUNCTION: "Make the function once, outside the loop, and pass what varies as arrays.",
    Cause.SETTING: "Set it once, before the first call.",
    Cause.STRUCTURE: "Give every call the same keys and lengths, with an array in place of None.",
    Cause.KEYWORDS: "Pass each argument in one way, by position or by name.",
    Cause.SHAPE: "Pad to one shape or a few, and mask; or drop the last, smaller batch.",
    Cause.DTYPE: "Give it the same dtype from the start, or cast the result back with `astype`.",
    Cause.WEAK_TYPE: "A Python number is weakly typed. Start from `jnp.asarray(x, dtype)`.",
    Cause.COMMITMENT: "Place it with `jax.device_put` before the first call, as it is later.",
    Cause.SHARDING: "Place it alike for each call, and fix the results' with `out_shardings`.",
    Cause.STATIC_ARGUMENT: "Each value compiles once. If it takes many, pass it as an array.",
    Cause.ATTRIBUTE: "It is static. Hold it as an array (in NNX, in a Variable), or pass it in.",
    Cause.NEW_OBJECT: "It equals only itself. Make it once, or make its class a frozen dataclass.",
    Cause.UNKNOWN: "A guess: `jax.clear_caches` was called, or a static value is NaN.",
}


@dataclass
class Tally:
    """A row of the table."""

    compiles: int = 0
    seconds: float = 0.0
    causes: Counter[str] = field(default_factory=Counter)


def change_line(change: Change) -> str:
    if change.path:
        return f"{change.path}: {change.old} → {change.new} ({change.cause})"
    if change.cause is Cause.NEW_FUNCTION:
        return "It is a new function object on each call, and JAX keeps its programs by object."
    return "jaxtui sees no change in its arguments, or in JAX's settings."


def notices(
    name: str, count: int, seconds: float, changes: Sequence[Change], library: str | None
) -> list[str]:
    """The first change of each cause comes before the second of any.

    `library` is the package that has made the call, if the user has not.
    """
    firsts = list({change.cause: change for change in reversed(changes)}.values())[::-1]
    shown = list(dict.fromkeys([*firsts, *changes]))[:_SHOWN]
    more, fixes = len(changes) - len(shown), dict(_FIXES)
    if library:
        fixes[Cause.NEW_FUNCTION] = (
            f"{library} makes it anew each time. Call that less often, or under `jit`."
        )
    return [
        f"{name} has been compiled {count} times. This time took {number(seconds, 2)} s.",
        *map(change_line, shown),
        *[f"`why` lists {counted(more, 'more change')}."] * bool(more),
        *dict.fromkeys(fixes[change.cause] for change in shown),
    ]


def summary_of(changes: Iterable[Change]) -> list[str]:
    """One phrase for each cause."""
    paths: dict[Cause, list[str]] = {}
    for change in changes:
        paths.setdefault(change.cause, []).append(change.path)
    return [
        f"{cause}{f': {found[0]}' * bool(found[0])}{' and others' * bool(found[1:])}"
        for cause, found in paths.items()
    ]


def table(tallies: dict[str, Tally]) -> list[str]:
    ordered = sorted(tallies.items(), key=lambda item: (not item[1].causes, -item[1].seconds))
    rows = [("function", "compiles", "seconds", "causes")]
    for name, tally in ordered[:_TABLE_ROWS]:
        causes = "; ".join(f"{text} ({n})" for text, n in tally.causes.most_common(_SHOWN))
        rows.append((shorten(name, 40), f"{tally.compiles:,}", f"{tally.seconds:.2f}", causes))
    width = max(len(row[0]) for row in rows)
    lines = [f"   {a:<{width}}  {b:>8}  {c:>8}  {d}".rstrip() for a, b, c, d in rows]
    more = [f"   and {counted(len(ordered) - _TABLE_ROWS, 'other')}"] * bool(ordered[_TABLE_ROWS:])
    again = sum(bool(tally.causes) for tally in tallies.values())
    heading = f"{counted(again, 'function')} compiled again" if again else "nothing compiled again"
    return [f"jaxtui: {heading}.", *(lines if tallies else ()), *more]
