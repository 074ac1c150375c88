"""Settings as the user gave them, each with its origin, and their validation."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar, get_args, get_origin

from pydantic import BaseModel, ValidationError

from truestep.errors import InputError, did_you_mean

Model = TypeVar("Model", bound=BaseModel)
Key = tuple[str, ...]


@dataclass
class Given:
    """Settings that are not yet validated, with the place where each key was written.

    Attributes:
        values: Nested plain values, as YAML gives them.
        origins: For each key's path, text such as "recipe.yaml:14" or "command line", for errors.
    """

    values: dict[str, Any] = field(default_factory=dict)
    origins: dict[Key, str] = field(default_factory=dict)

    def __or__(self, later: Given) -> Given:
        """Merge two sets of settings, with `later` winning. Sections are merged key by key."""
        return Given(merge(self.values, later.values), self.origins | later.origins)

    def without(self, *names: str) -> Given:
        return Given({k: v for k, v in self.values.items() if k not in names}, self.origins)

    def error(self, key: str | Key, message: str) -> InputError:
        """Return an `InputError` whose message starts with where `key` was written."""
        key = (key,) if isinstance(key, str) else key
        while key and key not in self.origins:
            key = key[:-1]
        return InputError(f"{self.origins[key]}: {message}" if key else message)

    def validate(self, model: type[Model]) -> Model:
        """Return these values as a `model`, or raise an `InputError` that lists the bad keys."""
        values = _conform(model, self.values)
        try:
            return model.model_validate_json(json.dumps(values))
        except ValidationError as error:
            raise InputError("\n".join(self._explain(model, values, error))) from None

    def _explain(
        self, model: type[BaseModel], values: dict[str, Any], error: ValidationError
    ) -> Iterator[str]:
        # A union fails once for each member, so one key can have several faults.
        faults: dict[Key, list[Any]] = {}
        for fault in error.errors():
            faults.setdefault(_key_of(fault, values), []).append(fault)
        for key, key_faults in faults.items():
            if key and any(other[: len(key)] == key != other for other in faults):
                continue
            name, kinds = ".".join(key), {fault["type"] for fault in key_faults}
            if "extra_forbidden" in kinds:
                message = f"unknown key {name!r}.{_nearest_key(model, key)}"
            elif "missing" in kinds:
                message = f"{name!r} must be set."
            elif kinds == {"value_error"}:
                message = f"{name + ': ' if name else ''}{key_faults[0]['ctx']['error']}"
            else:
                wanted = dict.fromkeys(_wanted(fault) for fault in key_faults)
                received = json.dumps(key_faults[0]["input"], ensure_ascii=False)[:80]
                message = f"bad value {received} for {name!r}: it {' or '.join(wanted)}."
            yield str(self.error(key, message))


def merge(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    """Merge two nested mappings into a new one. `later` wins where both have a value."""
    merged = dict(earlier)
    for key, value in later.items():
        both = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = merge(merged[key], value) if both else value
    return merged


def flatten(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return nested sections as one mapping with dotted keys, such as "checkpoint.keep"."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, dict) and value:
            flat |= {f"{key}.{inner}": leaf for inner, leaf in flatten(value).items()}
        else:
            flat[key] = value
    return flat


def _members(annotation: Any) -> Iterator[Any]:
    """Yield the string `Literal` choices and the section classes inside a type annotation."""
    if get_origin(annotation) is Literal:
        yield from (choice for choice in get_args(annotation) if isinstance(choice, str))
    elif isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    else:
        for argument in get_args(annotation):
            yield from _members(argument)


def _conform(model: type[BaseModel], values: dict[str, Any]) -> dict[str, Any]:
    """Return `values` with `Literal` choices in their declared case, and nested sections filled in.

    A section that is given in part takes its other keys from the default of that field of `model`.
    """
    result = dict(values)
    for name in values.keys() & model.model_fields.keys():
        value, spec = values[name], model.model_fields[name]
        for member in _members(spec.annotation):
            if isinstance(member, str):
                if isinstance(value, str) and value.strip().casefold() == member.casefold():
                    result[name] = member
            elif isinstance(value, dict):
                default = spec.get_default(call_default_factory=True)
                is_section = isinstance(default, member)
                base = default.model_dump(mode="json", exclude_unset=True) if is_section else {}
                result[name] = merge(base, _conform(member, value))
    return result


def _key_of(fault: Any, values: Any) -> Key:
    """Return the key of a pydantic error, without list indices and names of union members."""
    key = []
    for part in fault["loc"]:
        if isinstance(values, dict) and part in values:
            key.append(part)
            values = values[part]
    return (*key, str(fault["loc"][-1])) if fault["type"] == "missing" else tuple(key)


def _wanted(fault: Any) -> str:
    """Return the "should be ..." part of a pydantic error, in YAML's words."""
    if fault["type"] in ("bool_type", "bool_parsing"):
        return "should be true or false"
    text = fault["msg"].replace("array", "list").replace("an object", "a mapping of keys")
    _, should, wanted = text.partition("should")
    return should + wanted if should else f"is wrong ({text})"


def _keys(model: type[BaseModel]) -> Iterator[str]:
    for name, spec in model.model_fields.items():
        yield name
        for member in _members(spec.annotation):
            if not isinstance(member, str):
                yield from (f"{name}.{inner}" for inner in _keys(member))


def _nearest_key(model: type[BaseModel], key: Key) -> str:
    """Return a sentence that suggests a known key in place of `key`, or "" if none is near."""
    known = list(_keys(model))
    elsewhere = [name for name in known if name.rpartition(".")[2] == key[-1].lower()]
    if elsewhere:
        return f" Did you mean {' or '.join(map(repr, elsewhere))}?"
    return did_you_mean(".".join(key).lower(), known, most=1)
