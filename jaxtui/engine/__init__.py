"""The paused program: breakpoints, commands, evaluation and the variable tree."""
