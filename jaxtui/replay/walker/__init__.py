"""Runs a `Program` one operation at a time, since XLA's fusion hides the values between them.

`forward` runs it for an `Observer`, and `backward` takes a `Follower` from an output to its source.
Both go into branches, loops and `shard_map` by themselves. Start with `forward`.
"""
