"""A folder of checkpoints, each of which is either complete or absent at every moment."""

import contextlib
import itertools
import re
from collections.abc import Collection, Iterator

from truestep.checkpoint.format import read_manifest
from truestep.checkpoint.storage.base import MANIFEST, Storage, cause
from truestep.errors import CheckpointError

_STEP = re.compile(r"step-(\d{8,})")
_SPARE = ".replaced-"
"""The prefix of a new checkpoint's name while it replaces another of the same step."""
_OURS = re.compile(rf"({re.escape(_SPARE)})?step-.*")


def _name(step: int) -> str:
    return f"step-{step:08d}"


class Store:
    """The checkpoints of a run, which one process at a time writes."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self._facts: dict[int, tuple[int | None, bool]] = {}
        self._replacing = False

    def folder(self, step: int) -> Storage:
        return self.storage / _name(step)

    def steps(self) -> list[int]:
        """Return the steps of the checkpoints here, intact or not, newest first."""
        matches = map(_STEP.fullmatch, self.storage.folders())
        return sorted((int(match[1]) for match in matches if match), reverse=True)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Lock the folder for this process, and clean up what a killed process has left."""
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(self.storage.held())
                self._recover()
            except OSError as error:
                raise self.unwritable(error) from None
            yield

    def unwritable(self, error: OSError) -> CheckpointError:
        """Return the error to raise when the folder can't be written."""
        return CheckpointError(
            f"Can't write checkpoints to {self.storage}: {cause(error)}. Mend that, or choose "
            "another folder."
        )

    def _recover(self) -> None:
        """Delete unfinished checkpoints, and clean up after a kill during the re-saving of a step.

        If both copies of that step exist, the old one stays. If only the new one does, it is
        renamed from its temporary name.
        """
        self.clear_unfinished()
        folders = self.storage.folders()
        for spare in folders:
            if spare.startswith(_SPARE) and _OURS.fullmatch(spare):
                if (name := spare.removeprefix(_SPARE)) in folders:
                    self.storage.remove(spare)
                else:
                    self.storage.rename(spare, name)

    def clear_unfinished(self) -> None:
        self.storage.clear_unfinished(_OURS)

    def begin(self, step: int) -> str:
        """Start a checkpoint, and return the name of the subfolder in which to write its files.

        An existing checkpoint of that step stays until `commit`.
        """
        self._replacing = bool(self.folder(step).names()) or self.storage.is_link(_name(step))
        return self.storage.begin(_SPARE * self._replacing + _name(step))

    def commit(self, step: int) -> None:
        """Finish the checkpoint that `begin` started, replacing any other of the same step."""
        name = _name(step)
        self.storage.commit(_SPARE * self._replacing + name)
        self._facts.pop(step, None)
        if self._replacing:
            self.storage.remove(name) if self._is_only_ours(step) else self.set_aside(step, "old")
            self.storage.rename(_SPARE + name, name)

    def prune(self, newest: int, keep: int | None, spared: Collection[int]) -> list[int]:
        """Remove each checkpoint that has at least `keep` later ones, up to the step `newest`.

        A rolling checkpoint (a timed save that is to last only until the next save) doesn't count
        as a later one, and is itself removed once it has any. A later checkpoint also doesn't count
        if it has more non-finite tensors. The steps in `spared` always stay, as do symbolic links,
        checkpoints that hold a user's file, and those whose manifest can't be read.

        Returns:
            The steps that stay only because later checkpoints have more non-finite tensors, or a
            damaged manifest.
        """
        steps, held_back = [step for step in self.steps() if step <= newest], []
        counted: list[int] = []
        for index, step in enumerate(steps):
            bad, is_rolling = self._facts_of(step)
            later, needed = (steps[:index], 1) if is_rolling else (counted, keep)
            if needed and len(later) >= needed and step not in spared and bad is not None:
                counts = map(self.count_not_finite, later)
                as_good = (count for count in counts if count is not None and count <= bad)
                if len(list(itertools.islice(as_good, needed))) < needed:
                    held_back.append(step)
                else:
                    self.remove(step)
            counted += [] if is_rolling else [step]
        return held_back

    def remove(self, step: int) -> None:
        """Delete a checkpoint, unless it is a link or holds a user's file."""
        if self._is_only_ours(step):
            self.storage.remove(_name(step))
            self._facts[step] = None, False

    def count_not_finite(self, step: int) -> int | None:
        """Return how many of a checkpoint's tensors are not finite. None if it is unreadable."""
        return self._facts_of(step)[0]

    def _facts_of(self, step: int) -> tuple[int | None, bool]:
        """Return a checkpoint's count of non-finite tensors, and whether the next save prunes it.

        Both come from its manifest, and are cached. An unreadable manifest gives (None, False).
        """
        if step not in self._facts:
            try:
                manifest = read_manifest(self.folder(step))
                self._facts[step] = manifest["not_finite"], manifest["rolling"]
            except CheckpointError:
                self._facts[step] = None, False
        return self._facts[step]

    def set_aside(self, step: int, why: str) -> None:
        """Rename a checkpoint to `step-N.<why>`, which is never resumed from or pruned."""
        taken = self.storage.names()
        names = (f"{_name(step)}.{why}" + (f"-{n}" if n > 1 else "") for n in itertools.count(1))
        self.storage.rename(_name(step), next(name for name in names if name not in taken))

    def _is_only_ours(self, step: int) -> bool:
        """Return whether a checkpoint is safe to delete: no link, and without a user's file."""
        try:
            ours = {MANIFEST, *read_manifest(self.folder(step))["files"]}
        except CheckpointError:
            return False
        return not self.storage.is_link(_name(step)) and ours.issuperset(self.folder(step).names())
