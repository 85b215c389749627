"""The text of `jaxtui show`: what one would ask first at the prompt."""

from jaxtui.dumps.shelf import Shelf
from jaxtui.engine.commands.stack import listing
from jaxtui.engine.console import Console
from jaxtui.engine.dump_pause import DumpPause
from jaxtui.engine.memory import Memory
from jaxtui.engine.report import all_troubles, trouble_lines
from jaxtui.values.text import counted, plain, printable

_TROUBLE_LINES = 40


def report_of(shelf: Shelf) -> str:
    pause = DumpPause(shelf, 0, Memory())
    stop, place = pause.stop, pause.stop.place

    def answer(command: str) -> list[str]:
        lines: list[str] = []
        pause.write = lambda written: lines.extend(map(plain, written))
        Console(pause).run(command)
        return lines

    opening = [stop.header, *stop.context, *stop.notices]
    if stop.lanes:
        opening.append(stop.lanes.overview)
    if timeline := stop.timeline:
        length = counted(len(timeline.moments), "step")
        opening.append(f"It holds a recording of {length}, which `jaxtui open` can step through.")
    troubles = trouble_lines(stop, all_troubles(stop), _TROUBLE_LINES)
    sections = {
        "Source": list(map(plain, listing(place, place.lineno - 4, place.lineno + 2))),
        "NaN and inf": [line.lstrip() for line in troubles] or ["None in what was saved."],
        "Why": list(stop.why),
        f"Variables of {printable(pause.frame.function)}": answer("tree"),
        "Watches": answer("history") if stop.curves else [],
        "Layers": answer("layers") if stop.layers else [],
        "Frames, innermost last": answer("where"),
    }
    blocks = [
        [title, *(f"  {line}".rstrip() for line in lines)]
        for title, lines in sections.items()
        if lines
    ]
    return "\n\n".join("\n".join(block) for block in [opening, *blocks])
