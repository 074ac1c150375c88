"""Finds the modules and operations that the AMP white, black and cast lists name."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from truestep._support import selection
from truestep._support.selection import Entries
from truestep.errors import InputError, did_you_mean
from truestep.precision import operations

Entry = str | type[nn.Module]


@dataclass(frozen=True)
class EntryMatch:
    """One entry of an AMP list, with the modules and operations that it names in a network.

    Attributes:
        option: The name of the list, such as "amp_black_list".
        exact: Whether the entry is a module's full path, which wins over a class or a glob.
    """

    option: str
    entry: Entry
    modules: tuple[nn.Module, ...]
    operations: frozenset[str] = frozenset()
    exact: bool = False

    @property
    def text(self) -> str:
        return self.entry if isinstance(self.entry, str) else self.entry.__name__

    def overlaps(self, other: "EntryMatch") -> bool:
        """Return whether both entries name the same thing, perhaps under different names."""
        same_operations = bool(self.operations) and self.operations == other.operations
        return same_operations or _identity(self.entry) == _identity(other.entry)


def match_list(option: str, entries: Entries, network: nn.Module) -> list[EntryMatch]:
    """Look up each entry of an AMP list as a module class, a path or glob, or an operation."""
    paths = selection.paths_in(network)
    return [
        EntryMatch(
            option,
            entry,
            tuple(selection.matching(entry, paths)),
            operations.look_up(entry) if isinstance(entry, str) else frozenset(),
            exact=entry in paths,
        )
        for entry in _checked(option, entries, paths)
    ]


def match_cast_list(entries: Entries, network: nn.Module) -> list[EntryMatch]:
    """Find the modules whose classes MindCV's `amp_cast_list` names.

    The list may be text, as in "[nn.Conv2d, nn.Dense]", which is parsed and never evaluated.
    """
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
        matches.append(EntryMatch(option, entry, modules))
    return matches


def refuse_overlap(white: list[EntryMatch], black: list[EntryMatch]) -> None:
    """Raise `InputError` if an entry is in both the white list and the black list."""
    for first in white:
        for second in black:
            if first.overlaps(second):
                alias = "" if first.text == second.text else f" (there as {second.text!r})"
                raise InputError(
                    f"{first.text!r} is in both {first.option} and {second.option}{alias}. It "
                    "can't run in both half and fp32: take it out of one list."
                )


def forced_modules(white: list[EntryMatch], black: list[EntryMatch]) -> dict[nn.Module, bool]:
    """Map each listed module to True if it must run in half, and to False if in fp32.

    If both lists reach a module, an entry with its full path wins, and otherwise the black list.
    """
    ranked = [(match, True) for match in white] + [(match, False) for match in black]
    ranked.sort(key=lambda pair: pair[0].exact)
    return {module: half for match, half in ranked for module in match.modules}


def nearest_names(match: EntryMatch, network: nn.Module) -> str:
    """Return a "Did you mean" hint for an entry that matched nothing, or an empty string."""
    names = selection.names_in(selection.paths_in(network)) | set(operations.COMMON)
    return did_you_mean(match.text, names - {match.text})


def _checked(option: str, entries: Any, paths: selection.Paths) -> list[Entry]:
    """Validate a list's entries, and return them sorted and without duplicates.

    A module object is replaced by its path, because the saved settings hold entries as text.
    """
    named: set[Any] = set()
    for entry in selection.entries_of(option, entries):
        if isinstance(entry, nn.Module):
            (module,) = selection.required(option, entry, paths)
            named.add(next(path for path, each in paths.items() if each is module))
        else:
            named.add(entry)
    # A set's order differs between processes, and the settings must be equal on all ranks.
    return sorted(named, key=str)


def _identity(entry: Entry) -> str:
    """Return a name that is the same for all spellings of an entry, as "nn.Dense" and nn.Linear."""
    found = selection.torch_class(entry) if isinstance(entry, str) else entry
    return str(entry) if found is None else found.__name__
