"""Says where device memory goes: what a compiled call needs, and which arrays are alive.

A compiled function and the frames of a stop come in, and lines of text go out. Nothing is run, and
no array is read. Start with `report`.
"""
