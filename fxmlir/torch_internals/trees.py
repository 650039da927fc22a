"""Pytrees."""

from collections.abc import Callable
from typing import Any

from torch.utils import _pytree

tree_map, tree_leaves, tree_flatten = _pytree.tree_map, _pytree.tree_leaves, _pytree.tree_flatten
tree_unflatten = _pytree.tree_unflatten


def leaves_by_path(tree: Any) -> list[tuple[str, Any]]:
    """A class that was registered without keys, as diffusers' outputs are, gives positions."""

    def lacks_keys(x: Any) -> bool:
        node = _pytree.SUPPORTED_NODES.get(type(x))
        return node is not None and node.flatten_with_keys_fn is None

    found = []
    for path, leaf in _pytree.tree_leaves_with_path(tree, is_leaf=lacks_keys):
        name = _pytree.keystr(path)
        if lacks_keys(leaf):
            children = list(_pytree.SUPPORTED_NODES[type(leaf)].flatten_fn(leaf)[0])
            found += [(name + rest, x) for rest, x in leaves_by_path(children)]
        else:
            found.append((name, leaf))
    return found


def register_pytree(
    cls: type, name: str, flatten: Callable[[Any], Any], unflatten: Callable[..., Any]
) -> None:
    """Its context must be a string. `name` stands for it in archives."""

    def with_keys(value: Any) -> Any:
        children, context = flatten(value)
        return [(_pytree.SequenceKey(at), child) for at, child in enumerate(children)], context

    _pytree.register_pytree_node(
        cls, flatten, unflatten, serialized_type_name=name, flatten_with_keys_fn=with_keys
    )
