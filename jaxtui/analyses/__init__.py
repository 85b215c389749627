"""One folder for each question about a run. Each ends in an ordinary `Stop`.

`jaxtui run` finds the folders by itself, and none imports another. A folder's `__init__` must not
import JAX. It has `FLAGS`, a summary for each flag, and `start(flags)`, which is called with those
that were given once the program has imported JAX. A flag that takes a value has
its `CHOICES`, and `flags` maps it to the one that was given.
"""
