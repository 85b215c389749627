"""The one table of keys. The bindings, the footer, help and the palette come from it."""

from dataclasses import dataclass

from textual.binding import Binding, BindingType


@dataclass(frozen=True)
class Key:
    keys: str
    label: str
    summary: str
    action: str = ""
    """Empty if a pane or the app binds the key, and the table only describes it."""
    hint: str = ""
    """Its word in the footer."""


@dataclass(frozen=True)
class Hint:
    key: str
    label: str
    meaning: str


KEYS = (
    Key("c", "c", "Continue", "command('continue')", "continue"),
    Key("p", "p", "Print an expression", "type('p ')", "print"),
    Key("u", "u", "Up to the caller's frame", "frame(1)", "up"),
    Key("d", "d", "Down towards the breakpoint", "frame(-1)", "down"),
    Key("left_square_bracket", "[", "Previous vmap lane", "lane('prev')"),
    Key("right_square_bracket", "]", "Next vmap lane", "lane('next')"),
    Key("b", "b", "Breakpoint at the source's cursor", "add_breakpoint"),
    Key("h", "h", "Histogram of the selected array", "show('histogram')", "histogram"),
    Key("g", "g", "Grid of the selected array's values", "show('grid')", "grid"),
    Key("colon,greater_than_sign", ":", "Console", "type('')", "console"),
    Key("f", "f", "Show or fold library frames", "toggle_libraries", "libraries"),
    Key("z", "z", "Zoom the pane, or back", "zoom", "zoom"),
    Key("v", "v", "Variables", "show('variables')"),
    Key("l", "l", "Source", "show('source')"),
    Key("w", "w", "Frames", "show('frames')"),
    Key("o", "o", "The program's output", "show('output')"),
    Key("t", "t", "Light or dark theme", "app.toggle_theme"),
    Key("tab", "tab", "Next pane", "cycle(1)"),
    Key("shift+tab", "shift+tab", "Previous pane", "cycle(-1)"),
    Key("escape", "esc", "Back to the variables", "back"),
    Key("up,down", "↑ ↓ j k", "Move; also page up, page down, home, end"),
    Key("left,right", "← → enter", "Close or open a variable"),
    Key("ctrl+p", "ctrl+p", "Command palette", hint="palette"),
    Key("ctrl+c", "ctrl+c", "Interrupt an expression"),
    Key("ctrl+z", "ctrl+z", "Suspend to the shell"),
    Key("question_mark", "?", "Help", "help", "help"),
    Key("q", "q", "End the program", "command('quit')", "quit"),
)

HINTS = tuple(Hint(key.keys.split(",")[0], key.label, key.hint) for key in KEYS if key.hint)
LANE_HINTS = (*HINTS[:4], Hint("right_square_bracket", "[ ]", "lane"), *HINTS[4:])
SOURCE_HINTS = (*HINTS[:4], Hint("b", "b", "breakpoint"), *HINTS[4:])
CONSOLE_HINTS = (
    Hint("enter", "enter", "run"),
    Hint("tab", "tab", "complete"),
    Hint("up", "↑ ↓", "history"),
    Hint("pageup", "pgup pgdn", "scroll"),
    Hint("ctrl+c", "ctrl+c", "interrupt"),
    Hint("escape", "esc", "leave the console"),
)


def bindings() -> list[BindingType]:
    # With priority a key acts before the next is read, so `p x` typed at once reaches the console.
    # Tab is the exception: the console must get it first.
    return [
        Binding(key.keys, key.action, key.summary, show=False, priority=key.keys != "tab")
        for key in KEYS
        if key.action
    ]
