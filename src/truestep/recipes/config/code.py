"""Importing the Python objects that settings name as `package.module:Name` or `file.py:Name`."""

import hashlib
import importlib
import importlib.util
import re
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from truestep.errors import InputError, did_you_mean
from truestep.recipes.config.paths import expand

_REFERENCE = re.compile(r"(.+\.py|[^\W\d][\w.]*):[^\W\d]\w*")


def is_code(value: object) -> bool:
    """Return whether `value` has the form `package.module:Name` or `file.py:Name`."""
    return isinstance(value, str) and _REFERENCE.fullmatch(value) is not None


def is_moved_code(before: Any, after: Any) -> bool:
    """Return whether two `place:Name` references have the same `Name`, whatever their places.

    A run takes that to mean that its code has moved to another file or module.
    """
    return is_code(before) and is_code(after) and before.split(":")[-1] == after.split(":")[-1]


def with_absolute_path(reference: str, fallback_folder: Path) -> str:
    """Return `file.py:Name` with an absolute path, so that it works from any current folder.

    A file that is not in the current folder is looked for in `fallback_folder`. A reference to a
    module is returned unchanged.
    """
    place, _, name = reference.rpartition(":")
    if not place.endswith(".py"):
        return reference
    path = expand(place)
    if not path.exists() and (fallback_folder / path).exists():
        path = fallback_folder / path
    return f"{path.resolve()}:{name}"


def load_code(reference: str) -> Any:
    """Import and return the class or function that `reference` names. This runs its module."""
    place, _, name = reference.rpartition(":")
    if place.endswith(".py") and not Path(place).is_file():
        raise InputError(f"{place} does not exist, so {name} can't be imported. Check the path.")
    try:
        module = _import_file(Path(place)) if place.endswith(".py") else _import_module(place)
    except Exception as error:
        raise InputError(f"{place} can't be imported: {describe_failure(error)}") from error
    if not callable(getattr(module, name, None)):
        nearest = did_you_mean(name, dir(module), most=1)
        raise InputError(f"{place} has no class or function {name!r}.{nearest}")
    return getattr(module, name)


def describe_failure(error: Exception) -> str:
    """Describe an exception in one line, with the last line of the user's code that ran."""
    not_users = (str(Path(__file__).parents[2]), sys.base_prefix + "/lib", "<")
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith(not_users) and "site-packages" not in frame.filename
    ]
    where = f" (at {frames[-1].filename}:{frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{where}"


def _add_to_search_path(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()


def _import_module(name: str) -> ModuleType:
    _add_to_search_path(Path.cwd())  # as `python -m truestep` does
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    """Import a Python file, under its usual module name if that name leads to this file.

    Dataloader workers and neighbouring files can then import it too. Otherwise the module gets a
    name that is derived from the path.
    """
    _add_to_search_path(path.parent)
    found = importlib.util.find_spec(path.stem) if path.stem.isidentifier() else None
    if found and found.origin and Path(found.origin).resolve() == path.resolve():
        return importlib.import_module(path.stem)
    name = f"truestep_user_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
