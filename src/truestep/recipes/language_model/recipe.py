"""The language-model recipe."""

from __future__ import annotations

import datetime
import itertools
import json
import logging
import math
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import truestep as ts
from truestep.errors import InputError
from truestep.recipes.common.base import Recipe
from truestep.recipes.common.deployment import Deployed, SavesFolder
from truestep.recipes.common.findings import Finding
from truestep.recipes.common.predictions import HoldsChat, Prediction
from truestep.recipes.common.text import read_lines
from truestep.recipes.config.given import Given
from truestep.recipes.config.settings import Settings
from truestep.recipes.language_model import (
    adapters,
    generation,
    models,
    optimization,
    packing,
    saving,
    showing,
)
from truestep.recipes.language_model.architecture import obstacle_to_packing
from truestep.recipes.language_model.corpus import Corpus
from truestep.recipes.language_model.documents import Chat, Reader
from truestep.recipes.language_model.encoding import USUAL_MAX_LENGTH, Encoder
from truestep.recipes.language_model.mixing import Mix, TotalScores
from truestep.recipes.language_model.scoring import AtTheStart, Scorer
from truestep.recipes.language_model.settings import WITH_LORA, LanguageModelSettings
from truestep.recipes.language_model.source import ModelSource

logger = logging.getLogger("truestep")

FIRST_START = "first_start.json"
_EVALUATIONS_OF_A_MIX = 10


class LanguageModel(Recipe[LanguageModelSettings], SavesFolder, HoldsChat):
    """A Hugging Face causal language model, whole or with LoRA, on text, chats or preferences."""

    settings_class = LanguageModelSettings
    data_keys = frozenset({"ignore_files"})
    changeable = frozenset(
        {"val_data", "score_on", "score_before", "max_length", "packing", "warmup_steps"}
        | {"samples", "max_new_tokens", "temperature", "revision", "lora.merge"}
        | {"schedule", "cooldown", "columns", "inline", "mix", "max_items", "min_lr", "dpo"}
    )

    corpus: Corpus
    """The data, once `read_data` has run."""
    has_pairs = False
    """Whether the run trains on pairs of a chosen and a rejected answer. `restore` sets it."""
    _model: models.Description | None = None
    _scored_network: nn.Module | None = None

    @classmethod
    def resolve(cls, given: Given) -> Settings:
        """Validate the user's keys, and return them as settings with the defaults filled in.

        With `lora` on, two defaults change: `lr` is 2e-4, and checkpoints hold only the trainable
        weights. An `lr` that the user gives also holds for pairs, even if it equals the default.
        """
        has_lr = "lr" in given.values
        if given.values.get("lora", False) is not False:
            given = Given(WITH_LORA) | given
        settings: Any = super().resolve(given)
        if has_lr and settings.dpo.lr:
            raise given.error("lr", "give either lr or dpo.lr, not both.")
        if has_lr and settings.has_default_lr:
            return super().resolve(Given({"dpo": {"lr": settings.lr}}) | given)
        return settings

    @cached_property
    def source(self) -> ModelSource:
        """Where the run's first weights come from."""
        return ModelSource(self.settings, self.files)

    @property
    def model(self) -> models.Description:
        """The model's config and tokenizer, from the run's saved copy once that exists."""
        if self._model is None and self.files.has(FIRST_START):
            self._model = models.describe(str(self.files.folder.resolve()))
        elif self._model is None:
            self._model = self.source.describe()
            if template := self.settings.chat_template:
                self._model.tokenizer.chat_template = "\n".join(read_lines(template, tidied=False))
        return self._model

    @property
    def max_length(self) -> int:
        asked, most = self.settings.max_length, self.model.most_positions
        if asked and most and asked > most:
            raise InputError(f"max_length={asked}, but the model takes at most {most} tokens.")
        return asked or min(most or USUAL_MAX_LENGTH, USUAL_MAX_LENGTH)

    def read_data(self) -> None:
        facts = self.files.read_json(FIRST_START)
        if facts and facts.get("mixed", False) != bool(self.settings.mix):
            raise InputError(
                "a run can change the weights of mix, but can't turn mix on or off. Train a new "
                "run in another folder."
            )
        if not self.settings.hub_name:
            self.data_path()
        is_other = self.scores_other_data
        # A chat template may write today's date, which must not change the tokens of a resume.
        self._day = (facts or {}).get("day") or datetime.date.today().isoformat()
        encoder = partial(self._encoder, self._day)
        self.corpus = Corpus(self.settings, self.files, encoder, is_other=is_other)
        self._mix = mix = Mix(self.corpus, self.settings.mix)
        self._scorer = Scorer(self.settings, self.files, self.model, self.corpus, mix, self._loader)
        if self.files.has(FIRST_START):
            self.restore()
            if self.corpus.has_pairs != self.has_pairs:
                began, has = ("", "no ") if self.has_pairs else ("no ", "")
                raise InputError(
                    f"the run began on {began}preference pairs, but the data has {has}such pairs. "
                    "Train a new run in another folder."
                )
        else:
            self._check_default_length()

    def dry_run(self) -> Iterable[str]:
        if self.has_data:
            self.read_data()
            yield from showing.as_lines(self._scorer.learnt_examples())
            for split, examples in self.corpus.examples.items():
                yield (
                    f"The {split} split has {len(examples):,} examples and "
                    f"{examples.lengths().sum():,} tokens, of which the loss covers "
                    f"{examples.count_learnt():,}."
                )

    def prepare(self) -> None:
        self.corpus.keep()
        if not self.files.has(FIRST_START):
            ends = [*(self.model.generation.eos_token_id or ()), *self.corpus.stops]
            self.model.generation.eos_token_id = list(dict.fromkeys(ends)) or None
            with tempfile.TemporaryDirectory() as folder, models.quietly():
                self.model.save(Path(folder))
                for path in sorted(Path(folder).iterdir()):
                    self.files.keep(path.name, partial(shutil.copyfile, path))
            # This file is written last, since its presence means that the copy is complete.
            self.files.keep(FIRST_START, self._write_facts)
        self.restore()
        for line in self._mix.describe(self._max_items) if self.settings.mix else ():
            logger.info("%s", line)
        if self.has_pairs:
            message = "Training on pairs by DPO, with beta %g and a peak learning rate of %g."
            logger.info(message, self.settings.dpo.beta, self._lr)
        elif self.settings.packing and self._obstacle:
            logger.warning(
                "Batches are padded, not packed, because in %s %s. packing=false does the same "
                "without this warning.",
                *(self.model.config.model_type, self._obstacle),
            )

    def restore(self) -> None:
        self.files.path(FIRST_START)
        facts = self.files.read_json(FIRST_START)
        self._answers_chats, self._obstacle = facts["chats"], facts["unpacked"]
        self.has_pairs = facts.get("pairs", False)

    def build_network(self, *, pretrained: bool) -> nn.Module:
        is_scored = self.is_for_saved_weights
        network = self.source.network(
            self.model.config,
            pretrained=pretrained,
            on_meta=not is_scored,
            is_reference=self.has_pairs,
        )
        self._scored_network = network if is_scored else None
        return network

    def build_loss(self) -> Any:
        if not self.has_pairs:
            return ts.CausalLM()
        reference = None
        # A trainer that only scores has no checkpoint's reference. Predicting needs none.
        if self._scored_network is not None and hasattr(self, "corpus"):
            reference = self.source.reference(self.model.config, self._scored_network)
        return ts.DPO(self.settings.dpo.beta, reference)

    def build_metrics(self) -> set[str]:
        return set() if self.has_pairs else {"perplexity"}

    def score_names(self) -> list[str]:
        sources = self._mix.scored_data("val") if self.settings.mix else ()
        prefixes = ["", *(f"{source}/" for source in sources)]
        names = ("loss", "accuracy", "margin") if self.has_pairs else ("loss", "perplexity")
        return [prefix + name for prefix in prefixes for name in names]

    def build_optimizer(self, network: nn.Module) -> torch.optim.Optimizer:
        return optimization.build_optimizer(network, self.settings, self._lr)

    def build_schedule(self, steps_per_epoch: int, total_steps: int) -> ts.schedules.Schedule:
        return optimization.build_schedule(self.settings, self._lr, total_steps)

    def trainer_options(self) -> dict[str, Any]:
        options, files = super().trainer_options(), self.source.weight_files
        if not self.has_pairs:
            options["loss_weight"] = packing.learnt_tokens
        if self.settings.mix or self.settings.max_items:
            options["lr_schedule_interval"] = "progress"
        return options | ({"init_weights": files.folder} if files else {})

    def train_data(self) -> DataLoader[Any]:
        return self._loader(self._mix.training_data(), shuffle=not self.settings.mix)

    def budget(self) -> tuple[int, float] | None:
        if not (self.settings.mix or self.settings.max_items):
            return None
        return self._max_items, self._mix.mean_items()

    def validation_data(self) -> Any:
        return self._scorer.loaders("val")

    def eval_every_steps(self, steps_per_epoch: int) -> int | None:
        default = math.ceil(steps_per_epoch / _EVALUATIONS_OF_A_MIX) if self.settings.mix else None
        return self.settings.eval_every_steps or default

    def callbacks(self) -> list[ts.Callback]:
        callbacks: list[ts.Callback] = [TotalScores(self._mix)] if self.settings.mix else []
        return callbacks + [AtTheStart(self._scorer.score_before)] * self.settings.score_before

    def score(self, trainer: ts.Trainer) -> dict[str, Any]:
        return self._scorer.score(trainer)

    def findings(self, trainer: ts.Trainer) -> Iterator[Finding]:
        return self._scorer.findings(trainer)

    def predict(
        self, trainer: ts.Trainer, inputs: Sequence[str], out: Path
    ) -> Iterator[Prediction]:
        """Generate text for each prompt. A run trained on chats takes it as a user's message."""
        reader = Reader(self.settings.named_columns)
        asked = [each for argument in inputs for each in generation.prompts_in(argument, reader)]
        encoder, prompts, settings = self._encoder(), [], self.settings
        for origin, prompt in asked:
            if self._answers_chats and prompt and isinstance(prompt, str):
                prompt = Chat(origin, [{"role": "user", "content": prompt}], answers=[])
            prompts.append(encoder.encode_prompt(origin, prompt) if prompt else [])
        answers = generation.generate(
            trainer, self.model, prompts, settings.max_new_tokens, settings.temperature
        )
        for (_, prompt), answer in zip(asked, answers, strict=True):
            given = prompt.messages if isinstance(prompt, Chat) else prompt
            yield Prediction(answer, {"input": given, "output": answer}, [answer])

    def reply(
        self, trainer: ts.Trainer, turns: Sequence[str], show: Callable[[str], None]
    ) -> Prediction:
        """Answer a chat. A run that was not trained on chats continues the last turn alone."""
        origin, settings = "your message", self.settings
        generation.require_text(turns[-1])
        roles = itertools.cycle(["user", "assistant"])
        messages = [{"role": next(roles), "content": text} for text in turns]
        prompt = Chat(origin, messages, answers=[]) if self._answers_chats else turns[-1]
        tokens = self._encoder().encode_prompt(origin, prompt)
        [answer] = generation.generate(
            trainer, self.model, [tokens], settings.max_new_tokens, settings.temperature, show
        )
        return Prediction(answer, {"input": turns[-1], "output": answer}, [answer])

    def deploy(self, network: nn.Module, size: tuple[int, int] | None) -> Deployed:
        raise InputError(
            "a language model is exported as a folder. Give a name without that ending."
        )

    def save_folder(self, network: nn.Module, folder: Path) -> None:
        lora = self.settings.adapter
        if lora and lora.merge:
            network = adapters.merged(network, "Add --set lora.merge=false.")
        saving.save_model(network, self.model, folder)
        if lora and not lora.merge:
            saving.name_base(folder, self.source.name_base())

    def _check_default_length(self) -> None:
        """Raise if the default `max_length` cuts most examples, and the model takes more tokens."""
        most = self.model.most_positions
        if self.corpus.is_mostly_cut and not self.settings.max_length and most != self.max_length:
            limit = f" to at most {most}" if most else ""
            raise InputError(
                f"the default max_length cuts the ends off most training examples. Raise it{limit}"
                f", or set max_length={self.max_length} to train on the cut examples."
            )

    def _write_facts(self, path: Path) -> None:
        """Write to `path` the kind of the data, the date, and any reason not to pack batches."""
        facts = {
            "chats": self.corpus.is_mostly_chats,
            "pairs": self.corpus.has_pairs,
            "mixed": bool(self.settings.mix),
            "day": self._day,
            "unpacked": obstacle_to_packing(self.model.config),
        }
        path.write_text(json.dumps(facts) + "\n", encoding="utf-8")

    @property
    def _lr(self) -> float:
        return self.settings.lr_on_pairs if self.has_pairs else self.settings.lr

    @property
    def _max_items(self) -> int:
        return self.settings.max_items or self.settings.epochs * self._mix.total_items()

    def _encoder(self, day: str | None = None) -> Encoder:
        model, settings = self.model, self.settings
        known_stops = (settings.adapter and model.generation.eos_token_id) or ()
        tokenizer, vocabulary = model.tokenizer, model.text_config.vocab_size
        return Encoder(tokenizer, self.max_length, vocabulary, settings.inline, known_stops, day)

    def _loader(self, dataset: Dataset[Any], *, shuffle: bool = False) -> DataLoader[Any]:
        settings, pad = self.settings, self.model.tokenizer.eos_token_id or 0
        collate: Callable[[Any], packing.Batch] = partial(packing.padded, pad=pad)
        if self.has_pairs:
            collate = partial(packing.paired, pad=pad)
        elif settings.packing and not self._obstacle:
            width = self.model.text_config.hidden_size
            collate = partial(packing.packed, pad=pad, max_length=self.max_length, width=width)
        return DataLoader(
            dataset,
            settings.batch_size,
            shuffle=shuffle,
            collate_fn=collate,
            num_workers=settings.workers,
        )
