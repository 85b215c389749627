"""The command that saves a stop."""

import os
import shlex

from jaxtui.base.text import size
from jaxtui.dumps.container import SUFFIX
from jaxtui.dumps.writing.dump import write_dump
from jaxtui.dumps.writing.folder import dump_folder, new_path
from jaxtui.engine.commands.arguments import write_or_ask
from jaxtui.engine.debugger import Debugger
from jaxtui.engine.errors import CommandError


def dump(debugger: Debugger, argument: str) -> None:
    is_quoted = len(argument) > 1 and argument[0] == argument[-1] in "'\""
    chosen = os.path.expanduser(argument[1:-1] if is_quoted else argument)
    if os.path.isdir(chosen):
        raise CommandError(f"{chosen} is a folder. Name a file, as in `dump nan{SUFFIX}`.")
    chosen += SUFFIX if chosen and not chosen.endswith(SUFFIX) else ""
    is_live = debugger.is_at_live_stop  # An earlier stop has one lane only.
    stop = debugger.live if is_live else debugger.stop

    def write() -> None:
        try:
            path = os.path.abspath(chosen) if chosen else new_path(stop)
            debugger.scope.run(lambda: write_dump(stop, path, all_lanes=is_live))
        except OSError as error:
            place = chosen or f"A dump in {dump_folder()}"
            raise CommandError(f"{place} was not written: {error.strerror}.") from None
        debugger.say(f"Saved {size(os.path.getsize(path))}. Open it with:")
        debugger.say(f"jaxtui open {shlex.quote(path)}", "name")

    write_or_ask(debugger, chosen, write)
