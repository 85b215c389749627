"""`jaxtui run`."""

import argparse
import functools
import os

from jaxtui.values.settings import MODES

_DESCRIPTION = """\
Run a program as `python` would, with every jax.debug.breakpoint sent to jaxtui's own capture:
one stop per batch, conditions tested on the device, and current values in the callers."""

_FLAGS = {
    "--nans": "when a jitted call returns a NaN, stop on the line that made it; implies --step",
    "--infs": "the same, for an inf too",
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
        help="stop before 'FILE:LINE' runs, or 'FUNCTION' returns; 'if CONDITION' may follow",
    )
    for flag, summary in _FLAGS.items():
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
        position += 2 if arguments[position] in ("-b", "--ui") else 1
    return arguments[:position], arguments[position:]


def _run(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    program = options.program
    if not program:
        parser.error("name a script, or a module after -m")
    if not options.is_module and not os.path.exists(program[0]):
        parser.error(f"there is no file {program[0]!r}")

    from jaxtui import launch
    from jaxtui.capture import layers, lines
    from jaxtui.capture.install import install
    from jaxtui.capture.lines.spec import Spec
    from jaxtui.values.imports import when_imported

    try:
        for text in options.breakpoints:
            lines.add(Spec.parse(text))
    except ValueError as error:
        parser.exit(2, f"jaxtui: {error}\n")
    if options.ui:
        os.environ["JAXTUI_UI"] = options.ui
    install()
    if options.layers:
        layers.record_everywhere()
    if options.nans or options.infs or options.step:
        when_imported("jax", lambda _: _guard(options.nans, options.infs))
    launch.report_errors(post_mortem=not options.no_post_mortem)
    (launch.run_module if options.is_module else launch.run_script)(program[0], program[1:])


def _guard(nans: bool, infs: bool) -> None:
    from jaxtui.jax_internals.needs import Part, works

    if works(Part.REPLAYS):
        from jaxtui.replay.guard import guard_everywhere

        guard_everywhere(nans, infs)
