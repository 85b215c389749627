"""What every layer needs and that knows nothing of JAX or of stops.

Settings, our own lines in the log (`log`, `faults`, `progress`), and careful handling of the Python
that we are a guest in: its threads, frames, objects and imports.
"""
