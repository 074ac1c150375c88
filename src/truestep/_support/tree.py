"""Maps over and searches nested batches, arguments and outputs.

The containers are tuples, lists, mappings and dataclasses; anything else is a leaf. A container
keeps its type, so a named tuple or a `BatchEncoding` comes back as such. A container in which
nothing changes is returned as the same object, so that a list which a module appends to stays the
caller's list.
"""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

Change = Callable[[Any], Any]
IsLeaf = Callable[[Any], bool] | None

_DEEPEST_OBJECT = 4


def map_leaves(change: Change, value: Any, is_leaf: IsLeaf = None) -> Any:
    """Return the nested `value` with `change` applied to each leaf.

    A container for which `is_leaf` is true is passed to `change` whole.
    """
    return _mapped(change, value, is_leaf)[0]


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    """Return the nested `value` with `change` applied to each tensor in it."""
    if isinstance(value, Tensor):
        return change(value)
    return map_leaves(lambda leaf: change(leaf) if isinstance(leaf, Tensor) else leaf, value)


def map_held_tensors(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Apply `change` like `map_tensors`, but also to tensors in the attributes of plain objects.

    An object with a changed tensor, such as a key-value cache, is replaced by a shallow copy.
    """

    def visit(leaf: Any, depth: int) -> Any:
        if isinstance(leaf, Tensor):
            return change(leaf)
        if not depth or callable(leaf) or not (attributes := getattr(leaf, "__dict__", None)):
            return leaf
        # An object may rely on the exact classes of its parts, so only built-in ones are rebuilt.
        new = map_leaves(lambda part: visit(part, depth - 1), attributes, _is_no_builtin_container)
        if new is not attributes:
            leaf = copy.copy(leaf)
            vars(leaf).update(new)
        return leaf

    return map_leaves(lambda leaf: visit(leaf, _DEEPEST_OBJECT), value)


def held_tensors_in(value: Any) -> list[Tensor]:
    """Return the tensors that `map_held_tensors` visits, in its order."""
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_held_tensors(note, value)
    return found


def _is_no_builtin_container(value: Any) -> bool:
    return type(value) not in (list, tuple, dict)


def leaves_in(value: Any, is_leaf: IsLeaf = None) -> list[Any]:
    """Return the leaves of a nested value, in the order in which `map_leaves` visits them."""
    found: list[Any] = []

    def note(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    map_leaves(note, value, is_leaf)
    return found


def tensors_in(value: Any) -> list[Tensor]:
    if type(value) in (list, tuple, dict):  # A fast path for the usual batch, used in every step.
        tensors = []
        for item in value.values() if type(value) is dict else value:
            tensors += [item] if isinstance(item, Tensor) else tensors_in(item)
        return tensors
    return [leaf for leaf in leaves_in(value) if isinstance(leaf, Tensor)]


def items_of(value: Any) -> list[tuple[Any, Any]] | None:
    """Return a container's (key, index or field name, item) pairs, or None for a leaf."""
    if isinstance(value, (tuple, list)):
        return list(enumerate(value))
    if isinstance(value, Mapping):
        return list(value.items())
    if hasattr(type(value), "__dataclass_fields__"):
        return [(name, getattr(value, name)) for name in _field_names(value)]
    return None


def _mapped(change: Change, value: Any, is_leaf: IsLeaf) -> tuple[Any, bool]:
    # The flag says whether anything changed: the compiler can't apply `is` to containers.
    is_picked = isinstance(value, Tensor) or (is_leaf is not None and is_leaf(value))
    old = None if is_picked else items_of(value)
    if old is None:
        new = change(value)
        return new, new is not value

    items, changed = [], False
    for _, item in old:
        new, differs = _mapped(change, item, is_leaf)
        items.append(new)
        changed = changed or differs
    return (rebuilt_with(value, items), True) if changed else (value, False)


def _field_names(instance: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(instance) if hasattr(instance, field.name)]


def rebuilt_with(container: Any, items: list[Any]) -> Any:
    """Return a container with the type and keys of `container`, and `items` as its values.

    A mapping that is neither a `dict` nor a `UserDict` becomes a plain dict.
    """
    if isinstance(container, (tuple, list)):
        return type(container)(*items) if hasattr(container, "_fields") else type(container)(items)
    if type(container) is dict:
        return dict(zip(container, items, strict=True))
    if isinstance(container, (dict, UserDict)):
        rebuilt = copy.copy(container)
        for key, item in zip(list(container), items, strict=True):
            rebuilt[key] = item
        return rebuilt
    if isinstance(container, Mapping):  # Its copy may be read-only, or share its contents.
        return dict(zip(container, items, strict=True))
    rebuilt = copy.copy(container)
    for name, item in zip(_field_names(container), items, strict=True):
        object.__setattr__(rebuilt, name, item)  # The dataclass may be frozen.
    return rebuilt
