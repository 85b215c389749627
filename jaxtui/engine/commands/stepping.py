"""Commands that step."""

from jaxtui.engine.commands.arguments import nothing, whole_number
from jaxtui.engine.debugger import Debugger
from jaxtui.engine.errors import CommandError
from jaxtui.engine.resume import Resume, Step
from jaxtui.render.errors import error_chart


def next_line(debugger: Debugger, argument: str) -> Resume | None:
    nothing(argument, "next")
    return debugger.step(Step("next"))


def step(debugger: Debugger, argument: str) -> Resume | None:
    if argument not in ("", "lib"):
        raise CommandError("Use `s`, or `s lib` to enter a library's function too.")
    return debugger.step(Step("step", library=bool(argument)))


def finish(debugger: Debugger, argument: str) -> Resume | None:
    nothing(argument, "return")
    return debugger.step(Step("return"))


def until(debugger: Debugger, argument: str) -> Resume | None:
    line = whole_number(argument, 1, "until 40") if argument else None
    if line is not None and line <= debugger.frame.lineno:
        raise CommandError(
            f"`until` needs a line after this one, which is {debugger.frame.lineno}."
        )
    return debugger.step(Step("until", line))


def back(debugger: Debugger, argument: str) -> Resume | None:
    nothing(argument, "back")
    return debugger.step(Step("back"))


def origin(debugger: Debugger, argument: str) -> None:
    debugger.go_to_origin(argument.partition(".")[0].partition("[")[0])


def nonfinite(debugger: Debugger, argument: str) -> None:
    nothing(argument, "nonfinite")
    debugger.go_to_nonfinite()


def why(debugger: Debugger, argument: str) -> Resume | None:
    if argument:
        resume = debugger.step(Step("why", expression=argument))
        debugger.say_answer()
        return resume
    debugger.restore_why()
    if not debugger.stop.why:
        raise CommandError(
            "`why` explains a stop of `jaxtui run --nans`, or of a comparison. For a value, use"
            " `why EXPR`."
        )
    if (comparison := debugger.stop.comparison) and comparison.curve[1:]:
        width = min(debugger.width, 72)
        debugger.write(error_chart(comparison.curve, width, 6, comparison.blamed))
    debugger.say("\n".join(debugger.stop.why))
    return None
