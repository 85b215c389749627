"""The paused program, as every front end drives it.

A `Stop` comes in. A front end calls the methods of `debugger.Debugger`, directly or through the
`console` and its `commands`, until one returns a `Resume`. Start with `debugger`.
"""
