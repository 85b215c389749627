"""Turns a place in running JAX code into a `Stop`."""
