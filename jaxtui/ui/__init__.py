"""The Textual app. It runs in a process of its own, without JAX or NumPy."""
