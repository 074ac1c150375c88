"""The two translation recipes, which differ only in their model."""

from __future__ import annotations

import logging
import re
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import torch
from sacrebleu.metrics import CHRF
from torch import nn
from torch.utils.data import DataLoader

import truestep as ts
from truestep.errors import InputError
from truestep.recipes.common.base import Recipe
from truestep.recipes.common.findings import Finding, Table
from truestep.recipes.common.folders import split_in
from truestep.recipes.common.formats import unread_format
from truestep.recipes.common.holdout import Holdout
from truestep.recipes.common.inventory import Inventory
from truestep.recipes.common.mistakes import spread_over
from truestep.recipes.common.predictions import LiteralInput, Prediction
from truestep.recipes.common.text import read_aligned_lines, some, tidy
from truestep.recipes.common.warmup import warmup_stable_decay
from truestep.recipes.translate.batches import LengthBatches, collate, encode, pad
from truestep.recipes.translate.corpus import Corpus, Files, Split, pair_names
from truestep.recipes.translate.gru import AttentionGRU
from truestep.recipes.translate.pair_files import FORMATS, are_languages, format_of
from truestep.recipes.translate.records import find_records, read_records
from truestep.recipes.translate.settings import (
    PUBLISHED_GRU,
    PUBLISHED_TRANSFORMER,
    GRUSettings,
    TransformerSettings,
    TranslateSettings,
)
from truestep.recipes.translate.text_files import TextFolder, read_split
from truestep.recipes.translate.tokens import END
from truestep.recipes.translate.transformer import Transformer
from truestep.recipes.translate.translator import TokenLoss, TranslationScores, Translator
from truestep.recipes.translate.vocabulary import Pieces, Vocabulary, Words

logger = logging.getLogger("truestep")

S = TypeVar("S", bound=TranslateSettings)

SAMPLES_SHOWN = 16
MOST_SENTENCES_SEARCHED = 64
"""The batch size of a search. Each sentence takes `beam_size` rows of logits and of state."""


class Translate(Recipe[S]):
    """The base of the translation recipes: text, loss, search and BLEU, but no model."""

    data_keys = frozenset({"ignore_files", "source_language", "target_language"})
    changeable = frozenset(
        {"beam_size", "length_penalty", "score_on", "test_split", "batch_tokens", "max_length"}
        | {"train_files", "val_files", "test_files", "schedule", "cooldown"}
    )

    corpus: Corpus
    source_vocabulary: Vocabulary
    target_vocabulary: Vocabulary

    @abstractmethod
    def build_model(self, source_size: int, target_size: int) -> AttentionGRU | Transformer: ...

    def vocabulary_names(self) -> tuple[str, str]:
        """Return the file stems of the source and target vocabularies, equal for a joint one."""
        return "source", "target"

    @property
    def has_data(self) -> bool:
        return bool(self.settings.data or self.settings.train_files)

    def read_data(self) -> None:
        settings, self.holdout = self.settings, Holdout(self.files)
        root = self.data_path() if settings.data or not settings.train_files else None
        data = Inventory(
            root or settings.split_files()["train_files"][0], settings.ignore_files, self.files
        )
        files = self._read_files(data, own_data=not self.scores_other_data)
        holdout, names = self.holdout, pair_names(files.train.pairs)
        is_own = not self.scores_other_data
        if not is_own and settings.split_files():
            if is_own := holdout.recognises(names):
                files = self._read_files(data, own_data=True)
        elif not is_own and files.validation is None:
            is_own = holdout.was_chosen_from(names)
        if not is_own and files.validation is None:
            logger.info("The other data has no validation split, so its training split is that.")
            files = replace(files, validation=files.train)
        self._account(data, files)
        holdout.remember(names)
        self.corpus = files.as_corpus(holdout)

    def _account(self, data: Inventory, files: Files) -> None:
        for role, paths in files.paths.items():
            data.read(role, paths)
        train = files.paths["train"][0]
        is_chosen = self.settings.train_files or train == data.root or self.scores_other_data
        if not is_chosen and (split := split_in(train.name)) in ("val", "test"):
            says = f"is named as the {split} split, but would be trained on"
            data.conflict([train], says, f"If that is meant, set train_files={train.name}.")
        if len(files.paths["train"]) == 1 and are_languages(first := files.train.pairs[0]):
            data.disagree(
                f"{train} has the columns {some(first)}, of which either could be the source.",
                f"Name them, as in source_language={first[0]} target_language={first[1]}",
            )
        repair = "To read such files, name them with train_files, val_files or test_files."
        data.account(repair, [".tsv", ".csv", ".jsonl", ".gz"])

    def _read_files(self, data: Inventory, *, own_data: bool) -> Files:
        """Read the sentence pairs of each split, from `data` and from settings like `train_files`.

        `own_data=False` means that a run is scored on other data than its own. Files that those
        settings name outside the new data folder are then ignored.
        """
        settings, root = self.settings, data.root
        languages = settings.source_language, settings.target_language
        paths = {
            key.removesuffix("_files"): paths
            for key, paths in settings.split_files().items()
            if own_data or paths[0].is_relative_to(root)
        }
        breaks = settings.tsv_line_breaks
        named = {s: read_split(s, paths[s], languages, line_breaks=breaks) for s in paths}
        words = self._tokenizer() == "words"
        if "train" in named:
            files = Files(named["train"], None, None, words)
        elif records := find_records(data):
            files = read_records(data, records, languages, settings.test_split)
        elif root.is_dir():
            files = TextFolder(data, languages, breaks).read(self._tokenizer(), settings.test_split)
        elif seen := unread_format(data, root):
            raise InputError(f"{root} holds no sentence pairs that can be read.{seen}")
        elif format_of(root) in FORMATS:
            train = read_split("train", [root], languages, line_breaks=breaks)
            files = Files(train, None, None, words, {"train": [root]})
        else:
            raise InputError(
                f"{root} is a single file, and not TSV, CSV, JSONL or MindRecord. Give --data the "
                "folder that holds both languages, or name the files with train_files."
            )
        validation, test = named.get("val", files.validation), named.get("test", files.test)
        return replace(files, validation=validation, test=test, paths={**files.paths, **paths})

    def stand_in(self) -> bool:
        if not super().stand_in():
            words = self.files.keep("made-up", partial(Words.learn, ["word"], min_count=1))
            self.source_vocabulary = self.target_vocabulary = Words(words)
        return True

    def prepare(self) -> None:
        self.holdout.keep()
        settings, names = self.settings, self.vocabulary_names()
        pairs = self.corpus.train.pairs
        for name in names:
            sides = [side for side in range(2) if names[side] == name]
            text = (pair[side] for side in sides for pair in pairs)
            if self.corpus.tokenised and self._tokenizer() != "sentencepiece":
                learn = partial(Words.learn, text, min_count=settings.min_count)
                self.files.keep(name + Words.suffix, learn)
            else:
                learn = partial(Pieces.learn, text, most=settings.pieces)
                self.files.keep(name + Pieces.suffix, learn)

    def restore(self) -> None:
        kind = Pieces if self._tokenizer() == "sentencepiece" else Words
        self.source_vocabulary, self.target_vocabulary = (
            kind(self.files.path(name + kind.suffix)) for name in self.vocabulary_names()
        )

    def build_network(self, *, pretrained: bool) -> nn.Module:
        model = self.build_model(len(self.source_vocabulary), len(self.target_vocabulary))
        return Translator(model, self.settings.length_penalty)

    def build_loss(self) -> TokenLoss:
        return TokenLoss(self.settings.label_smoothing)

    def build_metrics(self) -> dict[str, TranslationScores]:
        return {"bleu": TranslationScores(self.target_vocabulary, self.settings.label_smoothing)}

    def build_optimizer(self, network: nn.Module) -> torch.optim.Optimizer:
        settings = self.settings
        return torch.optim.AdamW(
            network.parameters(), settings.lr, settings.betas, settings.eps, settings.weight_decay
        )

    def build_schedule(self, steps_per_epoch: int, total_steps: int) -> ts.schedules.Schedule:
        lr, warmup = self.settings.lr, self.settings.warmup_steps
        if warmup is None:
            warmup = total_steps // 10
        match self.settings.schedule:
            case "wsd":
                return warmup_stable_decay(lr, total_steps, warmup, self.settings.cooldown)
            case "noam":
                return ts.schedules.noam(lr, max(warmup, 1), width=self.settings.width)
            case "dynamic_lr":
                return ts.schedules.gru(lr, total_steps, warmup_steps=warmup)
            case "linear":
                decay = ts.schedules.polynomial(lr, max(total_steps - warmup, 1))
                return ts.schedules.warmup(decay, warmup, start_factor=1 / (warmup + 1))

    def train_data(self) -> DataLoader[Any]:
        return self._loader(self.corpus.train)

    def validation_data(self) -> DataLoader[Any]:
        return self._loader(self.corpus.validation, beam_size=1)

    def score_names(self) -> list[str] | None:
        return ["loss", "bleu", "normalized_loss", "perplexity"]

    def score(self, trainer: ts.Trainer) -> dict[str, Any]:
        split, beam_size = self._scored_split(), self.settings.beam_size
        logger.info("Scoring the %s split with beam_size=%d.", split.name, beam_size)
        return trainer.eval(self._loader(split, beam_size))

    def findings(self, trainer: ts.Trainer) -> Iterator[Finding]:
        split, most = self._scored_split(), self.settings.max_length
        pairs = [split.pairs[i] for i in spread_over(len(split.pairs), SAMPLES_SHOWN)]
        sources = [self.source_vocabulary.encode(source)[:most] for source, _ in pairs]
        chrf = CHRF()
        rows: list[list[Any]] = [
            [
                source,
                translation,
                reference,
                round(chrf.sentence_score(translation, [reference]).score),
            ]
            for (source, reference), translation in zip(
                pairs, self._translate(trainer, sources), strict=True
            )
        ]
        yield Table(
            title="Sample translations",
            note=f"{len(rows)} of the {split.name} split, worst first",
            headings=["source", "translation", "reference", "chrF"],
            rows=sorted(rows, key=lambda row: row[-1]),
        )

    def predict(
        self, trainer: ts.Trainer, inputs: Sequence[str], out: Path
    ) -> Iterator[Prediction]:
        """Yield a translation of each input sentence, or of each line if an input is a file."""
        lines = [line for text in inputs for line in _input_lines(text)]
        translations = self._translate(trainer, [self._encode_input(line) for line in lines])
        for line, translation in zip(lines, translations, strict=True):
            yield Prediction(translation, {"input": line, "translation": translation})

    def _scored_split(self) -> Split:
        test = self.corpus.test if self.settings.score_on == "test" else None
        return test or self.corpus.validation

    def _translate(self, trainer: ts.Trainer, sources: list[list[int]]) -> Iterator[str]:
        for first in range(0, len(sources), MOST_SENTENCES_SEARCHED):
            batch = sources[first : first + MOST_SENTENCES_SEARCHED]
            padded = pad([[*source, END] for source in batch])
            output = trainer.predict(padded, beam_size=self.settings.beam_size)
            for source, ids in zip(batch, output["ids"].tolist(), strict=True):
                yield self.target_vocabulary.decode(ids) if source else ""

    def _encode_input(self, sentence: str) -> list[int]:
        ids, most = self.source_vocabulary.encode_typed(sentence), self.settings.max_length
        if len(ids) > most:
            logger.warning("%r... is cut to max_length=%d tokens.", sentence[:30], most)
        return ids[:most]

    def _tokenizer(self) -> str:
        """Return the kind of the run's saved vocabulary, or the `tokenizer` setting without one.

        A started run must keep its tokenizer even if `auto` would choose another for changed data.
        """
        name = self.vocabulary_names()[0]
        if self.files.has(name + Words.suffix):
            return "words"
        return "sentencepiece" if self.files.has(name + Pieces.suffix) else self.settings.tokenizer

    def _loader(self, split: Split, beam_size: int | None = None) -> DataLoader[Any]:
        """Return a loader of `split`: for scoring if `beam_size` is given, else for training."""
        settings, training = self.settings, beam_size is None
        vocabularies = self.source_vocabulary, self.target_vocabulary
        examples = encode(split, vocabularies, settings.max_length, training=training)
        size = settings.batch_size if training else MOST_SENTENCES_SEARCHED
        return DataLoader(
            examples,  # type: ignore[arg-type]
            batch_sampler=LengthBatches(examples, size, settings.batch_tokens, shuffle=training),
            collate_fn=partial(collate, beam_size=beam_size),
            num_workers=settings.workers,
        )


def _input_lines(text: str) -> list[str]:
    """Return the sentences in an argument of `predict`: a file's lines, or the text itself."""
    if isinstance(text, LiteralInput):
        return [tidy(text)]
    try:
        is_file = Path(text).is_file()
    except OSError:  # A sentence can be too long for a file's name.
        is_file = False
    if is_file:
        return [tidy(line) for line in read_aligned_lines(Path(text))]
    if re.fullmatch(r"\S*/\S*\.\w+|\S+\.(txt|gz)", text):
        raise InputError(f"{text} looks like a file, but there is none. Check the path.")
    return [tidy(text)]


class TranslateGRU(Translate[GRUSettings]):
    """Translation with an attention GRU, from parallel text, tables or MindRecord files."""

    settings_class = GRUSettings
    presets: ClassVar = {"published": PUBLISHED_GRU}

    def build_model(self, source_size: int, target_size: int) -> AttentionGRU:
        settings = self.settings
        return AttentionGRU(
            source_size,
            target_size,
            embedding_width=settings.embedding_width,
            encoder_width=settings.encoder_width,
            width=settings.width,
            dropout=settings.dropout,
            teacher_forcing=settings.teacher_forcing,
            tie_output=settings.tie_output,
        )


class TranslateTransformer(Translate[TransformerSettings]):
    """Translation with a Transformer, from parallel text or tables."""

    settings_class = TransformerSettings
    presets: ClassVar = {"published": PUBLISHED_TRANSFORMER}

    def vocabulary_names(self) -> tuple[str, str]:
        joint = self.settings.weight_sharing == "all"
        return ("joint", "joint") if joint else super().vocabulary_names()

    def build_model(self, source_size: int, target_size: int) -> Transformer:
        settings = self.settings
        return Transformer(
            source_size,
            target_size,
            layers=settings.layers,
            width=settings.width,
            heads=settings.heads,
            feed_forward_width=settings.feed_forward_width,
            preprocess=settings.preprocess,
            postprocess=settings.postprocess,
            dropout=settings.dropout,
            attention_dropout=settings.attention_dropout,
            relu_dropout=settings.relu_dropout,
            weight_sharing=settings.weight_sharing,
        )
