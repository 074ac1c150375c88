"""The places in which Python code keeps a value: attributes, entries, closure cells and globals."""

from collections.abc import Mapping
from types import CellType
from typing import Any, NamedTuple

from truestep._support import private

ABSENT: Any = object()
"""The value of a place that is not set."""


class Place(NamedTuple):
    """An attribute, dict entry or variable that holds a value, addressed as `holder[key]`.

    `holder` is a dict, such as an object's `__dict__`, or an adapter that acts like one.

    Attributes:
        name: The path to the place, such as "network.bank.rows". Logs and checkpoints use it.
        module: The module whose attribute, buffer or parameter the place is, if any.
    """

    name: str
    holder: Any
    key: Any
    module: Any = None

    def get(self) -> Any:
        return self.holder.get(self.key, ABSENT)

    def set(self, value: Any) -> None:
        if value is self.get():
            return
        if value is ABSENT:
            del self.holder[self.key]
        else:
            self.holder[self.key] = value

    @property
    def identity(self) -> tuple[int, Any]:
        """A key that is equal for two `Place`s of the same location, whatever their names."""
        is_dict = isinstance(self.holder, dict)
        return id(self.holder if is_dict else self.holder.source(self.key)), self.key

    @property
    def is_buffer(self) -> bool:
        return self.module is not None and self.holder is private.buffer_table(self.module)

    @property
    def is_in_state_dict(self) -> bool:
        """Whether this is a parameter or buffer in the `state_dict` of the network or the loss."""
        if self.module is None or self.name.partition(".")[0] not in ("network", "loss"):
            return False
        is_attribute = self.holder is vars(self.module)
        return not is_attribute and private.is_saved_buffer(self.module, self.key)

    @property
    def owner(self) -> Any:
        """The module that has this attribute, buffer or parameter, or else the `holder`."""
        return self.holder if self.module is None else self.module


class Cells:
    """A function's closure variables, with the dict methods that the holder of a `Place` needs."""

    def __init__(self, cells: Mapping[str, CellType]) -> None:
        self._cells = cells

    def source(self, key: str) -> Any:
        """Return the cell that holds the variable. Other functions may share that cell."""
        return self._cells[key]

    def get(self, key: str, default: Any) -> Any:
        try:
            return self._cells[key].cell_contents
        except ValueError:
            return default

    def __setitem__(self, key: str, value: Any) -> None:
        self._cells[key].cell_contents = value

    def __delitem__(self, key: str) -> None:
        del self._cells[key].cell_contents


class Attributes:
    """A dict-like view of the attributes of a class, or of an object with `__slots__`."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def source(self, key: str) -> Any:
        return self._owner

    def get(self, key: str, default: Any) -> Any:
        return getattr(self._owner, key, default)

    def __setitem__(self, key: str, value: Any) -> None:
        setattr(self._owner, key, value)

    def __delitem__(self, key: str) -> None:
        delattr(self._owner, key)


class Constant(NamedTuple):
    """A read-only `Place.holder`, for a value that can't be reassigned, like a default argument."""

    value: Any

    def source(self, key: Any) -> Any:
        return self.value

    def get(self, key: Any, default: Any) -> Any:
        return self.value


def fixed_place(name: str, value: Any) -> Place:
    return Place(name, Constant(value), None)
