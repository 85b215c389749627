"""Reads from the Python stack what JAX does not tell.

`tracing` knows which transforms are at work, and `callback` who has launched a computation.
"""
