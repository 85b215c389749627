"""Reduces arrays on their device, and sends the host a `Summary`. Start with `reports`."""
