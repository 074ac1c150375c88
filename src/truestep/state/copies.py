"""Copies of each kind of object in the user's state, which can be compared and written back."""

import copy
import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from truestep._support import private
from truestep._support.generators import generator_state, set_generator_state
from truestep._support.tensors import checksum, host_bytes
from truestep._support.tree import leaves_in
from truestep.state.places import Place
from truestep.state.walker import LONG, SCALARS, Found, Kind, is_state


class Copy:
    """The base class of a copy of one object of the user's, which is taken on construction.

    `differs` says whether the live object has changed since, and `put_back` undoes the change.

    Attributes:
        value: The live object.
        then: The object's state when the copy was taken.
        is_whole: Whether `put_back` works. A copy of a very large tensor can only be compared.
    """

    is_whole = True
    then: Any

    def __init__(self, found: Found) -> None:
        self.place, self.value = found.place, found.value

    def differs(self) -> bool:
        raise NotImplementedError

    def put_back(self) -> None:
        raise NotImplementedError


class BindingCopy(Copy):
    """A record of which object an attribute, dict entry or variable held, to undo an assignment."""

    def __init__(self, found: Found) -> None:
        super().__init__(found)
        self.then = found.value

    def differs(self) -> bool:
        return not is_same(self.place.get(), self.then)

    def put_back(self) -> None:
        self.place.set(self.then)


class KeysCopy(Copy):
    """A record of which attributes an object had, so that new ones can be removed."""

    def __init__(self, found: Found) -> None:
        super().__init__(found)
        self.then = set(found.value)
        self._parts = _count_parts(self.place.module)

    def added(self) -> list[Place]:
        keys = sorted(self.value.keys() - self.then, key=str)
        places = (self.place._replace(name=f"{self.place.name}.{key}", key=key) for key in keys)
        return list(filter(is_state, places))

    def has_gained_parts(self) -> bool:
        """Return whether the module has new hooks or layers, which `put_back` can't remove."""
        return _count_parts(self.place.module) > self._parts

    def differs(self) -> bool:
        return bool(self.added())

    def put_back(self) -> None:
        for place in self.added():
            del self.value[place.key]


class ContentsCopy(Copy):
    """A shallow copy of a list, a deque, a set or a dict."""

    def __init__(self, found: Found) -> None:
        super().__init__(found)
        self.then = dict(found.value) if isinstance(found.value, dict) else list(found.value)

    def differs(self) -> bool:
        """Return whether the container's items, or a dict's keys, have changed.

        A dict's values are compared only if it has over `LONG` entries. In a shorter dict, each
        value has its own `BindingCopy`.
        """
        now, then = self.value, self.then
        if not are_same(now, then):
            return True
        return (
            isinstance(now, dict) and len(now) > LONG and not are_same(now.values(), then.values())
        )

    def has_only_grown(self) -> bool:
        now, then = self.value, self.then
        return isinstance(now, list) and len(now) > len(then) and are_same(now[: len(then)], then)

    def put_back(self) -> None:
        if self.differs():
            refill(self.value, self.then)


class GrowingList(ContentsCopy):
    """A copy of a list that only grows, which is kept up to date at the cost of the new items."""

    def has_lost_items(self, *, thorough: bool) -> bool:
        """Return whether the list has changed other than by growing. If not, copy its new items.

        Unless `thorough`, only the first and the last of the known items are compared.
        """
        now, then = self.value, self.then
        ends = [0, len(then) - 1] if then else []
        if len(now) < len(then) or any(now[index] is not then[index] for index in ends):
            return True
        if thorough and not are_same(now[: len(then)], then):
            return True
        then += now[len(then) :]
        return False


class LengthCopy(Copy):
    """A record of the length of a list that only grows, so that the list can be cut back to it."""

    def __init__(self, growing: GrowingList) -> None:
        super().__init__(Found(Kind.CONTENTS, growing.place, growing.value))
        self._growing, self.then = growing, len(growing.then)

    def differs(self) -> bool:
        return len(self.value) != self.then

    def put_back(self, tail: Sequence[Any] = ()) -> None:
        self.value[self.then :] = tail
        del self._growing.then[self.then :]


class ArrayCopy(Copy):
    def __init__(self, found: Found) -> None:
        super().__init__(found)
        self.then = np.array(found.value)

    def differs(self) -> bool:
        return self.value.tobytes() != self.then.tobytes()

    def put_back(self) -> None:
        if self.value.flags.writeable:
            self.value[...] = self.then


class GeneratorCopy(Copy):
    def __init__(self, found: Found) -> None:
        super().__init__(found)
        self.then = generator_state(found.value)

    def differs(self) -> bool:
        return _comparable(generator_state(self.value)) != _comparable(self.then)

    def put_back(self) -> None:
        set_generator_state(self.value, self.then)


class StateDictCopy(Copy):
    """A deep copy of an object's `state_dict`. `differs` is always true, as comparing is slow."""

    def __init__(self, found: Found) -> None:
        super().__init__(found)
        self.then = copy.deepcopy(found.value.state_dict())

    def differs(self) -> bool:
        return True

    def put_back(self) -> None:
        self.value.load_state_dict(copy.deepcopy(self.then))


class TensorCopy(Copy):
    """A copy of a tensor's values on the host, or only their checksum if not `is_whole`."""

    def __init__(self, found: Found, *, is_whole: bool = True) -> None:
        super().__init__(found)
        self.is_whole, values = is_whole, found.value.detach()
        if values.is_meta:
            self.then = values
        else:
            self.then = values.to("cpu", copy=True) if is_whole else checksum(values)

    def differs(self) -> bool:
        """Compare the tensor's bytes. On an accelerator, this makes the host wait."""
        values = self.value.detach()
        if values.is_meta:
            return False
        if not self.is_whole:
            return checksum(values) != self.then
        if (values.shape, values.dtype) != (self.then.shape, self.then.dtype):
            return True
        return not np.array_equal(host_bytes(values), host_bytes(self.then))

    def put_back(self) -> None:
        if self.is_whole and not self.value.is_meta:
            write(self.value, self.then)


class FlatCopy:
    """One flat copy of several tensors of the same dtype and device, made in a single operation."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors, self._shapes = tensors, list(map(Tensor.size, tensors))
        self.then = flat_copy(tensors)

    @property
    def is_reshaped(self) -> bool:
        return list(map(Tensor.size, self.tensors)) != self._shapes

    def put_back(self) -> None:
        parts = self.then.split([shape.numel() for shape in self._shapes])
        for tensor, part, shape in zip(self.tensors, parts, self._shapes, strict=True):
            write(tensor, part.view(shape))


_COPIES: dict[Kind, type[Copy]] = {
    Kind.BINDING: BindingCopy,
    Kind.KEYS: KeysCopy,
    Kind.CONTENTS: ContentsCopy,
    Kind.TENSOR: TensorCopy,
    Kind.ARRAY: ArrayCopy,
    Kind.GENERATOR: GeneratorCopy,
    Kind.STATE_DICT: StateDictCopy,
}


def copy_of(found: Found) -> Copy:
    return _COPIES[found.kind](found)


def by_dtype_and_device(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    """Group the tensors by dtype and device."""
    groups = defaultdict(list)
    for tensor in tensors:
        groups[tensor.dtype, tensor.device].append(tensor)
    return list(groups.values())


def flat_copy(tensors: list[Tensor]) -> Tensor:
    flat = (
        private.flatten_dense_tensors(tensors) if len(tensors) > 1 else tensors[0].flatten().clone()
    )
    return flat.detach() if flat.requires_grad else flat


def write(tensor: Tensor, values: Tensor) -> None:
    """Give a tensor these values, and their shape.

    The tensor's version does not rise, since a pending backward pass may have saved the tensor.
    """
    if tensor.shape == values.shape:
        tensor.data.copy_(values)
    else:
        tensor.data = values.to(tensor.device, copy=True)


def refill(container: Any, items: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(items)


def is_same(now: Any, then: Any) -> bool:
    return now is then or (type(now) is type(then) and isinstance(now, SCALARS) and now == then)


def are_same(now: Any, then: Any) -> bool:
    is_as_long = len(now) == len(then)
    return is_as_long and (all(map(operator.is_, now, then)) or all(map(is_same, now, then)))


def _count_parts(module: Any) -> int:
    return 0 if module is None else len(private.hooks_of(module)) + len(list(module.children()))


def _comparable(state: Any) -> Any:
    if isinstance(state, Tensor):
        return state.numpy().tobytes()
    if isinstance(state, dict):
        return [v.tobytes() if isinstance(v, np.ndarray) else v for v in leaves_in(state)]
    return state
