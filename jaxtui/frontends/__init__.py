"""The places where a stop is shown: the app (`tui`), a prompt (`line`) or a file (`dump`).

Each gets a `Debugger`, and returns how the program is to go on. Start with `front_end`.
"""
