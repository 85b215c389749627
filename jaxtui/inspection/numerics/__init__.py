"""A NumPy array comes in, and a `Summary` or single elements go out. Start with `stats`."""
