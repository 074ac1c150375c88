"""The trainer's resolved options: shown as text, stored as plain values, compared on resume."""

import dataclasses
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from truestep._support.stateful import Change, SavedState, Stateful


class Settings(Stateful):
    """The options of `create_trainer`, with "auto" replaced by the choice made, where one is.

    A checkpoint stores an option object, such as `EMA(decay=0.9)`, as `{"class": "EMA",
    "arguments": {"decay": 0.9, ...}}`.

    Attributes:
        values: The options by name. An option object is held as the object itself.
    """

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values

    def plain(self) -> dict[str, Any]:
        """Return the values for people to read, with each option object as the text of a call."""
        return {name: _shown(_stored(value)) for name, value in self.values.items()}

    def changed_since(self, saved: Mapping[str, Any]) -> dict[str, Change]:
        """Return, by name, the options whose values differ from a checkpoint's "settings"."""
        return {
            name: Change(name, _shown(saved[name]), _shown(_stored(value)))
            for name, value in self.values.items()
            if name in saved and not _is_same(saved[name], value)
        }

    def shared_state(self) -> dict[str, Any]:
        return {"settings": {name: _stored(value) for name, value in self.values.items()}}

    def changes(self, saved: SavedState) -> Iterable[Change]:
        return saved.changed_options.values()


def _stored(value: Any) -> Any:
    """Return an option's value as numbers, text, lists and dicts."""
    if dataclasses.is_dataclass(value):
        arguments = {f.name: _stored(getattr(value, f.name)) for f in dataclasses.fields(value)}
        return {"class": type(value).__name__, "arguments": arguments}
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, Sequence) and not isinstance(value, str):
        return list(map(_stored, value))
    if isinstance(value, Mapping):  # A tensor-parallel plan's styles are stored by class name.
        return {
            key: _stored(item) if isinstance(item, str | numbers.Number) else type(item).__name__
            for key, item in value.items()
        }
    return value


def _shown(stored: Any) -> Any:
    match stored:
        case {"class": name, "arguments": dict(arguments)}:
            return f"{name}({', '.join(f'{key}={_shown(v)!r}' for key, v in arguments.items())})"
        case list():
            return list(map(_shown, stored))
    return stored


def _is_same(stored: Any, value: Any) -> bool:
    """Return whether an option as a checkpoint stores it equals the present `value`.

    If a stored option object lacks one of its class's arguments, the default stands for it.
    """
    match stored:
        case {"class": name, "arguments": dict(arguments)} if name == type(value).__name__:
            given = {f.name: _stored(f.default) for f in dataclasses.fields(value)} | arguments
            return all(
                hasattr(value, key) and _is_same(item, getattr(value, key))
                for key, item in given.items()
            )
        case list() if isinstance(value, list):
            return len(stored) == len(value) and all(map(_is_same, stored, value))
    return stored == _stored(value)
