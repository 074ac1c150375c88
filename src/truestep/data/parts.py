"""Finding the objects inside the user's data: loaders, datasets, samplers and their generators."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from truestep._support.generators import is_generator, is_restorable_generator
from truestep._support.private_loaders import attributes_without_iterator
from truestep._support.tree import leaves_in

CONTAINERS = (list, tuple, deque, dict, set)
SCALARS = (bool, int, float, str, bytes, type(None), np.generic)

MOST_PARTS = 20_000
SHORT = 64
"""A longer container is assumed to hold samples, and is searched only if it holds datasets."""


def parts_of(
    data: Any, enter: Callable[[Any], bool] = lambda part: True, *, buckets: bool = False
) -> Iterator[tuple[str, Any]]:
    """Yield `data` and the objects inside it, outermost first, with paths like ".loader.sampler".

    The search is breadth-first. It yields containers, arrays, random generators, iterators,
    datasets, other iterable or indexable objects, and objects from the same package as the object
    that refers to them. So it doesn't search a network or a service's client.

    Args:
        enter: Given an object that was found, returns whether to search inside it.
        buckets: Also search long containers of lists and arrays, such as a bucketing sampler's.
    """
    queue, seen = deque([("", data, data)]), {id(data)}
    while queue:
        path, part, holder = queue.popleft()
        yield path, part
        if not enter(part):
            continue
        if part is data or has_attributes(part, holder):
            holder = part
        for key, item in _items(part, holder, buckets):
            if id(item) not in seen and len(seen) < MOST_PARTS and _is_part(item, holder):
                seen.add(id(item))
                queue.append((f"{path}.{key}", item, holder))


def has_attributes(value: Any, holder: Any) -> bool:
    """Return whether `parts_of` searches the attributes of `value`, which `holder` refers to."""
    if not hasattr(value, "__dict__") or isinstance(value, Tensor | np.ndarray | type):
        return False
    if is_generator(value):
        return False
    if isinstance(value, Dataset | SimpleNamespace) or value is holder:
        return True
    if isinstance(value, nn.Module):
        return False
    package = type(value).__module__.partition(".")[0]
    if package == type(holder).__module__.partition(".")[0] not in ("torch", "builtins"):
        return True
    return not isinstance(value, Iterator) and (
        isinstance(value, Iterable) or hasattr(type(value), "__getitem__")
    )


def _is_part(value: Any, holder: Any) -> bool:
    kinds = (*CONTAINERS, Tensor, np.ndarray, Iterator)
    return isinstance(value, kinds) or is_generator(value) or has_attributes(value, holder)


def _items(part: Any, holder: Any, buckets: bool) -> Iterable[tuple[Any, Any]]:
    if part is holder and hasattr(part, "__dict__"):
        return attributes_without_iterator(part).items()
    if not isinstance(part, list | tuple | deque | dict):
        return ()
    first = next(iter(part.values() if isinstance(part, dict) else part), None)
    kinds = (Dataset, DataLoader, *((list, np.ndarray) if buckets else ()))
    if len(part) > SHORT and not isinstance(first, kinds):
        return ()
    return part.items() if isinstance(part, dict) else enumerate(part)


def has_set_epoch(part: Any) -> bool:
    return callable(getattr(part, "set_epoch", None))


def parts_with_set_epoch(outer: Iterable[Any], *, behind_wrappers: bool = True) -> list[Any]:
    """Return the outermost objects in `outer` that have a `set_epoch` method.

    Each of them must pass the call on to the objects inside it. Without `behind_wrappers`, only the
    items of `outer` themselves are considered.
    """

    def enter(part: Any) -> bool:
        return behind_wrappers and not has_set_epoch(part)

    parts = (part for each in outer for _, part in parts_of(each, enter))
    return list({id(part): part for part in parts if has_set_epoch(part)}.values())


def generators_in(data: Any) -> dict[str, Any]:
    """Return the random generators inside `data` whose state can be saved, by path."""
    return {path: part for path, part in parts_of(data) if is_restorable_generator(part)}


def has_state_dict(part: Any) -> bool:
    """Return whether `part` has `state_dict` and `load_state_dict`.

    torchdata's `StatefulDataLoader` doesn't count: its state omits the workers' generators.
    """
    save, load = (getattr(part, name, None) for name in ("state_dict", "load_state_dict"))
    is_torchdatas = str(getattr(save, "__module__", "")).startswith("torchdata.stateful_dataloader")
    return callable(save) and callable(load) and not is_torchdatas


def is_plain(state: Any) -> bool:
    """Return whether `state` has only tensors, arrays and scalars, which a checkpoint can hold."""
    return all(
        isinstance(leaf, (*SCALARS, Tensor))
        or (isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc")
        or (isinstance(leaf, set | frozenset | deque) and is_plain(list(leaf)))
        for leaf in leaves_in(state, lambda value: not isinstance(value, list | tuple | Mapping))
    )
