"""A terminal debugger for JAX: `jax.debug.breakpoint(backend="tui")`."""

# Every JAX program in the environment imports this file, through plugin.py: keep it free of work.
import time as _time

_STARTED = _time.time()
