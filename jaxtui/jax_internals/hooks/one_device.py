"""Traces each `shard_map` for a mesh of one device, so that its body gets the whole arrays."""

import contextlib
from collections.abc import Iterator
from typing import Any

from jax._src.shard_map import shard_map_p

from jaxtui.base.one_thread import replaced
from jaxtui.jax_internals.hooks.cache_keys import traced_apart
from jaxtui.jax_internals.workbench import current_mesh, mesh_of_one, under_mesh


@contextlib.contextmanager
def meshes_of_one(as_context: bool) -> Iterator[None]:
    """For this thread. Its collectives then have nothing to add, and `axis_index` is 0.

    A `shard_map` that names no mesh needs one as its context. One that has its own refuses another.
    """
    bind, context = shard_map_p.bind, current_mesh() if as_context else None

    def bind_on_one(*operands: Any, mesh: Any, **params: Any) -> Any:
        return bind(*operands, mesh=mesh if mesh.size == 1 else mesh_of_one(mesh), **params)

    with (
        traced_apart("one device"),
        under_mesh(context and mesh_of_one(context)),
        replaced(shard_map_p, "bind", bind_on_one),
    ):
        yield
