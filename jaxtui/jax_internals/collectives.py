"""XLA aborts the process when a CPU device waits long in a collective, as it may at a stop."""

import os

import jaxlib.version
from jax._src import xla_bridge
from jax._src.lib import xla_client

_TERMINATE = "--xla_cpu_collective_call_terminate_timeout_seconds"
_WARN = "--xla_cpu_collective_call_warn_stuck_timeout_seconds"
_A_WEEK = 7 * 24 * 3600
_lifted = False


def has_flags() -> bool:
    """An unknown flag is fatal."""
    return tuple(map(int, jaxlib.version.__version__.split(".")[:2])) >= (0, 8)


def may_wait_for_long() -> bool:
    return _lifted or _TERMINATE in os.environ.get("XLA_FLAGS", "")


def lift_time_limit() -> None:
    """Call this just before the backends start, when the program has set its own flags."""
    global _lifted
    own = os.environ.get("XLA_FLAGS")
    is_file_name = bool(own and own.strip() and not own.lstrip().startswith("--"))
    if not has_flags() or may_wait_for_long() or is_file_name or xla_bridge._backends:
        return
    os.environ["XLA_FLAGS"] = f"{own or ''} {_TERMINATE}={_A_WEEK} {_WARN}={_A_WEEK}"
    try:
        # XLA reads the variable once, here. The program and its children need not see our part.
        _ = xla_client.CompileOptions().executable_build_options.debug_options
        _lifted = True
    finally:
        if own is None:
            del os.environ["XLA_FLAGS"]
        else:
            os.environ["XLA_FLAGS"] = own
