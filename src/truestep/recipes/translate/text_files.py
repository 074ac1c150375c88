"""Finding a corpus's text files by their names, and reading parallel text."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from xml.sax.saxutils import unescape

from truestep.errors import InputError, did_you_mean
from truestep.recipes.common.file_tree import FileTree
from truestep.recipes.common.formats import unread_format
from truestep.recipes.common.text import read_aligned_lines, read_lines, tidy
from truestep.recipes.translate.corpus import VALIDATION_NAMES, Files, Split, make_split
from truestep.recipes.translate.pair_files import FORMATS, SIDE_NAMES, read_pair_file

_FILE_NAME = re.compile(r"(?P<split>[^.].*?)(?P<tok>\.tok)?\.(?P<language>[\w-]+?)(\.txt)?(\.gz)?")
_OPENNMT_NAME = re.compile(r"(?P<language>src|tgt)[-_](?P<split>\w+)(?P<tok>\.tok)?(\.txt)?(\.gz)?")
_FAIRSEQ_PAIR = re.compile(r"\.[a-z]{2,3}(_\w+)?-[a-z]{2,3}(_\w+)?$")
_MOSES_ESCAPES = {"&apos;": "'", "&quot;": '"', "&#124;": "|", "&#91;": "[", "&#93;": "]"}


def read_split(
    name: str,
    paths: Sequence[Path],
    languages: tuple[str, str],
    *,
    tok: bool = False,
    line_breaks: bool = True,
) -> Split:
    """Read a split from one file with both sides, or from a source file and a target file.

    With `tok`, the escapes that the Moses tokenizer writes, such as `&apos;`, are undone.
    `line_breaks` is the setting `tsv_line_breaks`.
    """
    sides = _read_parallel(paths) if paths[1:] else read_pair_file(paths[0], languages, line_breaks)
    sources, targets = (
        [unescape(line, _MOSES_ESCAPES) if tok else line for line in side] for side in sides
    )
    origin = " and ".join([str(paths[0]), *(path.name for path in paths[1:])])
    return make_split(name, sources, targets, origin)


def _read_parallel(paths: Sequence[Path]) -> list[list[str]]:
    """Return each file's lines. The counts must agree, apart from blank lines at the end."""
    sides = [[tidy(line) for line in read_aligned_lines(path)] for path in paths]
    shorter = min(map(len, sides))
    if any(line for side in sides for line in side[shorter:]):
        sizes = (
            f"{path} has {len(side):,} lines, {side.count(''):,} of them empty"
            for path, side in zip(paths, sides, strict=True)
        )
        raise InputError(
            f"{'; '.join(sizes)}. Each line of one must translate the same line of the other."
        )
    return [side[:shorter] for side in sides]


class TextFolder:
    """A corpus folder of files named `<split>[.tok].<ending>[.txt][.gz]`, in any letter case.

    The endings are the two languages, `src` and `tgt`, or the format of a file with both sides.
    fairseq's `train.de-en.de` and OpenNMT's `src-train.txt` are read too.
    """

    def __init__(
        self, data: FileTree, languages: tuple[str, str], line_breaks: bool = True
    ) -> None:
        self.folder, self.languages = data.root, languages
        self._data = data
        self._read_split = partial(read_split, languages=languages, line_breaks=line_breaks)
        self.files: dict[tuple[str, bool, str], list[Path]] = {}
        for path in sorted(data.files(data.root)):
            name = path.name.lower()
            if match := _OPENNMT_NAME.fullmatch(name) or _FILE_NAME.fullmatch(name):
                key = _FAIRSEQ_PAIR.sub("", match["split"]), bool(match["tok"]), match["language"]
                self.files.setdefault(key, []).append(path)
        self._train_endings = sorted(
            {ending for split, _, ending in self.files if split == "train"}
        )
        language_endings = [language.lower() for language in languages]
        choices = (language_endings, *SIDE_NAMES, *([kind] for kind in FORMATS))
        self.endings = next(
            (c for c in choices if set(c) <= set(self._train_endings)), language_endings
        )
        self.splits = sorted({split for split, _, ending in self.files if ending in self.endings})

    def read(self, tokenizer: str, test_split: str | None) -> Files:
        """Read the splits, preferring `.tok` files unless `tokenizer` is "sentencepiece"."""
        if not self._train_endings and len(lone := self._pair_files()) == 1:
            train = self._read_split("train", lone)
            return Files(train, None, None, tokenizer == "words", {"train": lone})
        self._check_languages()
        has_tok = any(("train", True, ending) in self.files for ending in self.endings)
        has_raw = any(("train", False, ending) in self.files for ending in self.endings)
        tok = not has_raw if tokenizer == "sentencepiece" else has_tok
        validation = next((name for name in VALIDATION_NAMES if name in self.splits), None)
        names = {"train": "train", "val": validation, "test": self._test_name(test_split)}
        paths, read = {}, {}
        for split, name in names.items():
            if name:
                paths[split] = [self._path(name, tok, ending) for ending in self.endings]
                read[split] = self._read_split(name, paths[split], tok=tok)
        tokenised = tok or tokenizer == "words"
        return Files(read["train"], read.get("val"), read.get("test"), tokenised, paths)

    def _pair_files(self) -> list[Path]:
        return [path for key, paths in self.files.items() if key[2] in FORMATS for path in paths]

    def _check_languages(self) -> None:
        found = self._train_endings
        if not set(self.endings) <= set(found):
            source, target = self.endings
            repair = (
                f"It has train files for: {', '.join(found)}. Add the missing file, or set "
                "source_language and target_language."
                if found
                else "Write one sentence a line in each, or name your files with train_files."
            )
            seen = unread_format(self._data, self.folder)
            raise InputError(
                f"{self.folder} needs train.{source} and train.{target}. {repair}{seen}"
            )

    def _test_name(self, chosen: str | None) -> str | None:
        """Return the test split's name: `chosen`, or the only name that starts with "test"."""
        if chosen is not None:
            if chosen.lower() not in self.splits:
                raise InputError(
                    f"test_split={chosen!r} is not in {self.folder}."
                    f"{did_you_mean(chosen, self.splits)} It has: {', '.join(self.splits)}."
                )
            return chosen.lower()
        names = [name for name in self.splits if name.startswith("test")]
        if len(names) > 1:
            raise InputError(
                f"{self.folder} has several test splits: {', '.join(names)}. "
                f"Choose one, as in test_split={names[0]}."
            )
        return names[0] if names else None

    def _path(self, split: str, tok: bool, language: str) -> Path:
        paths = self.files.get((split, tok, language), [])
        if not paths:
            name = f"{split}{'.tok' if tok else ''}.{language}"
            raise InputError(
                f"{self.folder / name} is missing. Each split needs both languages, in "
                + ("`.tok` files as the training text is." if tok else "untokenised files.")
            )
        # `gunzip -k` leaves the same text under two names.
        if any(read_lines(other) != read_lines(paths[0]) for other in paths[1:]):
            raise InputError(f"{' and '.join(map(str, paths))} differ. Remove all but one.")
        return paths[0]
