"""White, black and cast lists: what their entries name in a network."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from truestep._support import selection
from truestep._support.selection import Entries
from truestep.errors import InputError, did_you_mean
from truestep.precision import operations

Entry = str | type[nn.Module]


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
    paths = selection.paths_in(network)
    return [
        Match(
            option,
            entry,
            tuple(selection.matching(entry, paths)),
            operations.look_up(entry) if isinstance(entry, str) else frozenset(),
            exact=entry in paths,
        )
        for entry in _checked(option, entries, paths)
    ]


def match_cast_list(entries: Entries, network: nn.Module) -> list[Match]:
    """MindCV's list of classes, as in "[nn.Conv2d, nn.Dense]". The text is never evaluated."""
    option = "amp_cast_list"
    if isinstance(entries, str):
        entries = [
            word.strip() for word in entries.strip().strip("[]()").split(",") if word.strip()
        ]
    matches = []
    for entry in _checked(option, entries, selection.paths_in(network)):
        modules = tuple(selection.instances(entry, network.modules()))
        if isinstance(entry, str) and not modules and selection.torch_class(entry) is None:
            names = (*dir(nn), *selection.MINDSPORE_CLASSES)
            known = [f"nn.{name}" for name in names if name[0].isupper()]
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
    names = selection.names_in(selection.paths_in(network)) | set(operations.COMMON)
    return did_you_mean(match.text, names - {match.text})


def _checked(option: str, entries: Any, paths: selection.Paths) -> list[Entry]:
    """A module is written as its path, since the settings hold the entries as text."""
    named: set[Any] = set()
    for entry in selection.entries_of(option, entries):
        if isinstance(entry, nn.Module):
            (module,) = selection.required(option, entry, paths)
            named.add(next(path for path, each in paths.items() if each is module))
        else:
            named.add(entry)
    # A set has no order of its own, and the settings must read the same in every process.
    return sorted(named, key=str)


def _identity(entry: Entry) -> str:
    found = selection.torch_class(entry) if isinstance(entry, str) else entry
    return str(entry) if found is None else found.__name__
