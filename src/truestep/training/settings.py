"""The resolved options: as plain values for people and files, and compared on resume."""

import ast
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from truestep._support.stateful import Change, SavedState, Stateful

_BEFORE_THEY_WERE_SAVED = {"tensor_parallel_size": 1, "samples_per_step": None}


class Settings(Stateful):
    """What the options came to, once "auto" was decided.

    Attributes:
        values: By name. An option object, such as `EMA(...)`, is the object itself.
    """

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values

    def plain(self) -> dict[str, Any]:
        """The values, with each option object written as the call that makes it."""
        return {name: _written(value) for name, value in self.values.items()}

    def changed_since(self, saved: Mapping[str, Any]) -> dict[str, Change]:
        """By name, the values that differ from those in an earlier `plain()`."""
        saved = {**_BEFORE_THEY_WERE_SAVED, **saved}
        return {
            name: Change(name, saved[name], _written(value))
            for name, value in self.values.items()
            if name in saved and not _same(saved[name], value)
        }

    def shared_state(self) -> dict[str, Any]:
        return {"settings": self.plain()}

    def changes(self, saved: SavedState) -> Iterable[Change]:
        return saved.changed_options.values()


def _written(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        arguments = ", ".join(f"{name}={item!r}" for name, item in _arguments(value).items())
        return f"{type(value).__name__}({arguments})"
    return list(map(_written, value)) if isinstance(value, list) else value


def _arguments(option: Any) -> dict[str, Any]:
    return {f.name: _builtin(getattr(option, f.name)) for f in dataclasses.fields(option)}


def _builtin(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, Sequence) and not isinstance(value, str):
        return list(map(_builtin, value))
    if isinstance(value, Mapping):  # A plan of split layers.
        return {k: v if isinstance(v, str) else type(v).__name__ for k, v in value.items()}
    if dataclasses.is_dataclass(value):
        return _written(value)
    return value


def _same(written: Any, value: Any) -> bool:
    """Compares values, so that 1 equals 1.0, and an argument added since has its default."""
    if isinstance(value, list) and isinstance(written, list):
        return len(written) == len(value) and all(map(_same, written, value))
    if not dataclasses.is_dataclass(value):
        return written == value
    if not (isinstance(written, str) and written.startswith(f"{type(value).__name__}(")):
        return False
    defaults = {field.name: field.default for field in dataclasses.fields(value)}
    try:
        return defaults | _read_arguments(written) == _arguments(value)
    except (SyntaxError, ValueError):
        return False


def _read_arguments(call: str) -> dict[Any, Any]:
    """The keyword arguments in the text of a call. It is parsed, and never run."""
    match ast.parse(call, mode="eval").body:
        case ast.Call(keywords=keywords):
            return {keyword.arg: _builtin(_literal(keyword.value)) for keyword in keywords}
    raise ValueError(call)


def _literal(node: ast.expr) -> Any:
    match node:
        # Checkpoints may hold a NumPy number as `np.float64(0.9)`.
        case ast.Call(func=ast.Attribute(value=ast.Name(id="np")), args=[number]):
            return ast.literal_eval(number)
    return ast.literal_eval(node)
