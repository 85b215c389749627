"""The values of JAXTUI_UI."""

MODES = ("auto", "tui", "plain", "off")
