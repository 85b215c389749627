"""This process's place in a job of several."""

from dataclasses import dataclass

import jax
from jax._src import distributed, xla_bridge


@dataclass(frozen=True)
class Process:
    index: int | None = None
    """None if it is alone."""
    count: int = 1
    coordinator: str = ""


def this_process() -> Process:
    state = distributed.global_state
    index, count = state.process_id, state.num_processes or 1
    # Asking JAX would start its backends, after which `jax.distributed.initialize` fails.
    if xla_bridge.backends_are_initialized() and jax.process_count() > 1:
        index, count = jax.process_index(), jax.process_count()
    return Process(index, count, state.coordinator_address or "") if count > 1 else Process()
