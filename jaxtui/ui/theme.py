"""The colours. Red is for NaN and inf, and for nothing else."""

import functools
import os

from rich.style import Style
from textual.theme import Theme

_DARK = {
    "plain": "#d5dae3", "dim": "#7d8799", "name": "#e8ecf2", "type": "#6cb6eb", "kind": "#b69af2",
    "number": "#e2c08d", "bar": "#4fc1b0", "trouble": "#ff6b6b", "notice": "#e5b95c",
    "keyword": "#b69af2", "string": "#9ccc7a", "comment": "#7d8799", "function": "#6cb6eb",
    "edge": "#3a4252", "cursor": "#2c4468", "marked": "#252c39", "accent": "#6cb6eb",
}  # fmt: skip
_LIGHT = {
    "plain": "#2b313b", "dim": "#69727f", "name": "#14181f", "type": "#1763b8", "kind": "#7443c9",
    "number": "#80570a", "bar": "#0f8a7a", "trouble": "#cf1f2e", "notice": "#8f6400",
    "keyword": "#7443c9", "string": "#2f7a24", "comment": "#69727f", "function": "#1763b8",
    "edge": "#c3c9d2", "cursor": "#cfe1f8", "marked": "#e9edf2", "accent": "#1763b8",
}  # fmt: skip
_BOLD = ("trouble",)
_BACKGROUNDS = ("cursor", "marked")
_WITHOUT_COLOUR = {
    "cursor": "reverse", "marked": "bold", "trouble": "bold", "dim": "dim", "comment": "dim",
}  # fmt: skip


def _theme(name: str, colours: dict[str, str], background: str, dark: bool) -> Theme:
    return Theme(
        name,
        primary=colours["accent"],
        accent=colours["accent"],
        warning=colours["notice"],
        error=colours["trouble"],
        foreground=colours["plain"],
        background=background,
        surface=colours["marked"],
        panel=colours["marked"],
        dark=dark,
        variables={f"role-{role}": colour for role, colour in colours.items()},
    )


THEMES = {
    "dark": _theme("dark", _DARK, "#161a22", dark=True),
    "light": _theme("light", _LIGHT, "#fbfbfc", dark=False),
}


def terminal_theme() -> str:
    """Some terminals publish their background colour; 7 and 15 are the two whites."""
    return "light" if os.environ.get("COLORFGBG", "").split(";")[-1] in ("7", "15") else "dark"


@functools.cache
def style_of(role: str, theme: str | None) -> Style:
    """The style of a role, or of a row's background. With no theme there is no colour."""
    if theme is None:
        return Style.parse(_WITHOUT_COLOUR.get(role, "none"))
    colour = THEMES[theme].variables[f"role-{role}"]
    if role in _BACKGROUNDS:
        return Style(bgcolor=colour)
    return Style(color=colour, bold=role in _BOLD or None)
