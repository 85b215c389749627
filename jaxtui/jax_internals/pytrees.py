"""One level of a pytree."""

from typing import Any

import jax


def is_node(value: Any) -> bool:
    return jax.tree_util.default_registry.flatten_one_level(value) is not None


def children_of(value: Any) -> tuple[list[Any], list[Any], Any] | None:
    """Return a node's key entries, its children and its structure; None for a leaf."""
    # Flattening an iterable leaf warns in newer versions, so ask first.
    if not is_node(value):
        return None
    is_root = [True]
    children, structure = jax.tree_util.tree_flatten_with_path(
        value, is_leaf=lambda _: not (is_root and is_root.pop())
    )
    return [path[0] for path, _ in children], [child for _, child in children], structure
