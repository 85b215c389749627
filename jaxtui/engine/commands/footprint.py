"""The command `memory`."""

from typing import TYPE_CHECKING

from jaxtui.base.text import counted
from jaxtui.engine.debugger import Debugger
from jaxtui.engine.errors import CommandError
from jaxtui.stops.stop import StopKind

if TYPE_CHECKING:
    from jaxtui.jax_internals.hooks.recent_calls import CompiledFunction

_NONE_KNOWN = "No compiled call is known. Under `jaxtui run`, each one is."


def memory(debugger: Debugger, argument: str) -> None:
    stop = debugger.stop
    if stop.kind is StopKind.OUT_OF_MEMORY and not argument:
        debugger.say("\n".join(stop.why))
        return
    if not debugger.has_program:
        raise CommandError("A dump has figures for memory only if it ran out of it.")
    # Few stops need these, and the first paint would wait for them.
    from jaxtui.inspection.footprint import report

    function, others = _choose(argument)
    width, frames = debugger.width - 1, debugger.live.frames
    if function:
        peak = debugger.scope.run(lambda: report.peak_of(function))
        debugger.write(report.call_lines(function, peak, width))
    else:
        debugger.say(_NONE_KNOWN, "dim")
    debugger.write(debugger.scope.run(lambda: report.alive_lines(frames, width)))
    if others:
        debugger.say(others, "dim")


def _choose(name: str) -> "tuple[CompiledFunction | None, str]":
    """By default it is that of the latest call. Also return a line about the others."""
    from jaxtui.jax_internals.hooks import recent_calls

    compiled = [one for one in recent_calls.compiled_functions() if one.is_users]
    called = [call.function_and_arguments()[0] for call in list(recent_calls.recent)]
    known = [*compiled, *(one for one in called if one.is_users)]
    names = list(dict.fromkeys(one.name for one in known))
    chosen = next((one for one in reversed(known) if name in ("", one.name)), None)
    if name and not chosen:
        hint = f"There are: {', '.join(names)}." if names else _NONE_KNOWN
        raise CommandError(f"No compiled function is called `{name}`. {hint}")
    notes = []
    if chosen and (count := sum(one.name == chosen.name for one in compiled)) > 1:
        notes.append(f"{chosen.name} has {counted(count, 'executable')}; these figures are of one.")
    if chosen and (others := [other for other in names if other != chosen.name]):
        notes.append(f"`memory FUNCTION` tells of {', '.join(others[-8:])}.")
    return chosen, " ".join(notes)
