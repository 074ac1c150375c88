"""Atomic writes, strict JSON, and the files that a recipe keeps in its run folder."""

import json
import shutil
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import truestep as ts
from truestep.checkpoint import open_storage, sync_to_disk
from truestep.errors import InputError
from truestep.migrations.run_folders import DataRule, HoldoutRule, TextRule
from truestep.recipes.common.text import read_lines

PARTIAL = ".partial-"
"""The start of the name under which a file or folder is written before it is whole."""


class Conflict(NamedTuple):
    """A reason why data may be misread, and a sentence with the key that settles it.

    `is_fault` is False if the reading is right whenever the data is the run's own.
    """

    cause: str
    repair: str
    is_fault: bool = True

    def error(self) -> InputError:
        return InputError(f"{self.cause} {self.repair}".strip())


def is_main_process() -> bool:
    """Return whether this is rank 0 or the only process. It needs no process group."""
    return ts.placement().rank == 0


def strict_json(value: Any, indent: int | None = None) -> str:
    """Return `value` as JSON, with null for NaN and infinity, and text for types that it lacks."""
    finite = json.loads(json.dumps(value, default=str), parse_constant=lambda _: None)
    return json.dumps(finite, indent=indent)


def write_whole(path: Path, write: Callable[[Path], object]) -> None:
    """Write a file atomically: `write` fills a temporary file, which is renamed to `path`."""
    partial = path.with_name(PARTIAL + path.name)
    try:
        write(partial)
        sync_to_disk(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_whole_folder(path: Path, write: Callable[[Path], object]) -> None:
    """Write a folder atomically: `write` fills a temporary one. `path` must be absent or empty."""
    partial = path.with_name(PARTIAL + path.name)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    try:
        write(partial)
        for file in filter(Path.is_file, partial.rglob("*")):
            sync_to_disk(file)
        partial.replace(path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


class RunFiles:
    """The files that a run needs beside its weights, such as class names or a vocabulary.

    Each file is written once, so that a resumed run sees what the first start saw.

    Args:
        folder: The folder that holds the files.
        timeout_seconds: How long the other ranks wait for a file that rank 0 writes.
    """

    def __init__(self, folder: Path, timeout_seconds: float = 600) -> None:
        self.folder = folder
        # The runner sets these: the run's folder, which is never data, and whether an earlier
        # command has started the run.
        self.run_folder: Path | None = None
        self.has_started = False
        self.is_dry_run = False
        # While a started run reads data, this collects what would stop a new run. The runner then
        # stops the command, unless `Holdout` has found that the data is the run's own.
        self.conflicts: list[Conflict] | None = None
        self.has_own_data = False
        self._timeout_seconds = timeout_seconds
        # A migration fills these: values that `read_json` returns for files that are absent, the
        # choice of validation items for a run without a list of them, and the test for the run's
        # data for a run without a sample of it.
        self.unsaved: dict[str, Any] = {}
        self.holdout_rule: HoldoutRule | None = None
        self.data_rule: DataRule | None = None
        self.training_data: Path | None = None
        self.text_rule: TextRule | None = None  # How a language model's files became tokens.

    def has(self, name: str) -> bool:
        """Return whether the run has the file `name`."""
        return (self.folder / name).exists()

    def path(self, name: str) -> Path:
        """Return the path of the file `name`. Raises `InputError` if the run lacks it."""
        if not self.has(name):
            raise InputError(f"{self.folder / name} is missing. Copy run folders whole.")
        return self.folder / name

    def checkpoints(self, name: str) -> Path | str:
        """Return a folder for the checkpoints of a network that is trained before the main one."""
        return self.folder / name

    def keep(self, name: str, write: Callable[[Path], object]) -> Path:
        """Return the path of the file `name`, which `write(path)` creates unless it exists.

        Call it on every rank. Only rank 0 calls `write`, and the others wait for the file.
        """
        path = self.folder / name
        if is_main_process() and not path.exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            write_whole(path, write)
        deadline = time.monotonic() + self._timeout_seconds
        while not path.exists():
            if time.monotonic() > deadline:
                raise InputError(
                    f"rank 0 has not written {path} in {self._timeout_seconds:g} s. Put --out "
                    "where all machines see it, or raise timeout_seconds."
                )
            time.sleep(0.1)
            self._look_for(name)
        return path

    def _look_for(self, name: str) -> None:
        """Refresh this rank's view of the folder, so that it sees `name` once rank 0 writes it."""
        open_storage((self.folder / name).parent).names()  # NFS caches that a name is absent.

    def keep_lines(self, name: str, lines: Iterable[str]) -> list[str]:
        """Write `lines` as the text file `name` unless it exists, and return the file's lines."""
        text = "".join(f"{line}\n" for line in lines)
        return read_lines(self.keep(name, lambda path: path.write_text(text, encoding="utf-8")))

    def keep_json(self, name: str, value: Any) -> None:
        """Write `value` as the JSON file `name`, unless that file exists."""
        self.keep(name, lambda path: path.write_text(json.dumps(value, indent=0) + "\n"))

    def read_json(self, name: str) -> Any:
        """Return the value in the JSON file `name`, or None if the run has no such file."""
        if not self.has(name):
            return self.unsaved.get(name)
        try:
            return json.loads(self.path(name).read_bytes())
        except (ValueError, RecursionError):
            raise InputError(f"{self.folder / name} is damaged. Copy the run again.") from None
