"""`jaxtui run`."""

import argparse
import functools
import importlib
import os
import pkgutil
from collections.abc import Iterable, Mapping, Sequence
from types import ModuleType

from jaxtui import analyses
from jaxtui.base.settings import MODES

_DESCRIPTION = """\
Run a program as `python` would, with every jax.debug.breakpoint sent to jaxtui's own capture:
one stop per batch, conditions tested on the device, and current values in the callers."""

_FLAGS = {
    "--step": "let n, s, r, until and back step through compiled code",
    "--layers": "record each module's output and its gradient",
    "--no-post-mortem": "do not stop on an uncaught exception",
}


def add_to(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "run",
        help="run a script or a module under the debugger",
        description=_DESCRIPTION,
        usage="jaxtui run [OPTION ...] (SCRIPT | -m MODULE) [ARGUMENT ...]",
        allow_abbrev=False,
    )
    parser.add_argument(
        "-b",
        dest="breakpoints",
        action="append",
        default=[],
        metavar="WHERE",
        help="stop before 'FILE:LINE' runs, or 'FUNCTION' or 'layers.1.attn' returns;"
        " 'if CONDITION' may follow",
    )
    of_analyses = {flag: text for one in _analyses() for flag, text in one.FLAGS.items()}
    for flag, summary in (of_analyses | _FLAGS).items():
        if choices := _choices().get(flag):
            parser.add_argument(flag, choices=choices, help=summary)
        else:
            parser.add_argument(flag, action="store_true", help=summary)
    parser.add_argument(
        "--ui", choices=MODES, help="where stops appear (default: $JAXTUI_UI, or auto)"
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="the program is a module")
    parser.set_defaults(act=functools.partial(_run, parser))


def split(arguments: list[str]) -> tuple[list[str], list[str]]:
    """All from the program's name on is the program's, whatever it looks like."""
    if arguments[:1] != ["run"]:
        return arguments, []
    position = 1
    while position < len(arguments) and arguments[position].startswith("-"):
        if arguments[position] == "--":
            return arguments[:position], arguments[position + 1 :]
        position += 2 if arguments[position] in ("-b", "--ui", *_choices()) else 1
    return arguments[:position], arguments[position:]


def _run(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    program = options.program
    if not program:
        parser.error("name a script, or a module after -m")
    if not options.is_module and not os.path.exists(program[0]):
        parser.error(f"there is no file {program[0]!r}")

    from jaxtui.base.import_hooks import when_imported
    from jaxtui.capture.install import install
    from jaxtui.capture.layers.hooks import record_everywhere
    from jaxtui.capture.on_demand import break_in
    from jaxtui.cli import launch
    from jaxtui.engine.breakpoint_spec import BreakpointSpec
    from jaxtui.session.planting import planter

    try:
        for text in options.breakpoints:
            planter.add(break_in, BreakpointSpec.parse(text))
    except ValueError as error:
        parser.exit(2, f"jaxtui: {error}\n")
    if options.ui:
        os.environ["JAXTUI_UI"] = options.ui
    install()
    if options.layers:
        record_everywhere()
    asked = {one: _given(options, one.FLAGS) for one in _analyses()}
    if options.step or any(asked.values()):
        when_imported("jax", lambda _: _start_replays(asked))
    launch.report_errors(post_mortem=not options.no_post_mortem)
    (launch.run_module if options.is_module else launch.run_script)(program[0], program[1:])


def _analyses() -> list[ModuleType]:
    folders = pkgutil.iter_modules(analyses.__path__, f"{analyses.__name__}.")
    return [importlib.import_module(folder.name) for folder in folders]


def _choices() -> dict[str, Sequence[str]]:
    """For the analyses' flags that take a value."""
    return {flag: x for one in _analyses() for flag, x in getattr(one, "CHOICES", {}).items()}


def _given(options: argparse.Namespace, flags: Iterable[str]) -> dict[str, object]:
    values = {flag: getattr(options, flag[2:].replace("-", "_")) for flag in flags}
    return {flag: value for flag, value in values.items() if value}


def _start_replays(asked: Mapping[ModuleType, Mapping[str, object]]) -> None:
    from jaxtui.jax_internals.needs import Part, works

    if works(Part.REPLAYS):
        from jaxtui.replay.compiled_steps import offer_steps

        offer_steps()
        for analysis, flags in asked.items():
            if flags:
                analysis.start(flags)
