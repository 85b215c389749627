"""Spares a call with a breakpoint most of the Python that JAX spends on its arguments.

Such a call never gets JAX's C++ dispatch, so JAX works out each array's type anew, twice. In a
small training step that takes longer than the computation.
"""

import functools
from typing import Any

from jax._src import core, mesh, pjit, tree_util
from jax._src.lib import jax_jit, xla_client

from jaxtui.jax_internals.hooks.registry import patch

_LATEST = "jaxtui: the latest call"
_Array = xla_client.ArrayImpl
_registry = getattr(tree_util, "tracing_registry", tree_util.default_registry)


def install() -> None:
    _inferring.install()
    _checking.install()


@patch("jax._src.pjit:_infer_params", is_optional=True)
def _inferring(infer: Any) -> Any:
    @functools.wraps(infer)
    def infer_params(function: Any, info: Any, arguments: Any, keywords: Any) -> Any:
        entry, leaves, types = _look_up(function, info, arguments, keywords)
        if entry and (latest := entry.pjit_params) and latest[0] == types:
            entry.pjit_params = types, latest[1]  # The next call will have these very objects.
            return latest[1], leaves
        params, leaves = infer(function, info, arguments, keywords)
        if entry and params.params["jaxpr"].effects and not params.consts:
            entry.pjit_params = types, params
        return params, leaves

    return infer_params


def _look_up(function: Any, info: Any, arguments: Any, keywords: Any) -> tuple[Any, Any, Any]:
    """The entry for the latest such call, and this one's leaves and their types. Or no entry."""
    try:
        if core.trace_state_clean() and not info.use_resource_env:
            signature, leaves = jax_jit.parse_arguments(
                arguments, tuple(keywords.values()), tuple(keywords),
                info.static_argnums, info.static_argnames, _registry,
            )  # fmt: skip
            types = [(x.aval, x._sharding) if type(x) is _Array else _type_of(x) for x in leaves]
            # In JAX's own cache it depends on JAX's settings, and is cleared with the traces.
            key: Any = function, info, signature, _LATEST, mesh.get_concrete_mesh()
            return pjit._infer_params_cached(*key), leaves, types
    except (AttributeError, TypeError, OverflowError, ValueError):
        pass  # JAX has changed, or has a better message for a bad argument.
    return None, None, None


def _type_of(leaf: Any) -> Any:
    if type(kind := core.shaped_abstractify(leaf)) is not core.ShapedArray:
        raise TypeError("JAX must check that a Ref is not passed twice")
    return kind


@patch("jax._src.dispatch:check_arg", is_optional=True)
def _checking(check: Any) -> Any:
    return lambda argument: None if type(argument) is _Array else check(argument)
