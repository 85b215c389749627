"""The Textual app: messages come in, and requests go out. Start with `app`, then `screen`.

It runs in a process of its own, without JAX or NumPy.
"""
