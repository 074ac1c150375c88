"""What the user's data is made of: wrapped loaders, datasets, samplers and their generators."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from truestep._support.generators import is_generator, is_restorable_generator
from truestep._support.loaders import attributes_without_iterator
from truestep._support.tree import leaves_in

CONTAINERS = (list, tuple, deque, dict, set)
SCALARS = (bool, int, float, str, bytes, type(None), np.generic)

MOST_PARTS = 20_000
SHORT = 64
"""A longer container is taken to hold records, and is looked into only if it holds datasets."""


def parts_of(
    data: Any, enter: Callable[[Any], bool] = lambda part: True, *, buckets: bool = False
) -> Iterator[tuple[str, Any]]:
    """`data` and what it holds, outermost first, each with a path such as ".loader.sampler".

    It yields containers, arrays, generators, iterators, and objects that are data or belong to
    their holder's package. So it doesn't stray into a network or a client of some service.

    Args:
        enter: Whether to look into a part.
        buckets: Look into long containers of lists and arrays too.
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
    """Whether `value` is an object whose attributes are looked into."""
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


def takes_epoch(part: Any) -> bool:
    return callable(getattr(part, "set_epoch", None))


def epoch_takers(outer: Iterable[Any], *, behind_wrappers: bool = True) -> list[Any]:
    """The outermost parts with a `set_epoch`. Passing it on to what they hold is their job."""

    def enter(part: Any) -> bool:
        return behind_wrappers and not takes_epoch(part)

    parts = (part for each in outer for _, part in parts_of(each, enter))
    return list({id(part): part for part in parts if takes_epoch(part)}.values())


def generators_in(data: Any) -> dict[str, Any]:
    return {path: part for path, part in parts_of(data) if is_restorable_generator(part)}


def has_state_dict(part: Any) -> bool:
    """That of torchdata's loader doesn't count: it leaves out its workers' random numbers."""
    save, load = (getattr(part, name, None) for name in ("state_dict", "load_state_dict"))
    is_torchdatas = str(getattr(save, "__module__", "")).startswith("torchdata.stateful_dataloader")
    return callable(save) and callable(load) and not is_torchdatas


def is_plain(state: Any) -> bool:
    """Whether a checkpoint can hold it."""
    return all(
        isinstance(leaf, (*SCALARS, Tensor))
        or (isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc")
        or (isinstance(leaf, set | frozenset | deque) and is_plain(list(leaf)))
        for leaf in leaves_in(state, lambda value: not isinstance(value, list | tuple | Mapping))
    )
