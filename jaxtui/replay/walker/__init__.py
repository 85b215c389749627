"""Runs a `Program` one operation at a time, since XLA's fusion hides the values between them.

`forward` runs it for an `Observer`, and `backward` takes a `Follower` from an output to its source.
`decisions` finds the tests behind a value, and `raising` the callback that has failed. All go into
branches, loops and `shard_map` by themselves. Start with `forward`.
"""
