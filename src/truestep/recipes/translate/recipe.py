"""The two translation recipes. They differ in their model alone."""

from __future__ import annotations

import logging
import re
import sys
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import torch
from torch import nn
from torch.utils.data import DataLoader

import truestep as ts
from truestep.errors import InputError
from truestep.recipes.common.base import Recipe
from truestep.recipes.common.text import read_lines, tidy
from truestep.recipes.translate.batches import LengthBatches, collate, encode, pad
from truestep.recipes.translate.corpus import Corpus, Split, TextFolder
from truestep.recipes.translate.gru import AttentionGRU
from truestep.recipes.translate.records import find_records, read_records
from truestep.recipes.translate.settings import (
    PUBLISHED_GRU,
    PUBLISHED_TRANSFORMER,
    GRUSettings,
    TransformerSettings,
    TranslateSettings,
)
from truestep.recipes.translate.tokens import END
from truestep.recipes.translate.transformer import Transformer
from truestep.recipes.translate.translator import TokenLoss, TranslationScores, Translator
from truestep.recipes.translate.vocabulary import Pieces, Vocabulary, Words

logger = logging.getLogger("truestep")

S = TypeVar("S", bound=TranslateSettings)

MOST_SENTENCES_SEARCHED = 64
"""At a time. Each takes `beam_size` rows of logits and of the decoder's state."""


class Translate(Recipe[S]):
    """All of a translation recipe but its model: the text, the loss, the search and BLEU."""

    changeable = frozenset(
        {"beam_size", "length_penalty", "score_on", "test_split", "batch_tokens", "max_length"}
    )

    corpus: Corpus
    source_vocabulary: Vocabulary
    target_vocabulary: Vocabulary

    @abstractmethod
    def build_model(self, source_size: int, target_size: int) -> AttentionGRU | Transformer: ...

    def vocabulary_names(self) -> tuple[str, str]:
        """The stems of the source's and the target's files. One name twice is a joint one."""
        return "source", "target"

    def read_data(self) -> None:
        settings, path = self.settings, self.data_path()
        languages = settings.source_language, settings.target_language
        if records := find_records(path):
            self.corpus = read_records(records, languages, settings.test_split)
        else:
            self.corpus = TextFolder(path, languages).read(self._tokenizer(), settings.test_split)

    def prepare(self) -> None:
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
            case "noam":
                return ts.schedules.noam(lr, max(warmup, 1), width=self.settings.width)
            case "dynamic_lr":
                return ts.schedules.gru(lr, total_steps, warmup_steps=warmup)
            case "linear":
                decay = ts.schedules.polynomial(lr, max(total_steps - warmup, 1))
                return ts.schedules.warmup(decay, warmup, start_factor=1 / (warmup + 1))

    def trainer_options(self) -> dict[str, Any]:
        options = super().trainer_options()
        if self.settings.strategy == "sharded":
            # Ranks search for different numbers of steps, so they can't gather layer by layer.
            options["strategy"] = ts.Sharded(block_parameters=sys.maxsize)
        return options

    def train_data(self) -> DataLoader[Any]:
        return self._loader(self.corpus.train)

    def validation_data(self) -> DataLoader[Any]:
        return self._loader(self.corpus.validation, beam_size=1)

    def score(self, trainer: ts.Trainer) -> dict[str, Any]:
        split, beam_size = self.corpus.validation, self.settings.beam_size
        if self.settings.score_on == "test" and self.corpus.test is not None:
            split = self.corpus.test
        logger.info("Scoring the %s split with beam_size=%d.", split.name, beam_size)
        return trainer.eval(self._loader(split, beam_size))

    def predict(self, trainer: ts.Trainer, inputs: Sequence[str], out: Path) -> Iterator[str]:
        """One line for each sentence, and for each line of a file."""
        sources = [self._encode_input(line) for text in inputs for line in _input_lines(text)]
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
        """The run's own, once it has a vocabulary: `auto` must not follow changes to the data."""
        name = self.vocabulary_names()[0]
        if self.files.has(name + Words.suffix):
            return "words"
        return "sentencepiece" if self.files.has(name + Pieces.suffix) else self.settings.tokenizer

    def _loader(self, split: Split, beam_size: int | None = None) -> DataLoader[Any]:
        """For training, unless there is a `beam_size` to translate with."""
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
    try:
        is_file = Path(text).is_file()
    except OSError:  # A sentence can be too long for a file's name.
        is_file = False
    if is_file:
        return read_lines(Path(text))
    if re.fullmatch(r"\S*/\S*\.\w+|\S+\.(txt|gz)", text):
        raise InputError(f"{text} looks like a file, but there is none. Check the path.")
    return [tidy(text)]


class TranslateGRU(Translate[GRUSettings]):
    """Translation with an attention GRU, from parallel text or MindRecord files."""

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
    """Translation with a Transformer, from parallel text."""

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
