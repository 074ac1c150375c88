"""Finding the objects that the user's code holds and could change."""

import argparse
import dataclasses
import enum
import functools
import inspect
import random
import types
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from truestep._support import private
from truestep._support.generators import is_restorable_generator
from truestep.state import scope
from truestep.state.places import ABSENT, Attributes, Cells, Place, fixed_place

LONG = 1000
"""A container with more items than this is not searched, since it may well be a data set."""

MOST_FOUND = 200_000
"""A search ends after this many places and values."""

SCALARS = (bool, int, float, complex, str, bytes, type(None), np.generic, enum.Enum)
CODE = (types.FunctionType, types.MethodType, functools.partial, type)
CONTAINERS = (list, deque, set, dict)

_MODULE_INTERNALS = {*vars(nn.Module()), *private.MODULE_CACHES, "forward", "_loss_function"}
_PLAIN_OBJECTS = (types.SimpleNamespace, argparse.Namespace)


class Kind(enum.Enum):
    """The ways in which something that was found can change."""

    BINDING = "which value a place has"
    KEYS = "which attributes an object has"
    CONTENTS = "the items of a list, a deque, a set or a dict"
    TENSOR = "the values of a tensor"
    ARRAY = "the values of a NumPy array"
    GENERATOR = "the state of a random generator"
    STATE_DICT = "what an object's `state_dict` returns"


class Found(NamedTuple):
    """An object that can change, with the nearest attribute, entry or variable that holds it."""

    kind: Kind
    place: Place
    value: Any


@dataclasses.dataclass
class Search:
    """The settings of a `Walk`, the search for the user's state: what to skip and what to look in.

    Attributes:
        skipped: The ids of objects that the trainer saves and restores separately.
        excluded: Names, parts of names or globs that are left out, with all that they hold.
        packages: Installed packages whose objects are searched like the user's own. With None,
            every object that is not callable is searched, and no code is.
        limits: Filled in by the walk: by name, the reason why an object was not searched.
    """

    skipped: Collection[int] = ()
    excluded: Collection[str] = ()
    packages: Collection[str] | None = ()
    limits: dict[str, str] = dataclasses.field(default_factory=dict)

    def excludes(self, name: str) -> bool:
        return any(f".{each}." in f".{name}." or fnmatchcase(name, each) for each in self.excluded)


def is_state_attribute(key: Any) -> bool:
    """Return False for an attribute name that PyTorch or the trainer puts on every module."""
    is_private = str(key).startswith(("__", "_truestep", private.COMPILER_PREFIX))
    return key not in _MODULE_INTERNALS and not is_private


def is_state(place: Place) -> bool:
    """Return whether an attribute or dict entry is to be tracked as the user's state.

    PyTorch's and the trainer's own attributes are not. Nor are the private attributes of a
    library's module, which are taken to be caches.
    """
    module, is_private = place.module, str(place.key).startswith("_")
    if module is not None and is_private and place.holder is vars(module):
        return is_state_attribute(place.key) and scope.is_users_class(type(module))
    return is_state_attribute(place.key)


def has_state_dict(value: Any) -> bool:
    methods = (getattr(type(value), name, None) for name in ("state_dict", "load_state_dict"))
    return all(map(callable, methods))


def is_plain_tensor(value: Any) -> bool:
    """Return whether a value is a dense tensor or parameter, and not an instance of a subclass."""
    is_plain = type(value) in (Tensor, nn.Parameter)
    return is_plain and value.layout == torch.strided and not value.is_nested


def is_writable(tensor: Tensor) -> bool:
    """Return whether a tensor can be restored in place. Activations and expanded views can't."""
    if not is_plain_tensor(tensor) or tensor.grad_fn is not None or tensor.is_inference():
        return False
    steps = zip(tensor.stride(), tensor.shape, strict=True)
    return not tensor.is_quantized and not any(step == 0 and size > 1 for step, size in steps)


def holder_of_attributes(value: Any) -> tuple[Any, list[str]]:
    """Return a dict-like holder of an object's attributes, and the attributes' names."""
    if hasattr(value, "__dict__"):
        return vars(value), list(vars(value))
    members = (vars(kind).items() for kind in type(value).__mro__)
    names = [k for items in members for k, v in items if isinstance(v, types.MemberDescriptorType)]
    return Attributes(value), names


class Walk:
    """A breadth-first search for mutable objects that `roots` can reach, run on construction.

    It follows attributes, containers, and the closures and globals of the user's functions.

    Args:
        declared: The ids of values that the user has named. They are searched whatever their type.
        known: Attributes and variables to leave out, since another walk covers them. Their names
            stay reserved.

    Attributes:
        found: Everything that can change.
        objects: By name, each object and dict whose attributes or entries are places.
        unwatched: The names of objects that were not searched, though their values may change.
    """

    def __init__(
        self,
        roots: Iterable[Place],
        search: Search,
        declared: Collection[int] = (),
        known: Collection[Place] = (),
    ) -> None:
        self.found: list[Found] = []
        self.objects: dict[str, Any] = {}
        self.unwatched: list[str] = []
        self._search, self._declared = search, declared
        # The trainer seeds the global generators before each step, so they are no state.
        methods: list[Any] = [np.random.rand, random.random]
        self._seen = {id(torch.default_generator), *(id(method.__self__) for method in methods)}
        self._met = {place.identity for place in known}
        self._names = {place.name for place in known}
        self._queue: deque[tuple[str, Place, Any]] = deque()
        for place in roots:
            self._add(place)
        while self._queue:
            name, place, value = self._queue.popleft()
            if len(self.found) > MOST_FOUND:
                search.limits[name] = f"was not searched, since {MOST_FOUND:,} places came first"
                break
            if id(value) not in self._seen and id(value) not in search.skipped:
                self._seen.add(id(value))
                self._enter(name, place, value)

    def _add(self, place: Place) -> None:
        if (identity := place.identity) in self._met or self._search.excludes(place.name):
            return
        self._met.add(identity)
        while place.name in self._names:  # Two functions may each have a variable of that name.
            place = place._replace(name=f"{place.name}'")
        self._names.add(place.name)
        self.found.append(Found(Kind.BINDING, place, value := place.get()))
        self._hold(place.name, place, value)

    def _hold(self, name: str, place: Place, value: Any) -> None:
        if value is not ABSENT and not isinstance(value, SCALARS):
            self._queue.append((name, place, value))

    def _enter(self, name: str, place: Place, value: Any) -> None:
        if (kind := self._kind_of_leaf(value)) is not None:
            self.found.append(Found(kind, place, value))
        elif self._search.packages is None and callable(value):
            return
        elif isinstance(value, nn.Module):
            self._enter_module(name, place, value)
        elif isinstance(value, (*CONTAINERS, tuple)):
            self._enter_container(name, place, value)
        elif isinstance(value, CODE):
            self._enter_code(name, place, value)
        elif isinstance(value, Tensor | types.ModuleType):
            return
        elif scope.is_service(value):
            self.unwatched += [name] if scope.changes_during_training(value) else []
        elif self._is_entered(value, place):
            self._enter_object(name, place, value)
        elif isinstance(value, Iterator):
            self._search.limits[name] = "is an iterator, whose position can't be copied or saved"

    def _kind_of_leaf(self, value: Any) -> Kind | None:
        if isinstance(value, Tensor):
            return Kind.TENSOR if is_writable(value) else None
        if isinstance(value, np.ndarray):
            return Kind.ARRAY
        if is_restorable_generator(value):
            return Kind.GENERATOR
        is_declared = id(value) in self._declared and not isinstance(value, nn.Module)
        if isinstance(value, Optimizer | LRScheduler) or (is_declared and has_state_dict(value)):
            is_ours = id(getattr(value, "optimizer", None)) in self._search.skipped
            return None if is_ours else Kind.STATE_DICT
        return None

    def _is_entered(self, value: Any, place: Place) -> bool:
        kind, packages = type(value), self._search.packages
        if packages is None or id(value) in self._declared or isinstance(value, _PLAIN_OBJECTS):
            return True
        if scope.is_users_class(kind) or scope.package_of(kind) in packages:
            return True
        # A library's module may keep what it sets up lazily in an object, which must stay as it is.
        in_library = place.module is not None and not scope.is_users_class(type(place.module))
        return scope.package_of(kind) != "torch" and not in_library and scope.holds_tensors(value)

    def _enter_module(self, name: str, place: Place, module: nn.Module) -> None:
        self.objects[name] = module
        for key, child in module.named_children():
            if not self._search.excludes(f"{name}.{key}"):
                self._hold(f"{name}.{key}", place, child)
        for holder in (vars(module), private.buffer_table(module)):
            self.found.append(Found(Kind.KEYS, Place(name, holder, None, module), holder))
            for key in holder.copy():
                if is_state(inner := Place(f"{name}.{key}", holder, key, module)):
                    self._add(inner)
        parameters = private.parameter_table(module)
        for key, parameter in parameters.items():
            if is_plain_tensor(parameter):
                self._add(Place(f"{name}.{key}", parameters, key, module))
        self._hold(name, place, type(module))

    def _enter_object(self, name: str, place: Place, value: Any) -> None:
        self.objects[name] = value
        holder, keys = holder_of_attributes(value)
        if isinstance(holder, dict):
            self.found.append(Found(Kind.KEYS, Place(name, holder, None), holder))
        for key in filter(is_state_attribute, keys):
            self._add(Place(f"{name}.{key}", holder, key))
        self._hold(name, place, type(value))

    def _enter_container(self, name: str, place: Place, container: Any) -> None:
        if not isinstance(container, tuple):
            self.found.append(Found(Kind.CONTENTS, place, container))
        items = container.values() if isinstance(container, dict) else container
        if len(container) > LONG and id(container) not in self._declared:
            if _may_change(next(iter(items))):
                self._search.limits[name] = f"has over {LONG:,} items, which were not searched"
        elif isinstance(container, dict):
            self.objects[name] = container
            for key in container:
                self._add(Place(f"{name}.{key}", container, key))
        elif not isinstance(container, set):
            for index, item in enumerate(items):
                self._hold(f"{name}.{index}", place, item)

    def _enter_code(self, name: str, place: Place, code: Any) -> None:
        if isinstance(code, functools.partial):
            for key, item in (("func", code.func), *enumerate(code.args), *code.keywords.items()):
                self._add(fixed_place(f"{name}.{key}", item))
        elif isinstance(code, types.MethodType):
            self._hold(name, place, code.__self__)
            self._hold(name, place, code.__func__)
        elif isinstance(code, type):
            for kind in filter(scope.is_users_class, code.__mro__):
                self._enter_class(place, kind)
        elif isinstance(function := inspect.unwrap(code), types.FunctionType):
            is_users = scope.package_of(function) != "truestep" and (
                scope.is_users_file(function.__code__.co_filename) or id(code) in self._declared
            )
            if is_users:
                self._enter_function(function)

    def _enter_class(self, place: Place, kind: type) -> None:
        for key, member in vars(kind).items():
            member = getattr(member, "fget", member) if isinstance(member, property) else member
            if isinstance(member, staticmethod | classmethod):
                member = member.__func__
            if isinstance(member, types.FunctionType):
                self._hold(key, place, None if key == "__init__" else member)
            elif not ((key.startswith("_") and key.endswith(("_", "_impl"))) or _is_bound(member)):
                self._add(Place(f"{kind.__name__}.{key}", Attributes(kind), key))

    def _enter_function(self, function: types.FunctionType) -> None:
        code = function.__code__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        holder = Cells(cells)
        for key in cells:
            self._add(Place(key, holder, key))
        for key, parameter in inspect.signature(function).parameters.items():
            if not isinstance(parameter.default, (*SCALARS, type)):
                self._add(fixed_place(key, parameter.default))
        for key in filter(is_state_attribute, list(vars(function))):
            self._add(Place(f"{function.__name__}.{key}", vars(function), key))
        names, attributes = scope.names_in(code)
        for key in names:
            value = function.__globals__.get(key)
            if not isinstance(value, types.ModuleType):
                self._add(Place(key, function.__globals__, key))
            elif scope.is_users_module(value):
                for attribute in (each for each in attributes if each in vars(value)):
                    self._add(Place(f"{key}.{attribute}", vars(value), attribute))


def _is_bound(member: Any) -> bool:
    """Return whether a class member is a descriptor, such as a property, and so holds no value."""
    return hasattr(type(member), "__get__")


def _may_change(item: Any) -> bool:
    is_constant = isinstance(item, tuple) and not any(map(_may_change, item))
    return not (is_constant or isinstance(item, SCALARS))
