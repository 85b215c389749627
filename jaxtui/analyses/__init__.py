"""One folder for each question about a run. Each ends in an ordinary `Stop`.

`jaxtui run` finds the folders by itself, and none imports another. A folder's `__init__` must not
import JAX. It has:

- `FLAGS`, a summary for each flag, and `CHOICES` for those that take a value.
- `start(flags)`, which gets those that were given, with their values, once the program has imported
  JAX, or at a stop. It implies `--step`, unless `REPLAYS` is false.
- `end()`, which switches it off again, if its flags can be switched on at a stop.
- `get_ready(is_launcher)`, if it needs no flag. `jaxtui run` and `jaxtui.install` call that.
"""
