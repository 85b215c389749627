"""The front ends for pipes, notebooks and dumb terminals. Start with `line_mode`."""
