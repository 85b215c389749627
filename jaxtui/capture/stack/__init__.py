"""Makes the `Frame`s of a stop, from traced and running code. Start with `traced_stack`."""
