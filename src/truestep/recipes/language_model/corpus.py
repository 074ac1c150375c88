"""The data of a run: its files by split, encoded through the cache, as datasets of examples."""

import functools
import hashlib
import itertools
import json
import logging
from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from truestep.errors import InputError
from truestep.recipes.common.file_tree import FileTree
from truestep.recipes.common.files import RunFiles
from truestep.recipes.common.inventory import Inventory
from truestep.recipes.common.reader import HUB_COMMITS
from truestep.recipes.language_model import overlap
from truestep.recipes.language_model.cache import Entry, cached
from truestep.recipes.language_model.documents import Chat, LeftOut, Pair, Reader
from truestep.recipes.language_model.encoding import Encoder, Kind, Row
from truestep.recipes.language_model.examples import Examples, has_answer
from truestep.recipes.language_model.holdout import RowHoldout
from truestep.recipes.language_model.on_hub import hub_files
from truestep.recipes.language_model.records import content_hash
from truestep.recipes.language_model.settings import LanguageModelSettings
from truestep.recipes.language_model.splits import Files, check_weights, data_files, files_by_split

logger = logging.getLogger("truestep")

_DOCUMENTS_CHECKED_FIRST = 10
_ENCODING_CODE = (
    *("records", "messages", "documents", "inlining"),
    *("template", "chats", "encoding", "cache", "corpus"),
)


class Corpus:
    """A run's data, as a dataset for each split.

    Args:
        settings: The recipe's settings.
        run_files: The run's files, which list its holdout.
        encoder: Returns the encoder. It is called after the first records have been checked, since
            it may have to download the tokenizer.
        is_other: Whether the data is given only to be scored. It is then all used for validation,
            unless it turns out to be the run's data in another place.

    Attributes:
        examples: The examples of each split: "train", "val" and, if the data has it, "test".
        holdout: The validation items of data without a validation split.
        has_pairs: Whether the examples are pairs of a chosen and a rejected answer.
        is_mostly_chats: Whether most documents of the training split are chats.
        is_mostly_cut: Whether most examples of the training split are cut to `max_length`.
        stops: The ids of the tokens that end the answers in the training split's chats.
    """

    def __init__(
        self,
        settings: LanguageModelSettings,
        run_files: RunFiles,
        encoder: Callable[[], Encoder],
        *,
        is_other: bool = False,
    ) -> None:
        self._settings, self._encoder = settings, functools.cache(encoder)
        self._entries: dict[tuple[Path, ...], Entry] = {}
        self._run_files, self._rule = run_files, run_files.text_rule
        self._commits: dict[str, str] = run_files.read_json(HUB_COMMITS) or {}
        self.holdout = RowHoldout(run_files)
        # A run that began with validation files has trained on all that it could hold out.
        self._has_trained_on_all = run_files.has(overlap.FILE_NAME) and not self.holdout.is_listed()
        inventory = None
        if settings.hub_name:
            files = hub_files(settings.hub_name, self._commits, settings.ignore_files)
        elif self._rule and settings.data:
            found = self._rule.splits(settings.data)
            files = {split: {path: path.stem for path in own} for split, own in found.items()}
        else:
            assert settings.data
            inventory = Inventory(settings.data, settings.ignore_files, run_files)
            files = files_by_split(inventory, settings.mix)
        if is_other and "train" in files:
            is_other = not self._is_scored_as_the_runs_data(files)
        named = {path for own in files.values() for path in own}
        self._files = self._chosen_files(files, is_other)
        if settings.mix and not is_other:
            check_weights(settings.mix, self._files["train"])
        if inventory:
            for split, own in self._files.items():
                inventory.read(split, own)
                named -= own.keys()
            inventory.pass_over(sorted(named), "other data is validated on")
            inventory.account()

        entries = {split: self._entry(own) for split, own in self._files.items()}
        main = entries["val" if is_other else "train"]
        self.is_mostly_cut = False
        self.examples = {split: self._examples(split, entry) for split, entry in entries.items()}
        self.has_pairs = _has_pairs(entries)
        self.is_mostly_chats = 2 * main.facts["chats"] > main.facts["documents"]
        self.stops: list[int] = main.facts["stops"]
        self._overlap: overlap.Overlap | None = None
        self._is_shared = np.zeros(len(main.arrays.rows), bool)
        if not is_other:
            self._check_columns(main)
            self._separate(entries)
        self._held: dict[str, Examples] = {}
        if settings.mix and not is_other:
            self._hold_out_by_source(main)
        if "val" not in self.examples:
            self._hold_out(main)
        if not is_other:
            self.holdout.remember(main.arrays.rows)

    def keep(self) -> None:
        """Save in the run what a resume needs to read the same data, such as the holdout."""
        self.holdout.keep()
        if self._overlap:
            self._overlap.keep()
        if self._commits:
            self._run_files.keep_json(HUB_COMMITS, self._commits)

    def sources(self, split: str) -> dict[str, Examples]:
        """Return a split's examples as one dataset for each source that has any, by its name.

        A source is a file or a folder at the top of the data, named without suffix and split.
        """
        found = _by_source(self.examples[split], self._files[split])
        return found | self._held if split == "val" else found

    def _is_scored_as_the_runs_data(self, files: dict[str, Files]) -> bool:
        """Return whether data that is given to be scored is the run's data, to be split alike."""
        has_other_val = self._settings.val_data or self._settings.mix
        if "val" in files and not has_other_val:
            return False
        if not self.holdout.recognises(self._entry(files["train"]).arrays.rows):
            return False
        if self._has_trained_on_all and not has_other_val:
            logger.warning("The run has trained on this data, so its scores are too good.")
            return False
        return True

    def _chosen_files(self, files: dict[str, Files], is_other: bool) -> dict[str, Files]:
        """Return the files to read for each split, after `val_data` and `is_other` are applied."""
        if is_other:  # The run never trained on this data, so any split will do.
            files["val"] = files.get("val") or files.get("train") or files["test"]
            files.pop("train", None)
        elif "train" not in files:
            raise InputError(f"{self._settings.data} has no file to train on. Add train.jsonl.")
        elif val_data := self._settings.val_data:
            found = self._rule.files(val_data) if self._rule else data_files(FileTree(val_data))
            files["val"] = dict.fromkeys(found, val_data.stem)
            for file in found:
                files["train"].pop(file, None)
            if not files["train"]:
                raise InputError(f"val_data is {val_data}, which leaves no file to train on.")
        return {split: files[split] for split in ("train", "val", "test") if split in files}

    def _reader(self) -> Reader:
        return Reader(self._settings.named_columns, as_chat=self._settings.as_chat)

    def _entry(self, files: Files) -> Entry:
        """Return the encoded rows of `files`, from the cache if it has them."""
        listed, reader = tuple(files), self._reader()
        if listed not in self._entries:
            # Bad data is refused before a tokenizer is downloaded.
            if listed and not (self._rule or self._entries):
                list(itertools.islice(reader.documents(listed[0]), _DOCUMENTS_CHECKED_FIRST))
            hashes = list(map(content_hash, listed))
            facts = [_code_hash(), self._encoder().fingerprint, reader.columns, reader.as_chat]
            facts += [self._encoder().max_length] if self._rule else []
            key = hashlib.sha256(json.dumps([*facts, hashes]).encode()).hexdigest()[:32]
            encode = functools.partial(self._encode, listed, hashes)
            self._entries[listed] = cached(key, list(map(str, listed)), encode)
        return self._entries[listed]

    def _encode(
        self, files: Sequence[Path], hashes: list[str], facts: dict[str, Any]
    ) -> Iterator[tuple[int, Row]]:
        """Yield each row of `files` with its file's index, and count the documents in `facts`."""
        reader, encoder = self._reader(), self._encoder()
        facts.update(documents=0, chats=0, left_out={})
        encoder.stops.clear()

        def documents(index: int, file: Path) -> Iterator[Any]:
            for document in reader.documents(file):
                if isinstance(document, LeftOut):
                    first = [0, index, document.origin.removeprefix(str(file))]
                    facts["left_out"].setdefault(document.reason, first)[0] += 1
                    continue
                facts["documents"] += getattr(document, "is_last", True)
                answer = document.chosen if isinstance(document, Pair) else document
                facts["chats"] += isinstance(answer, Chat)
                yield document

        def rows(index: int, file: Path) -> Iterator[Row]:
            if not self._rule:
                return encoder.encode(documents(index, file))
            found = self._rule.examples(file, encoder.tokenizer, encoder.max_length, reader.as_chat)
            return (Row(origin, name, Kind.COMPLETION, parts) for origin, name, parts in found)

        if files:
            more = f" and {len(files) - 1:,} more files" if files[1:] else ""
            logger.info("Encoding %s%s. Later starts reuse the tokens.", files[0].name, more)
        for index, file in enumerate(files):
            yield from zip(itertools.repeat(index), rows(index, file))
            if content_hash(file) != hashes[index]:
                raise InputError(f"{file} changed while it was read. Start again when it is whole.")
        facts.update(stops=sorted(encoder.stops), columns=sorted(reader.columns_found))

    def _examples(self, split: str, entry: Entry) -> Examples:
        """Return all the examples of `entry`, and warn of what is left out or cut."""
        left_out, max_length = entry.facts["left_out"], self._encoder().max_length
        total = entry.facts["documents"] + sum(count for count, _, _ in left_out.values())
        for reason, (count, file, place) in left_out.items():
            message = "Left out %d of %d documents that %s. The first is %s."
            logger.warning(message, count, total, reason, entry.files[file] + place)
        examples, rows = Examples(entry, max_length), entry.arrays.rows
        is_cut = (rows["kind"] > Kind.MORE_TEXT) & (rows["length"] > max_length)
        is_cut |= np.roll(is_cut, -1) & (rows["kind"] == Kind.CHOSEN)
        is_cut &= rows["kind"] != Kind.REJECTED
        if is_cut.any():
            lost = (is_cut & ~has_answer(rows, max_length)).sum()
            logger.warning(
                "%s split: %d of %d examples are cut to max_length=%d tokens, and %d of those are "
                "left out, since none of the answer remains. The first is %s.",
                *(split, is_cut.sum(), len(examples) + lost, max_length, lost),
                entry.origin(int(is_cut.argmax())),
            )
            self.is_mostly_cut |= split == "train" and 2 * int(is_cut.sum()) > len(examples) + lost
        if not len(examples):
            repair = "Raise max_length." if is_cut.any() else "Check the data."
            raise InputError(f"the {split} split has no token to learn. {repair}")
        return examples

    def _check_columns(self, entry: Entry) -> None:
        for field, column in self._settings.named_columns.items():
            if column and field not in entry.facts["columns"]:
                raise InputError(f"columns.{field} is {column!r}, but no record has that column.")

    def _separate(self, entries: dict[str, Entry]) -> None:
        """Leave out the examples that the training files share with the scored files."""
        found = overlap.Overlap(self._run_files, entries)
        if not self._rule:
            self._overlap, self._is_shared = found, found.rows["train"]
            for split, own in self.examples.items():
                self.examples[split] = found.removed_from(split, own, self._encoder().max_length)
        elif found.rows["train"].any():
            logger.warning(
                "This run began under a release that trained on copies of validation and test "
                "examples, such as %s, so its scores are too good. A new run leaves them out.",
                entries["train"].origin(int(found.rows["train"].argmax())),
            )

    def _hold_out(self, entry: Entry) -> None:
        """Divide the training examples, whose rows are in `entry`, into training and validation."""
        rows, max_length = entry.arrays.rows, self._encoder().max_length
        if self._has_trained_on_all and self.holdout.recognises(rows):
            raise InputError(
                "this run began with validation data, and has trained on all the examples that it "
                "could hold out. Put that data back, or set val_data."
            )
        rule = self._rule
        if (
            rule
            and rule.max_length != self._settings.max_length
            and not self.holdout.is_complete(rows)
        ):
            raise InputError(
                "this run began under a release that held out pieces of max_length tokens, so with "
                "another max_length it would be scored on text that it has trained on. Keep "
                f"max_length={json.dumps(rule.max_length)}, or train a new run with model=THIS_RUN."
            )
        held = self.holdout.choose(rows, _is_usable(rows, max_length))
        del self.examples["train"]
        train = Examples(entry, max_length, ~(held | self._is_shared))
        val = Examples(entry, max_length, held)
        if not len(train):
            raise InputError(
                "the data is too little to hold some out for validation. Add more, or set val_data."
            )
        if not len(val):
            raise InputError("the val split has no token to learn. Raise max_length.")
        message = "No validation split: %d of %d examples are held out."
        logger.info(message, len(val), len(train) + len(val))
        self.examples = {"train": train, "val": val} | self.examples
        self._files["val"] = self._files["train"]

    def _hold_out_by_source(self, entry: Entry) -> None:
        """Hold out some examples of each source in `entry` that has no validation file."""
        rows, max_length = entry.arrays.rows, self._encoder().max_length
        files, validated = self._files["train"], self._files.get("val", {}).values()
        is_usable = _is_usable(rows, max_length) & ~self._is_shared
        masks = {
            source: np.isin(rows["file"], indices)
            for source, indices in _indices_by_source(files).items()
            if source in self._settings.mix and source not in validated
        }
        masks = {source: mask for source, mask in masks.items() if (mask & is_usable).any()}
        held = self.holdout.choose_by_source(rows, is_usable, masks)
        if not len(val := Examples(entry, max_length, held)):
            return
        self.examples["train"] = Examples(entry, max_length, ~(held | self._is_shared))
        self._held = {s: part for s, part in _by_source(val, files).items() if s in masks}
        counts = (f"{len(part):,} of {source}" for source, part in self._held.items())
        logger.info("Examples that are held out for validation: %s.", ", ".join(counts))
        if "val" not in self.examples:
            self.examples["val"], self._files["val"] = val, files


def _is_usable(rows: np.ndarray, max_length: int) -> np.ndarray:
    """Return, for each row, whether it gives an example. A text is never cut, so it always does."""
    return has_answer(rows, max_length) | (rows["kind"] <= Kind.MORE_TEXT)


def _indices_by_source(files: Files) -> dict[str, list[int]]:
    indices: dict[str, list[int]] = {}
    for index, source in enumerate(files.values()):
        indices.setdefault(source, []).append(index)
    return indices


def _by_source(examples: Examples, files: Files) -> dict[str, Examples]:
    """Divide `examples`, which come from `files`, among the sources that have any."""
    found = {source: examples.of_files(own) for source, own in _indices_by_source(files).items()}
    return {source: part for source, part in found.items() if len(part)}


def _has_pairs(entries: dict[str, Entry]) -> bool:
    """Return whether the rows are preference pairs, or raise if only some of them are."""
    first: dict[bool, str] = {}
    for entry in entries.values():
        is_pair = entry.arrays.rows["kind"] >= Kind.CHOSEN
        for kind in {bool(is_pair.all()), bool(is_pair.any())}:
            first.setdefault(kind, entry.origin(int((is_pair == kind).argmax())))
    if len(first) > 1:
        raise InputError(
            f"{first[True]} is a preference pair, but {first[False]} is not. Train on them in two "
            "runs, first on the other data and then on the pairs."
        )
    return True in first


@functools.cache
def _code_hash() -> str:
    """Return a hash of the code that makes an entry, so that other code never uses the entry."""
    code = b"".join(Path(__file__).with_name(f"{name}.py").read_bytes() for name in _ENCODING_CODE)
    return hashlib.sha256(code).hexdigest() + version("transformers") + version("tokenizers")
