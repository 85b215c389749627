"""What a stop is made of: plain data, which needs no JAX.

`capture`, `replay`, the analyses and `dumps` make these values, and everything else only reads
them. Start with `stop.Stop`. The names of their fields are part of the format of a dump.
"""
