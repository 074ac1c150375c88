"""White, black and cast lists: what their entries name in a network."""

import fnmatch
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import nn

from truestep.errors import InputError, did_you_mean
from truestep.precision import operations

Entry = str | type[nn.Module]
Entries = Entry | Iterable[Entry] | None

_MINDSPORE_CLASSES = {
    "Dense": "Linear",
    "BiDense": "Bilinear",
    "Cell": "Module",
    "SequentialCell": "Sequential",
    "HSwish": "Hardswish",
    "HSigmoid": "Hardsigmoid",
    **{f"Conv{n}dTranspose": f"ConvTranspose{n}d" for n in "123"},
}
_CLASS_NAME = re.compile(r"(?:(?:mindspore|ms|torch)\.)?(?:nn\.)?([A-Za-z_]\w*)")


@dataclass(frozen=True)
class Match:
    """What one entry of the list `option` names. `exact` marks a full module path."""

    option: str
    entry: Entry
    modules: tuple[nn.Module, ...]
    operations: frozenset[str] = frozenset()
    exact: bool = False

    @property
    def text(self) -> str:
        return self.entry if isinstance(self.entry, str) else self.entry.__name__

    def overlaps(self, other: "Match") -> bool:
        """Whether the two are one entry, perhaps under two names."""
        same_operations = bool(self.operations) and self.operations == other.operations
        return same_operations or _identity(self.entry) == _identity(other.entry)


def match_list(option: str, entries: Entries, network: nn.Module) -> list[Match]:
    """Look up each entry as a module class, a path or glob, and an operation."""
    paths = dict(network.named_modules(remove_duplicate=False))
    return [_match(option, entry, paths) for entry in _checked(option, entries)]


def match_cast_list(entries: Entries, network: nn.Module) -> list[Match]:
    """MindCV's list of classes, as in "[nn.Conv2d, nn.Dense]". The text is never evaluated."""
    option = "amp_cast_list"
    if isinstance(entries, str):
        entries = [
            word.strip() for word in entries.strip().strip("[]()").split(",") if word.strip()
        ]
    matches = []
    for entry in _checked(option, entries):
        modules = _instances(entry, network.modules())
        if isinstance(entry, str) and not modules and _torch_class(entry) is None:
            known = [f"nn.{name}" for name in (*dir(nn), *_MINDSPORE_CLASSES) if name[0].isupper()]
            raise InputError(
                f'{option} takes module classes, as in "[nn.Conv2d, nn.Dense]", but {entry!r} is '
                f"not one.{did_you_mean(entry, known)}"
            )
        matches.append(Match(option, entry, modules))
    return matches


def refuse_overlap(white: list[Match], black: list[Match]) -> None:
    for first in white:
        for second in black:
            if first.overlaps(second):
                alias = "" if first.text == second.text else f" (there as {second.text!r})"
                raise InputError(
                    f"{first.text!r} is in both {first.option} and {second.option}{alias}. It "
                    "can't run in both half and fp32: take it out of one list."
                )


def forced_modules(white: list[Match], black: list[Match]) -> dict[nn.Module, bool]:
    """Each listed module, and whether it is half. A full path wins, and otherwise fp32."""
    ranked = [(match, True) for match in white] + [(match, False) for match in black]
    ranked.sort(key=lambda pair: pair[0].exact)
    return {module: half for match, half in ranked for module in match.modules}


def nearest_names(match: Match, network: nn.Module) -> str:
    paths = dict(network.named_modules())
    classes = {type(module).__name__ for module in paths.values()}
    return did_you_mean(match.text, {*paths, *classes, *operations.COMMON} - {match.text})


def _checked(option: str, entries: Any) -> list[Entry]:
    if entries is None:
        return []
    if isinstance(entries, (str, type, nn.Module)) or not isinstance(entries, Iterable):
        entries = [entries]
    entries = list(entries)
    for entry in entries:
        if not (
            isinstance(entry, str) or (isinstance(entry, type) and issubclass(entry, nn.Module))
        ):
            shown = (
                f"a {type(entry).__name__} object" if isinstance(entry, nn.Module) else repr(entry)
            )
            raise InputError(
                f"{option} takes module classes, module paths or globs ('head.*') and operation "
                f"names ('softmax'), but got {shown}."
            )
    # A set has no order of its own, and the settings must read the same in every process.
    return sorted(set(entries), key=str)


def _match(option: str, entry: Entry, paths: dict[str, nn.Module]) -> Match:
    if not isinstance(entry, str):
        return Match(option, entry, _instances(entry, paths.values()))
    if entry in paths:
        return Match(option, entry, (paths[entry],), operations.look_up(entry), exact=True)
    globbed = tuple(module for path, module in paths.items() if fnmatch.fnmatchcase(path, entry))
    modules = globbed + _instances(entry, paths.values())
    return Match(option, entry, modules, operations.look_up(entry))


def _instances(entry: Entry, modules: Iterable[nn.Module]) -> tuple[nn.Module, ...]:
    if not isinstance(entry, str):
        return tuple(module for module in modules if isinstance(module, entry))
    wanted = {_class_name(entry), _identity(entry)}
    return tuple(m for m in modules if any(kind.__name__ in wanted for kind in type(m).__mro__))


def _class_name(text: str) -> str:
    found = _CLASS_NAME.fullmatch(text)
    return found[1] if found else text


def _torch_class(text: str) -> type[nn.Module] | None:
    name = _class_name(text)
    found = getattr(nn, _MINDSPORE_CLASSES.get(name, name), None)
    return found if isinstance(found, type) and issubclass(found, nn.Module) else None


def _identity(entry: Entry) -> str:
    found = _torch_class(entry) if isinstance(entry, str) else entry
    return str(entry) if found is None else found.__name__
