"""The command that shows what `jaxtui.watch` has recorded."""

from jaxtui.engine.pause import CommandError, Pause
from jaxtui.values.render import trouble, value_range
from jaxtui.values.summary import Summary
from jaxtui.values.text import Line, counted, joined, number, printable

_ROWS = 10


def history(pause: Pause, argument: str) -> None:
    everything = pause.breakpoints.watches.copy()
    chosen = {key: series for key, series in everything.items() if argument in ("", key[0])}
    if not chosen:
        names = ", ".join(dict.fromkeys(name for name, _ in everything))
        known = f"These are: {names}." if names else 'Add `x = jaxtui.watch(x, "x")` to the code.'
        raise CommandError(
            f"{f'`{argument}` is not' if argument else 'Nothing is'} watched. {known}"
        )
    for (name, subject), series in chosen.items():
        heading: list[Line] = [
            [(printable(name), "name"), (f" {subject}", "kind")],
            [(counted(series.count, "record"), "dim")],
        ]
        if series.first_trouble is not None:
            heading.append([(f"first NaN or inf in record {series.first_trouble}", "trouble")])
        latest = list(series.entries)[-_ROWS if argument else -1 :]
        numbered = enumerate(latest, series.count - len(latest))
        pause.write([joined(heading), *(_row(index, summary) for index, summary in numbered)])


def _row(index: int, summary: Summary) -> Line:
    parts: list[Line] = [[(f"{index:>7}", "dim")]]
    if spread := summary.spread:
        parts += [
            [("μ ", "dim"), (f"{number(spread.mean):<9}", "plain")],
            [("σ ", "dim"), (f"{number(spread.deviation):<9}", "plain")],
            [(value_range(spread, 3), "dim")],
        ]
    return joined([*parts, trouble(summary)])
