"""A folder of checkpoints, in which each is whole or absent at every moment."""

import fcntl
import itertools
import re
import shutil
import warnings
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import IO, Any

from truestep.checkpoint.format import MANIFEST, Damaged, read_manifest, sync, verify
from truestep.errors import CheckpointError

_STEP = re.compile(r"step-(\d{8,})")


class Store:
    """The folder of a run's checkpoints, which one process at a time writes to."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._lock: IO[bytes] | None = None

    def path(self, step: int, prefix: str = "") -> Path:
        return self.directory / f"{prefix}step-{step:08d}"

    def steps(self) -> list[int]:
        """Of the checkpoints here, good or not, newest first."""
        names = [path.name for path in self.directory.glob("step-*") if path.is_dir()]
        return sorted((int(m[1]) for m in map(_STEP.fullmatch, names) if m), reverse=True)

    def open(self) -> None:
        """Take the folder for this process, and clear up after one that was killed."""
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            self._lock = (self.directory / ".lock").open("ab")
            # Unlike flock's, this lock is not inherited by loader workers, which outlive a kill.
            fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._recover()
            self.begin(0).rmdir()
        except BlockingIOError:
            raise CheckpointError(
                f"{self.directory} is in use by another process. Wait for it, or choose another "
                "folder."
            ) from None
        except OSError as error:
            raise CheckpointError(
                f"Can't write checkpoints to {self.directory}: {error.strerror}. Choose another "
                "folder."
            ) from error

    def close(self) -> None:
        if self._lock is not None:
            self._lock.close()
            self._lock = None

    def _recover(self) -> None:
        for old in self.directory.glob(".replaced-step-*"):
            target = old.with_name(old.name.removeprefix(".replaced-"))
            if not target.exists():
                old.rename(target)
        for prefix in (".replaced-", ".writing-", ".removing-"):
            for leftover in self.directory.glob(f"{prefix}step-*"):
                shutil.rmtree(leftover)

    def begin(self, step: int) -> Path:
        """The folder to write in, which `commit` gives its real name."""
        folder = self.path(step, ".writing-")
        folder.mkdir(exist_ok=True)
        return folder

    def commit(self, step: int) -> None:
        folder, target, old = (self.path(step, p) for p in (".writing-", "", ".replaced-"))
        sync(folder)
        if target.exists() and _is_only_ours(target):
            target.rename(old)
        elif target.exists():
            self.set_aside(step, "old")
        folder.rename(target)
        sync(self.directory)
        shutil.rmtree(old, ignore_errors=True)

    def abandon(self, step: int) -> None:
        shutil.rmtree(self.path(step, ".writing-"), ignore_errors=True)

    def prune(self, newest: int, keep: int | None, spared: Collection[int]) -> None:
        """Remove all but the last `keep` up to `newest`. One with a user's file in it stays."""
        older = [step for step in self.steps() if step <= newest]
        for step in older[keep:] if keep is not None else ():
            if step not in spared and _is_only_ours(self.path(step)):
                shutil.rmtree(self.path(step).rename(self.path(step, ".removing-")))

    def set_aside(self, step: int, why: str) -> None:
        """Keep a checkpoint under a name that is never resumed from, counted or pruned."""
        suffixes = (f".{why}" + (f"-{n}" if n > 1 else "") for n in itertools.count(1))
        paths = (self.path(step).with_suffix(suffix) for suffix in suffixes)
        self.path(step).rename(next(path for path in paths if not path.exists()))

    def newest_good(self, steps: Iterable[int]) -> tuple[int, dict[str, Any]]:
        """The first of these that is whole, with its manifest. Warns of each one before it."""
        faults = []
        for step in steps:
            try:
                manifest = verify(self.path(step))
            except Damaged as fault:
                faults.append(str(fault))
                continue
            for text in faults:
                warnings.warn(
                    f"A checkpoint is damaged: {text}. Using {self.path(step).name}.", stacklevel=2
                )
            return step, manifest
        raise CheckpointError(
            f"No checkpoint in {self.directory} is whole: {'; '.join(faults)}. Nothing was "
            "deleted. Restore one from a copy, or start a new run in another folder."
        )


def _is_only_ours(folder: Path) -> bool:
    try:
        ours = {MANIFEST, *read_manifest(folder)["files"]}
    except CheckpointError:
        return False
    return all(path.name in ours for path in folder.iterdir())
