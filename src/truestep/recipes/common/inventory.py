"""Accounting for each file under `--data`: what was read as which split, and what was not."""

import json
import logging
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from truestep.errors import InputError
from truestep.recipes.common.file_tree import FileTree
from truestep.recipes.common.files import RunFiles
from truestep.recipes.common.folders import SPLITS, SUFFIXES, split_in
from truestep.recipes.common.text import MAX_LINE_CHARACTERS, some, tidy

logger = logging.getLogger("truestep")

P = TypeVar("P", Path, str)

_MOST_GROUPS = 6
_TABLES, _LISTS = (".csv", ".tsv"), (".txt", ".lst", ".list", ".jsonl", ".json")
_CELL = re.compile(r'[^,;|\t"\r\n]+')
SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev", "eval"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}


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
        self._is_settled = bool(run_files and run_files.has_started and not run_files.has_new_data)
        self._read: dict[str, dict[str, None]] = defaultdict(dict)
        self._passed: dict[str, dict[str, None]] = defaultdict(dict)

    def read(self, role: str, paths: Iterable[Path | str]) -> None:
        """Record that these files are read as "train", "val", "test", or else such as "labels"."""
        self._read[role].update(dict.fromkeys(map(str, paths)))

    def pass_over(self, paths: Iterable[Path | str], reason: str) -> None:
        """Record that these files are left out on purpose, for a `reason` such as "no masks"."""
        self._passed[reason].update(dict.fromkeys(map(str, paths)))

    def unmentioned(self, paths: Iterable[P]) -> list[P]:
        """Return those of `paths` that are neither read nor passed over on purpose."""
        known = set[str]().union(*self._read.values(), *self._passed.values())
        return [path for path in paths if str(path) not in known]

    def conflict(self, paths: Sequence[Path], says: str, repair: str = "") -> None:
        """Stop a new run, since files or folders say something else than the chosen reading.

        A run that has started keeps its reading, so it only gets a warning and this call returns,
        unless it is to be trained on other data.

        Args:
            paths: The files or folders that disagree. The message starts with the first.
            says: The rest of that sentence, such as "gives other classes than the folders".
            repair: A sentence that names the key by which they would be read, if there is one.
        """
        fault = f"{_shown(str(paths[0]))} {says}."
        if self._is_settled:
            logger.warning("%s The run goes on with the reading that it began with.", fault)
            return
        names = [*self.ignored, *map(self.name_of, paths[:20])]
        key = shlex.quote(f"ignore_files={json.dumps(names, ensure_ascii=False)}")
        without = f"To go on without {'them' if paths[1:] else 'it'}, add {key}"
        raise InputError(" ".join(filter(None, [fault, repair, without])))

    def account(self, repair: str = "", suffixes: Iterable[str] = ()) -> None:
        """Check the files that the reader has not mentioned, and log what became of all files.

        Such a file is a `conflict` if it is a table or list that puts a picture which was read
        into another split. So is a data file in a split of which nothing was read.

        Args:
            repair: As for `conflict`.
            suffixes: The suffixes of data files, besides those of the files that were read.
        """
        others = self.unmentioned(self.paths())
        kinds = {_suffix(path) for split in SPLITS for path in self._read.get(split, ())}
        lists = dict(self._disagreeing_lists(others)) if kinds & SUFFIXES else {}
        if disagreeing := lists or self._unread_splits(others, kinds.union(suffixes)):
            self.conflict(list(disagreeing), next(iter(disagreeing.values())), repair)

        for role, paths in self._read.items():
            if paths:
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

    def _disagreeing_lists(self, others: list[str]) -> Iterator[tuple[Path, str]]:
        """Yield each table or list in `others` that gives a file another split, with the fault."""
        lists = [
            path
            for path in (Path(path) for path in others if _suffix(path) in _TABLES + _LISTS)
            if (path.suffix.lower() in _TABLES or split_in(path.stem)) and path.is_file()
        ]
        splits_of = self._splits_by_name() if lists else {}
        for path in lists:
            with suppress(OSError):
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
        splits_of = defaultdict[str, set[str | None]](set)
        kinds = set(map(_suffix, split_of))
        for path in self.paths():
            if _suffix(path) in kinds:
                name = tidy(path.rpartition(os.sep)[2])
                splits_of[name].add(split_of.get(path))
                splits_of[name.rpartition(".")[0]].add(split_of.get(path))
        return dict(splits_of)

    def _unread_splits(self, others: list[str], kinds: set[str]) -> dict[Path, str]:
        """Return the data files, or their folders, that are named as a split which is not read."""
        unread = {name: split for name, split in SPLIT_NAMES.items() if not self._read.get(split)}
        start, found = len(str(self.root / "x")) - 1, {}
        for path in others:
            if _suffix(path) in kinds:
                parts = path[start:].split(os.sep)  # noqa: PTH206
                for depth, part in enumerate(parts, 1):
                    if split := unread.get(part.partition(".")[0].lower()):
                        says = f"is named as the {split} split, but would not be read"
                        found[tuple(parts[:depth])] = says
                        break
        return {self.root.joinpath(*parts): says for parts, says in found.items()}

    def _summary(self, paths: Collection[str]) -> str:
        """Describe files in a few words: by name, or by their number in each top folder."""
        start = str(self.root / "x")[:-1]
        groups = defaultdict[tuple[str, str], list[str]](list)
        for path in paths:
            top, is_folder, _ = path.removeprefix(start).partition(os.sep)
            groups[top if is_folder else "", _suffix(path)].append(path)
        if len(groups) > _MOST_GROUPS:  # such as a folder for each class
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


def _named_splits(path: Path, names: Collection[str]) -> Iterator[tuple[list[str], str]]:
    """Yield the `names` on each line of a table or list, with the split that the line gives.

    The split is a cell of the line, or else is in the file's name. A list for two splits, such as
    `trainval.txt`, gives none.
    """
    of_file = split_in(path.stem)
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        while line := file.readline(MAX_LINE_CHARACTERS):
            cells = [tidy(cell) for cell in _CELL.findall(line)]
            # In a table of the val or test split, a cell "train" is a class.
            in_cells = (SPLIT_NAMES.get(c.lower()) for c in cells if of_file in (None, "train"))
            if said := next(filter(None, in_cells), of_file):
                words = [*cells, *"".join(cells[:1]).split()[:1]]
                # Beside a file's name, a number that matches another file's stem is a label.
                words = [word for word in words if _suffix(word) in SUFFIXES] or words
                named = (re.split(r"[/\\]", word)[-1] for word in words)
                if found := [name for name in named if name in names]:
                    yield found, said


def _suffix(path: str) -> str:
    return os.path.splitext(path)[1].lower()  # noqa: PTH122


def _shown(text: str) -> str:
    """Return `text`, in quotes and with escapes if it has a line break or another control code."""
    return text if text.isprintable() else repr(text)
