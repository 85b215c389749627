"""The `jaxtui` command. It leaves importing JAX to the program."""

import argparse
import os
import sys

from jaxtui.values.settings import MODES

_RUN = """\
Run a program as `python` would, with every jax.debug.breakpoint sent to jaxtui's own capture:
one stop per batch, conditions tested on the device, and current values in the callers."""


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(f"jaxtui {version('jaxtui')}")
        parser.exit()


def main() -> None:
    parser = argparse.ArgumentParser(prog="jaxtui", description="A terminal debugger for JAX.")
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    run = parser.add_subparsers(required=True, metavar="COMMAND").add_parser(
        "run",
        help="run a script or a module under the debugger",
        description=_RUN,
        usage="jaxtui run [OPTION ...] (SCRIPT | -m MODULE) [ARGUMENT ...]",
        allow_abbrev=False,
    )
    run.add_argument(
        "-b",
        dest="breakpoints",
        action="append",
        default=[],
        metavar="WHERE",
        help="stop before 'FILE:LINE' runs, or 'FUNCTION' returns; 'if CONDITION' may follow",
    )
    run.add_argument(
        "--layers", action="store_true", help="record each module's output and its gradient"
    )
    run.add_argument(
        "--ui", choices=MODES, help="where stops appear (default: $JAXTUI_UI, or auto)"
    )
    run.add_argument("-m", dest="is_module", action="store_true", help="the program is a module")
    ours, program = _split(sys.argv[1:])
    options = parser.parse_args(ours)
    if not program:
        run.error("name a script, or a module after -m")
    if not options.is_module and not os.path.exists(program[0]):
        run.error(f"there is no file {program[0]!r}")

    from jaxtui import launch
    from jaxtui.capture import layers, lines
    from jaxtui.capture.install import install
    from jaxtui.capture.lines.spec import Spec

    try:
        for text in options.breakpoints:
            lines.add(Spec.parse(text))
    except ValueError as error:
        run.exit(2, f"jaxtui: {error}\n")
    if options.ui:
        os.environ["JAXTUI_UI"] = options.ui
    install()
    if options.layers:
        layers.record_everywhere()
    (launch.run_module if options.is_module else launch.run_script)(program[0], program[1:])


def _split(arguments: list[str]) -> tuple[list[str], list[str]]:
    """All from the program's name on is the program's, whatever it looks like."""
    position = 1
    while position < len(arguments) and arguments[position].startswith("-"):
        if arguments[position] == "--":
            return arguments[:position], arguments[position + 1 :]
        position += 2 if arguments[position] in ("-b", "--ui") else 1
    return arguments[:position], arguments[position:]
