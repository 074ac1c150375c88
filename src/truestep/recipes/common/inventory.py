"""Accounting for each file under `--data`: what was read as which split, and what was not."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import TypeVar

from truestep.errors import InputError
from truestep.recipes.common.file_tree import FileTree
from truestep.recipes.common.files import Conflict, RunFiles
from truestep.recipes.common.folders import (
    SPLITS,
    SUFFIXES,
    UNREAD,
    has_suffix,
    split_in,
    split_named,
)
from truestep.recipes.common.tables import read_json_rows
from truestep.recipes.common.text import MAX_LINE_CHARACTERS, some, tidy

logger = logging.getLogger("truestep")

P = TypeVar("P", Path, str)

_MOST_GROUPS = 6
_TABLES, _LISTS = (".csv", ".tsv"), (".txt", ".lst", ".list", ".jsonl", ".json")
_CELL = re.compile(r'[^,;|\t"\r\n]+')


class Inventory(FileTree):
    """The files under `--data`, and what a recipe's reader has made of each.

    The reader lists folders through this tree, reports its choices with `read`, `pass_over` and
    `conflict`, and then calls `account`.

    Args:
        root: The data's folder, or a single file.
        ignore: The setting `ignore_files`.
        run_files: The files of the run that reads the data.
    """

    def __init__(
        self, root: Path, ignore: Sequence[str] = (), run_files: RunFiles | None = None
    ) -> None:
        super().__init__(root, ignore, run_files.run_folder if run_files else None)
        self._files = run_files
        self._members: dict[str, list[str]] = defaultdict(list)
        self._read: dict[str, dict[str, None]] = defaultdict(dict)
        self._passed: dict[str, dict[str, None]] = defaultdict(dict)

    def read(self, role: str, paths: Iterable[Path | str]) -> None:
        """Record that these files are read as "train", "val", "test", or else such as "labels"."""
        self._read[role].update(dict.fromkeys(map(str, paths)))

    def read_members(self, split: str, paths: Iterable[str]) -> None:
        """Record that these pictures inside shards are in `split`, so that lists are checked."""
        self._members[split] += paths

    def pass_over(self, paths: Iterable[Path | str], reason: str) -> None:
        """Record that these files are left out on purpose, for a `reason` such as "no masks"."""
        self._passed[reason].update(dict.fromkeys(map(str, paths)))

    def unmentioned(self, paths: Iterable[P]) -> list[P]:
        """Return those of `paths` that are neither read nor passed over on purpose."""
        known = set[str]().union(*self._read.values(), *self._passed.values())
        return [path for path in paths if str(path) not in known]

    def conflict(self, paths: Sequence[Path], says: str, repair: str = "") -> None:
        """Call `disagree` for files or folders that `ignore_files` can leave out.

        Args:
            paths: The files or folders that disagree. The message starts with the first.
            says: The rest of that sentence, such as "gives other classes than the folders".
            repair: A sentence that names the key by which they would be read, if there is one.
        """
        key = self.key_to_ignore(paths)
        without = f"To go on without {'them' if paths[1:] else 'it'}, add {key}"
        self.disagree(f"{_shown(str(paths[0]))} {says}.", f"{repair} {without}".strip())

    def disagree(self, fault: str, repair: str) -> None:
        """Stop, since part of the data says something else than the chosen reading.

        In a started run this call returns, since a run keeps the reading of its own data. The
        runner stops afterwards if the data is not the run's (see `RunFiles.conflicts`).
        """
        files, conflict = self._files, Conflict(fault, repair)
        if not (files and files.has_started):
            raise conflict.error()
        if files.conflicts is not None:
            files.conflicts.append(conflict)

    def check_training(
        self, pictures: Iterable[Path], below: Path, repair: str, *, can_ignore: bool = True
    ) -> None:
        """Stop if training `pictures` lie in a folder under `below` that is named val or test."""
        start = len(str(below / "x")) - 1
        folders = {str(path)[start:].rpartition(os.sep)[0]: None for path in pictures}
        scored = (_first_named(below, folder, ("val", "test")) for folder in folders)
        if found := list(dict.fromkeys(filter(None, scored))):
            says = "is named as a split that is scored, but would be trained on"
            if can_ignore:
                self.conflict(found, says, repair)
            else:
                self.disagree(f"{_shown(str(found[0]))} {says}.", repair)

    def account(
        self, repair: str | Callable[[Path], str] = "", suffixes: Iterable[str] = ()
    ) -> None:
        """Check the files that the reader has not mentioned, and log what became of all files.

        Such a file is a `conflict` if it is a table or list that puts a picture which was read
        into another split. So is a data file in a split of which nothing was read.

        Args:
            repair: As for `conflict`, or a function from the table or list to that sentence.
            suffixes: The suffixes of data files, besides those of the files that were read.
        """
        others = self.unmentioned(self.paths())
        kinds = {_suffix(path) for split in SPLITS for path in self._read.get(split, ())}
        lists = dict(self._disagreeing_lists(others)) if kinds & SUFFIXES or self._members else {}
        if disagreeing := lists or self._unread_splits(others, kinds.union(suffixes)):
            first, says = next(iter(disagreeing.items()))
            self.conflict(list(disagreeing), says, repair(first) if callable(repair) else repair)
        self._check_formats(others)

        for role in [*SPLITS, *(role for role in self._read if role not in SPLITS)]:
            if paths := self._read.get(role, {}):
                logger.info("Read as %s: %s.", role, self._summary(paths))
        for reason, paths in self._passed.items():
            if paths:
                logger.info("Passed over (%s): %s.", reason, self._summary(paths))
        for pattern, matched in self.ignored.items():
            if not matched:
                logger.warning("ignore_files has %r, which matches nothing in the data.", pattern)
        if ignored := [str(path) for matched in self.ignored.values() for path in matched]:
            logger.info("Passed over (ignore_files): %s.", self._summary(ignored))
        if runs := [self.name_of(folder) for folder in self.runs]:
            logger.info("Passed over (run folders): %s.", some(runs, most=3))
        if others:
            logger.info("Passed over: %s.", self._summary(others))

    def _check_formats(self, others: list[str]) -> None:
        """Stop at pictures such as HEIC files among those of a split, unless they have copies."""
        unread = [Path(path) for path in others if _suffix(path) in UNREAD]
        read = [Path(p) for split in SPLITS for p in self._read.get(split, ())] if unread else []
        folders, stems = {path.parent for path in read}, {path.with_suffix("") for path in read}
        if lost := [p for p in unread if p.parent in folders and p.with_suffix("") not in stems]:
            globs = sorted({self.root / f"*{path.suffix}" for path in lost})
            self.disagree(
                f"{len(lost):,} pictures, such as {_shown(str(lost[0]))}, are in an unread format.",
                f"Convert them to JPEG or PNG. To go on without, add {self.key_to_ignore(globs)}",
            )

    def _disagreeing_lists(self, others: list[str]) -> Iterator[tuple[Path, str]]:
        """Yield each table or list in `others` that gives a file another split, with the fault."""
        paths = (Path(path) for path in others if _suffix(path) in _TABLES + _LISTS)
        lists = [path for path in paths if _may_give_splits(path) and path.is_file()]
        splits_of = self._splits_by_name() if lists else {}
        for path in lists:
            with suppress(OSError, InputError):
                for names, said in _named_splits(path, splits_of):
                    if not any(splits_of[name] & {said, None} for name in names):
                        name, actual = names[0], min(map(str, splits_of[names[0]]))
                        yield path, f"puts {name!r} in {said}, but that would be read as {actual}"
                        break

    def _splits_by_name(self) -> dict[str, set[str | None]]:
        """Return the splits of the files with each name, with and without its suffix.

        None stands for a file that is in no split.
        """
        split_of = {path: split for split in SPLITS for path in self._read.get(split, ())}
        members = {p: s for s, paths in self._members.items() for p in paths if has_suffix(p)}
        split_of |= members
        splits_of = defaultdict[str, set[str | None]](set)
        kinds = set(map(_suffix, split_of))
        for path in chain(self.paths(), members):
            if _suffix(path) in kinds:
                name = tidy(path.rpartition(os.sep)[2])
                splits_of[name].add(split_of.get(path))
                splits_of[name.rpartition(".")[0]].add(split_of.get(path))
        return dict(splits_of)

    def _unread_splits(self, others: list[str], kinds: set[str]) -> dict[Path, str]:
        """Return the data files, or their folders, that are named as a split which is not read."""
        start = len(str(self.root / "x")) - 1

        def places(paths: Iterable[str], splits: Collection[str]) -> dict[Path, str]:
            names = (path[start:] for path in paths if _suffix(path) in kinds)
            found = dict.fromkeys(_first_named(self.root, name, splits) for name in names)
            return {path: str(_split_of_part(path.name)) for path in found if path}

        unread = {split for split in SPLITS if not self._read.get(split)}
        if found := places(others, unread):
            # Beside a split that is left out on purpose, another of that name is no surprise.
            unread -= set(places(chain(*self._passed.values()), unread).values())
        return {
            path: f"is named as the {split} split, but would not be read"
            for path, split in found.items()
            if split in unread
        }

    def _summary(self, paths: Collection[str]) -> str:
        """Describe files in a few words: by name, or by their number in each top folder."""
        start = str(self.root / "x")[:-1]
        groups = defaultdict[tuple[str, str], list[str]](list)
        for path in paths:
            top, is_folder, _ = path.removeprefix(start).partition(os.sep)
            groups[top if is_folder else "", _suffix(path)].append(path)
        if len({top for top, _ in groups}) > _MOST_GROUPS:  # such as a folder for each class
            groups.clear()
            for path in paths:
                groups["", _suffix(path)].append(path)
        texts = []
        largest = sorted(groups.items(), key=lambda group: -len(group[1]))
        for (_, suffix), members in largest[:_MOST_GROUPS]:
            if len(members) <= 3 and len(paths) <= 12:
                texts += [self.name_of(path) for path in members]
            elif len(members) == 1:
                texts.append(self.name_of(members[0]))
            else:
                ends = (Path(path).absolute().parent for path in (min(members), max(members)))
                place = os.path.relpath(os.path.commonpath(ends), self.root)
                texts.append(f"{len(members):,} {suffix or 'other'} files in {place}/")
        if rest := sum(len(members) for _, members in largest[_MOST_GROUPS:]):
            texts.append(f"and {rest:,} more")
        return ", ".join(map(_shown, texts))


def _first_named(root: Path, name: str, splits: Collection[str]) -> Path | None:
    """Return the path `name` from `root`, up to its first part that is named as one of `splits`."""
    parts = name.split(os.sep)  # noqa: PTH206
    depths = (depth for depth, part in enumerate(parts, 1) if _split_of_part(part) in splits)
    return next((root.joinpath(*parts[:depth]) for depth in depths), None)


def _split_of_part(name: str) -> str | None:
    return split_named(name.partition(".")[0])


def _may_give_splits(path: Path) -> bool:
    is_named = split_in(path.stem) or "split" in path.stem.lower()
    return path.suffix.lower() in _TABLES or bool(is_named)


def _named_splits(path: Path, names: Collection[str]) -> Iterator[tuple[list[str], str]]:
    """Yield the `names` on each line of a table or list, with the split that the line gives.

    The split is a cell of the line, or else is in the file's name. A list for two splits, such as
    `trainval.txt`, gives none.
    """
    of_file = split_in(path.stem)
    for cells in _cells_by_line(path):
        words = [*cells, *"".join(cells[:1]).split()[:1]]
        # In a table of the val or test split, a cell "train" is a class.
        in_cells = map(split_named, cells if of_file in (None, "train") else ())
        last_word = split_named(cells[0].rpartition(" ")[2]) if len(cells) == 1 else None
        if said := next(filter(None, in_cells), of_file or last_word):
            # Beside a file's name, a number that matches another file's stem is a label.
            words = list(filter(has_suffix, words)) or words
            named = (re.split(r"[/\\]", word)[-1] for word in words)
            if found := [name for name in named if name in names]:
                yield found, said


def _cells_by_line(path: Path) -> Iterator[list[str]]:
    if path.suffix.lower() == ".json":
        yield from (row.cells for row in read_json_rows(path))
        return
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        while line := file.readline(MAX_LINE_CHARACTERS):
            yield [tidy(cell) for cell in _CELL.findall(line)]


def _suffix(path: str) -> str:
    return os.path.splitext(path)[1].lower()  # noqa: PTH122


def _shown(text: str) -> str:
    """Return `text`, in quotes and with escapes if it has a line break or another control code."""
    return text if text.isprintable() else repr(text)
