"""Finds the modules that an option's entries select: objects, classes, names, paths or globs."""

import fnmatch
import re
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from truestep.errors import InputError, did_you_mean

Entry = str | type[nn.Module] | nn.Module
Entries = Entry | Iterable[Entry] | None
Paths = Mapping[str, nn.Module]

MINDSPORE_CLASSES = {
    "Dense": "Linear",
    "BiDense": "Bilinear",
    "Cell": "Module",
    "SequentialCell": "Sequential",
    "HSwish": "Hardswish",
    "HSigmoid": "Hardsigmoid",
    **{f"Conv{n}dTranspose": f"ConvTranspose{n}d" for n in "123"},
}
_CLASS_NAME = re.compile(r"(?:(?:mindspore|ms|torch)\.)?(?:nn\.)?([A-Za-z_]\w*)")


def paths_in(network: nn.Module, loss: nn.Module | None = None) -> dict[str, nn.Module]:
    """Return a dict of every dotted path to its module. The loss's paths start with "loss"."""
    of_loss = {} if loss is None else dict(loss.named_modules(None, "loss", False))
    of_network = dict(network.named_modules(remove_duplicate=False))
    return of_network | {path: module for path, module in of_loss.items() if path not in of_network}


def entries_of(option: str, entries: Any) -> list[Entry]:
    """Return the value of an option that selects modules as a list, or raise `EntryError`.

    Each entry must be a module, a module class or a string. `option` is the name for the error.
    """
    if entries is None:
        return []
    is_one = isinstance(entries, str | type | nn.Module) or not isinstance(entries, Iterable)
    entries = [entries] if is_one else list(entries)
    for entry in entries:
        is_class = isinstance(entry, type) and issubclass(entry, nn.Module)
        if not (is_class or isinstance(entry, str | nn.Module)):
            raise EntryError(
                f"{option} takes modules, module classes or their names ('nn.Linear'), and paths "
                f"or globs ('head.*'), but got {entry!r}."
            )
    return entries


class EntryError(InputError, TypeError):
    """Raised for an entry whose type can't select a module, such as a number."""


def matching(entry: Entry, paths: Paths) -> list[nn.Module]:
    """Return the modules in `paths` that `entry` selects: a module, class, class name or glob.

    A string that is exactly one module's path selects only that module.
    """
    if isinstance(entry, nn.Module):
        return [entry] if any(module is entry for module in paths.values()) else []
    if isinstance(entry, str) and entry in paths:
        return [paths[entry]]
    globbed = [
        m
        for path, m in paths.items()
        if isinstance(entry, str) and fnmatch.fnmatchcase(path, entry)
    ]
    return list(dict.fromkeys([*globbed, *instances(entry, paths.values())]))


def required(option: str, entry: Entry, paths: Paths) -> list[nn.Module]:
    """Return the modules that `entry`, such as a class or a glob, selects, or raise if none.

    The `InputError` names `option`, and suggests the nearest path or class name.
    """
    if modules := matching(entry, paths):
        return modules
    shown = f"A {type(entry).__name__}" if isinstance(entry, nn.Module) else repr(entry)
    hint = did_you_mean(entry, names_in(paths), most=1) if isinstance(entry, str) else ""
    raise InputError(f"{shown} in {option} matches no module.{hint}")


def names_in(paths: Paths) -> set[str]:
    """Return all paths and class names, from which an error suggests the nearest."""
    return {*paths, *(type(module).__name__ for module in paths.values())}


def instances(entry: str | type, modules: Iterable[nn.Module]) -> list[nn.Module]:
    """Return the modules that are instances of a class, given as the class or by its name."""
    if not isinstance(entry, str):
        return [module for module in modules if isinstance(module, entry)]
    wanted = {_class_name(entry), getattr(torch_class(entry), "__name__", None)}
    return [m for m in modules if any(kind.__name__ in wanted for kind in type(m).__mro__)]


def torch_class(text: str) -> type[nn.Module] | None:
    """Return the `torch.nn` class with this PyTorch or MindSpore name, or None if there is none."""
    name = _class_name(text)
    found = getattr(nn, MINDSPORE_CLASSES.get(name, name), None)
    return found if isinstance(found, type) and issubclass(found, nn.Module) else None


def _class_name(text: str) -> str:
    found = _CLASS_NAME.fullmatch(text)
    return found[1] if found else text
