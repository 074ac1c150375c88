"""Listing the files below a folder once, without hidden files and run folders."""

import fnmatch
import json
import os
import shlex
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

from truestep.errors import InputError

MAX_DEPTH = 100
_CLUTTER = ("__MACOSX", "@eaDir", "lost+found")
_RUN_ENTRIES = frozenset(
    {"checkpoints", "files", "predictions", "tensorboard", "config.yaml", "metrics.jsonl"}
    | {"findings.json", "parent.json", "report.html", "summary.json"}
)

_Entries = dict[str, bool]
"""A folder's names in order, each with whether it is a folder."""


def is_run_folder(folder: Path) -> bool:
    """Return whether `folder` has a `config.yaml` that a run wrote, rather than the user."""
    config = folder / "config.yaml"
    if not config.is_file():
        return False
    with config.open("rb") as file:
        return b"\nformat_version: " in file.read(4096)


class FileTree:
    """The files and folders below `root`, in an order that is the same on every system.

    Hidden files are left out. So are run folders, and folders that hold nothing else, such as
    `runs/`. Links are followed, except those that lead back to a folder above them.

    Args:
        root: A folder, or a single file.
        ignore: Globs of files and folders to leave out. Each is matched against the path from
            `root`, and against the name alone.
        run: The folder of the present run, which may not exist yet.

    Attributes:
        ignored: The files and folders that each of the globs has matched.
        runs: The run folders that were left out.
    """

    def __init__(self, root: Path, ignore: Sequence[str] = (), run: Path | None = None) -> None:
        self.root = root
        self.ignored: dict[str, list[Path]] = {pattern: [] for pattern in ignore}
        self.runs: list[Path] = []
        self._run = run and run.resolve()
        self._listed: dict[str, _Entries | OSError] = {}
        if root.is_dir():
            self._scan(root, ())

    def files(self, folder: Path) -> list[Path]:
        """Return the files directly in `folder`."""
        return [folder / name for name, is_folder in self._entries(folder).items() if not is_folder]

    def folders(self, folder: Path) -> list[Path]:
        """Return the folders directly in `folder`."""
        return [folder / name for name, is_folder in self._entries(folder).items() if is_folder]

    def child(self, folder: Path, *names: str) -> Path | None:
        """Return the entry of `folder` that has the first of `names`, or None if it has none.

        `names` must be in lower case. The entries' letter case is ignored.
        """
        found = {_plain(name).casefold(): name for name in self._entries(folder)}
        return next((folder / found[name] for name in names if name in found), None)

    def below(self, folder: Path) -> Iterator[Path]:
        """Yield the files in and below `folder`, sorted by the parts of their paths."""
        for name, is_folder in self._entries(folder).items():
            if is_folder:
                yield from self.below(folder / name)
            else:
                yield folder / name

    def paths(self) -> Iterator[str]:
        """Yield the path of each file in a readable folder as text, which is quicker to make."""
        for folder, entries in self._listed.items():
            if isinstance(entries, dict):
                start = "" if folder == os.curdir else os.path.join(folder, "")  # noqa: PTH118
                yield from (start + name for name, is_folder in entries.items() if not is_folder)

    def name_of(self, path: Path | str) -> str:
        """Return `path` from `root`, or whole if it is not below `root`."""
        path = Path(path)
        base = self.root if path != self.root or path.is_dir() else path.parent
        return (path.relative_to(base) if path.is_relative_to(base) else path).as_posix()

    def key_to_ignore(self, paths: Sequence[Path]) -> str:
        """Return the setting `ignore_files` that also leaves out `paths`, as typed in a shell."""
        names = [*self.ignored, *map(self.name_of, paths[:20])]
        return shlex.quote(f"ignore_files={json.dumps(names, ensure_ascii=False)}")

    def _entries(self, folder: Path) -> _Entries:
        if str(folder) not in self._listed:  # A key can name a hidden folder, or one elsewhere.
            if not folder.is_dir():
                fault = "is a file, not a folder" if folder.exists() else "does not exist"
                raise InputError(f"{folder} {fault}. Check the path, and unpack archives first.")
            self._scan(folder, ())
        if isinstance(entries := self._listed[str(folder)], OSError):
            raise entries
        return entries

    def _scan(self, folder: Path, above: tuple[Path, ...]) -> bool:
        """List `folder` and all below it, and return whether it belongs in its parent's list.

        `above` has the real paths of the folders that lead to it.
        """
        if len(above) > MAX_DEPTH:
            raise InputError(f"{self.root} is nested deeper than the limit of {MAX_DEPTH} folders.")
        is_plain = above and not folder.is_symlink()
        real = above[-1] / folder.name if is_plain else folder.resolve()
        if not is_plain and any(parent.is_relative_to(real) for parent in above):
            return False
        try:
            with os.scandir(folder) as scanned:
                found = {entry.name: entry.is_dir() for entry in scanned}
            is_run = real == self._run or ("config.yaml" in found and is_run_folder(folder))
        except OSError as error:  # It matters only if a reader asks for this folder.
            self._listed[str(folder)] = error
            return True
        # A run that is still reading its data has locked its folder, but has no config yet.
        if above and (is_run or found.keys() == {".lock"}):
            self.runs.append(folder)
            return False

        entries: _Entries = {}
        held_runs = bool(self._run and self._run.is_relative_to(real))
        for name in sorted(found, key=_plain):
            is_unseen = name[0] == "." or name in _CLUTTER or (is_run and name in _RUN_ENTRIES)
            if is_unseen or (self.ignored and self._ignores(folder / name)):
                continue
            if not found[name] or self._scan(folder / name, (*above, real)):
                entries[name] = found[name]
            else:
                held_runs = True
        if above and held_runs and entries.keys() <= {"report.html"}:
            return False
        self._listed[str(folder)] = entries
        return True

    def _ignores(self, path: Path) -> bool:
        """Return whether a glob matches `path`, and record the match."""
        names = _plain(path.name), _plain(self.name_of(path)), str(path)
        for pattern, matched in self.ignored.items():
            glob = _plain(pattern).removeprefix("./").rstrip("/")
            if glob in names or any(fnmatch.fnmatchcase(name, glob) for name in names[:2]):
                matched.append(path)
                return True
        return False


def _plain(name: str) -> str:
    """Strip `name` and compose its accents, which macOS stores as separate characters."""
    return unicodedata.normalize("NFC", name).strip()
