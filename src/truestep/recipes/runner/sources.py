"""Recognising the files that settings name, such as a base model, after they have moved."""

import hashlib
from pathlib import Path
from typing import Any

from truestep.checkpoint import checkpoint_at, newest_step
from truestep.recipes.common.files import RunFiles, is_main_process
from truestep.recipes.runner.plan import Plan

FILE_NAME = "sources.json"
"""The run's file that has, by key, the fingerprint of each file or folder that a setting names."""

_WEIGHT_SUFFIXES = (".safetensors", ".bin")
_BLOCKS, _BLOCK_BYTES = 256, 4096


def local_path(value: Any) -> Path | None:
    """Return a setting's value as a path if it is an absolute path that exists, or else None."""
    try:
        is_path = isinstance(value, str | Path) and Path(value).is_absolute()
        return Path(value) if is_path and Path(value).exists() else None
    except OSError:  # Ordinary text can be too long for a path.
        return None


def keep_sources(plan: Plan, files: RunFiles) -> None:
    """Save a hash of each file or folder, such as a base model, that an unchangeable key names.

    A resume can then accept a new path with the same contents. Only rank 0 writes, and only once.
    """
    if is_main_process() and not files.has(FILE_NAME):
        paths = {key: local_path(value) for key, value in plan.settings if not plan.may_change(key)}
        if found := {key: fingerprint(path) for key, path in paths.items() if path}:
            files.keep_json(FILE_NAME, found)


def has_same_contents(key: str, before: Any, after: Any, files: RunFiles) -> bool:
    """Return whether the new path `after` of the setting `key` has the contents that `before` had.

    It compares with the hash that the run has saved, or else with the files at `before`. If neither
    exists, any contents are accepted.
    """
    old, new = local_path(before), local_path(after)
    if new is None or not isinstance(before, str):
        return False
    if known := (files.read_json(FILE_NAME) or {}).get(key) or (old and fingerprint(old)):
        return known == fingerprint(new)
    return old is None and Path(before).is_absolute()


def fingerprint(path: Path) -> str | None:
    """Return a hash of a file, or of the weight files in a model's folder or a run folder.

    Of a file over 1 MiB only evenly spaced blocks are read, so a large model takes no longer. A
    folder without weight files has no fingerprint.
    """
    files = [path] if path.is_file() else _weight_files(path)
    total = hashlib.sha256()
    for each in files:
        size = each.stat().st_size
        total.update(b"%d:" % size)
        with each.open("rb") as file:
            for offset in range(0, size, max(size // _BLOCKS, _BLOCK_BYTES)):
                file.seek(offset)
                total.update(file.read(_BLOCK_BYTES))
    return total.hexdigest() if files else None


def _weight_files(folder: Path) -> list[Path]:
    """Return the weight files in `folder`, or in the newest intact checkpoint below it."""
    step = newest_step(folder)
    files = sorted((folder if step is None else Path(checkpoint_at(folder, step))).iterdir())
    return [file for file in files if file.suffix in _WEIGHT_SUFFIXES and file.is_file()]
