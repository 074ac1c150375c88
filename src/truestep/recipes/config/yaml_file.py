"""Reading settings from YAML files and `key=value` arguments, and writing them as YAML."""

import copy
import functools
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events, nodes
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from truestep.errors import InputError
from truestep.recipes.config.given import Given, Key, merge

MAX_BYTES = 100_000
MAX_DEPTH = 16
MAX_VALUES = 10_000
"""The most values that a file may hold once its aliases are expanded."""

COMMAND_LINE = "command line"
_TAG = "tag:yaml.org,2002:"


def read_yaml(path: Path) -> Given:
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_BYTES:,} bytes for settings.")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    return copy.deepcopy(_parse(text, str(path)))


@functools.lru_cache(maxsize=16)  # One command reads its run's config several times.
def _parse(text: str, path: str) -> Given:
    document = _Document(path)
    values = document.load(text.replace("\N{NO-BREAK SPACE}", " "))  # as pasted from a web page
    if not isinstance(values, dict):
        found = "nothing" if values is None else f"a {type(values).__name__}"
        raise InputError(f"{path} must hold lines of `key: value`, but holds {found}.")
    return Given(values, document.origins)


def read_overrides(arguments: Sequence[str]) -> Given:
    """Parse `key=value` arguments. If a key is repeated, its last value wins.

    Values are YAML, as in `lr=1e-4`, `ema=true` and `milestones=[30,60]`.
    """
    given = Given()
    for argument in arguments:
        name, equals, text = (part.strip() for part in argument.partition("="))
        key = tuple(name.split("."))
        if not equals or "" in key or len(key) > MAX_DEPTH:
            raise InputError(
                f"{argument!r} is not a setting. Write key=value, without spaces around the '='."
            )
        given |= Given(_nested(key, _override_value(name, text)), {key[:1]: COMMAND_LINE})
        given.origins[key] = COMMAND_LINE
    return given


def to_yaml(values: Mapping[str, Any]) -> str:
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style = False
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.width = 1000
    yaml.dump(dict(values), text)
    return text.getvalue()


def _override_value(name: str, text: str) -> Any:
    document = _Document(f"{COMMAND_LINE} ({name})", numbered=False)
    if text.startswith(("[", "{", "'", '"')):
        return document.load(text)
    # Anything else is one plain scalar, in which "#", ": " and "*" mean nothing.
    tag = document.yaml.resolver.resolve(nodes.ScalarNode, text, (True, False))
    return document.scalar(nodes.ScalarNode(tag, text))


def _nested(key: Key, value: Any) -> dict[str, Any]:
    return {key[0]: _nested(key[1:], value) if key[1:] else value}


class _Document:
    """A YAML parser that gives only plain values, and records each key's line in `origins`.

    It walks YAML's node tree itself, so no tag can construct a Python object.
    """

    def __init__(self, name: str, *, numbered: bool = True) -> None:
        self.yaml = YAML(typ="safe", pure=True)
        self.origins: dict[Key, str] = {}
        self._name, self._numbered = name, numbered
        self._count = 0

    def load(self, text: str) -> Any:
        try:
            depth = 0
            # Check the depth on the flat events first, since `compose` is recursive.
            for event in YAML(typ="safe", pure=True).parse(text):
                depth += isinstance(event, events.CollectionStartEvent)
                depth -= isinstance(event, events.CollectionEndEvent)
                self._check_depth(depth, event.start_mark)
            root = self.yaml.compose(text)
        except MarkedYAMLError as error:
            fault = ", ".join(part for part in (error.context, error.problem) if part)
            hint = " Indent with spaces, not tabs." if r"'\t'" in fault else ""
            where = self._where(error.problem_mark)
            raise InputError(f"{where}: this is not valid YAML ({fault}).{hint}") from None
        except (YAMLError, AssertionError, ValueError) as error:
            if isinstance(error, InputError):
                raise
            fault = str(error).partition("\n")[0]
            raise InputError(f"{self._name}: this is not valid YAML in UTF-8 ({fault}).") from None
        return None if root is None else self._value(root, (), 0)

    def scalar(self, node: nodes.ScalarNode) -> Any:
        if str(node.tag).removeprefix(_TAG) not in ("null", "bool", "int", "float"):
            return node.value
        try:
            return self.yaml.constructor.construct_object(node)
        except (ValueError, KeyError, IndexError):
            where = self._where(node.start_mark)
            raise InputError(f"{where}: {node.value[:40]!r} can't be read as a value.") from None

    def _value(self, node: nodes.Node, key: Key, depth: int) -> Any:
        self._check_depth(depth, node.start_mark)
        self._count += 1
        if self._count > MAX_VALUES:
            raise InputError(
                f"{self._name} has more than the limit of {MAX_VALUES:,} values, aliases expanded."
            )
        kind = str(node.tag).removeprefix(_TAG)
        if kind not in ("map", "seq", "str", "null", "bool", "int", "float", "timestamp"):
            raise InputError(
                f"{self._where(node.start_mark)}: the tag {kind!r} is not supported. "
                "Write plain values."
            )
        if isinstance(node, nodes.MappingNode):
            return self._mapping(node, key, depth)
        if isinstance(node, nodes.SequenceNode):
            return [self._value(item, key, depth + 1) for item in node.value]
        assert isinstance(node, nodes.ScalarNode)
        return self.scalar(node)

    def _mapping(self, node: nodes.MappingNode, key: Key, depth: int) -> dict[str, Any]:
        inherited: dict[str, Any] = {}
        direct: dict[str, Any] = {}
        first: dict[str, str] = {}
        for name_node, value_node in node.value:
            where = self._where(name_node.start_mark)
            if not isinstance(name_node, nodes.ScalarNode):
                raise InputError(f"{where}: a key must be plain text.")
            name = name_node.value.strip()
            if name in first:
                raise InputError(
                    f"{where}: the key {name!r} is given twice, first at {first[name]}. Remove one."
                )
            first[name] = where
            if name == "<<":
                bases = self._value(value_node, key, depth + 1)
                for base in bases if isinstance(bases, list) else [bases]:
                    if not isinstance(base, dict):
                        raise InputError(f"{where}: '<<' needs a mapping to merge.")
                    inherited = base | inherited
                continue
            parts = tuple(name.split("."))
            self._check_depth(depth + len(parts), name_node.start_mark)
            value = self._value(value_node, key + parts, depth + len(parts))
            direct = merge(direct, _nested(parts, value))
            self.origins.setdefault(key + parts[:1], where)
            self.origins[key + parts] = where
        return inherited | direct

    def _check_depth(self, depth: int, mark: Any) -> None:
        if depth > MAX_DEPTH:
            raise InputError(f"{self._where(mark)}: nested deeper than the limit of {MAX_DEPTH}.")

    def _where(self, mark: Any) -> str:
        return f"{self._name}:{mark.line + 1}" if mark and self._numbered else self._name
