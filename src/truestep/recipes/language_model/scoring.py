"""Scoring a language model before and after training, and its sections of the report."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import truestep as ts
from truestep.recipes.common.files import RunFiles
from truestep.recipes.common.findings import Finding, MarkedTexts, Table
from truestep.recipes.common.mistakes import spread_over
from truestep.recipes.language_model import generation, packing, showing
from truestep.recipes.language_model.corpus import Corpus
from truestep.recipes.language_model.examples import Examples
from truestep.recipes.language_model.mixing import Mix
from truestep.recipes.language_model.models import Description
from truestep.recipes.language_model.settings import LanguageModelSettings

logger = logging.getLogger("truestep")

SCORES_BEFORE, CHOSEN_LIKELIER = "scores_before.json", "chosen_likelier"
_CHARACTERS_SHOWN = 1000


@dataclass
class Scorer:
    """The scores and findings of a run. `loader` makes the batches of a dataset."""

    settings: LanguageModelSettings
    files: RunFiles
    model: Description
    corpus: Corpus
    mix: Mix
    loader: Callable[[Dataset[Any]], DataLoader[Any]]
    _scores: dict[str, Any] = field(default_factory=dict, init=False)

    def score(self, trainer: ts.Trainer) -> dict[str, Any]:
        """Return the final scores, which `findings` then shows."""
        logger.info("Scoring the %s split.", self._split)
        known = trainer.scores if self._split == "val" else None
        self._scores = known or self._evaluate(trainer, self._split)
        if self.corpus.has_pairs:
            self._scores = self._scores | self._chosen_likelier(trainer)
        return self._scores

    def findings(self, trainer: ts.Trainer) -> Iterator[Finding]:
        before = self.files.read_json(SCORES_BEFORE)
        if before and before["of"] == self._scored.fingerprint():
            scores = {"before training": before, "after": self._scores}
            names = [CHOSEN_LIKELIER] if self.corpus.has_pairs else ["loss", "perplexity"]
            yield Table(
                title="Before and after",
                note=f"on the {self._split} split",
                headings=["", *names],
                rows=[[when, *(score[name] for name in names)] for when, score in scores.items()],
            )
        if self.settings.samples:
            yield self._samples(trainer)
        yield self.learnt_examples()

    def _evaluate(self, trainer: ts.Trainer, split: str) -> dict[str, Any]:
        scores = trainer.eval(self.loaders(split))
        return self.mix.with_totals(split, scores) if self.settings.mix else scores

    def loaders(self, split: str) -> Any:
        """Return the loader of a split that is scored, or under `mix` a loader for each source."""
        if not self.settings.mix:
            return self.loader(self.corpus.examples[split])
        return {name: self.loader(data) for name, data in self.mix.scored_data(split).items()}

    @property
    def _split(self) -> str:
        has_test = "test" in self.corpus.examples
        return "test" if self.settings.score_on == "test" and has_test else "val"

    @property
    def _scored(self) -> Examples:
        return self.corpus.examples[self._split]

    def learnt_examples(self) -> MarkedTexts:
        return showing.learnt_examples(self.corpus.examples["train"], self.model.tokenizer)

    def score_before(self, trainer: ts.Trainer) -> None:
        """Score the model before training and save the result, unless the run already has it."""
        if trainer.gather(self.files.has(SCORES_BEFORE))[0]:
            return
        split, has_pairs = self._split, self.corpus.has_pairs
        scores = self._chosen_likelier(trainer) if has_pairs else self._evaluate(trainer, split)
        name = CHOSEN_LIKELIER if has_pairs else "perplexity"
        logger.info("Before training, the %s split has %s %.4f.", split, name, scores[name])
        self.files.keep_json(SCORES_BEFORE, scores | {"of": self._scored.fingerprint()})

    def _chosen_likelier(self, trainer: ts.Trainer) -> dict[str, float]:
        """Return the share of the scored pairs whose chosen answer is likelier than the rejected.

        Unlike DPO's accuracy it needs no reference, so it also says something before training.
        """

        def is_likelier(network: nn.Module, batch: packing.Batch) -> torch.Tensor:
            sides = (batch["chosen"], batch["rejected"])
            return torch.gt(*(ts.token_logprobs(network, side).sum(1) for side in sides))

        found = trainer.predict_all(self.loader(self._scored), is_likelier)
        return {CHOSEN_LIKELIER: found.double().mean().item()}

    def _samples(self, trainer: ts.Trainer) -> Table:
        examples, most = self._scored, self.settings.max_new_tokens
        chosen = [examples.sides(i)[0] for i in spread_over(len(examples), self.settings.samples)]
        pairs = [generation.prompt_and_answer(example) for example in chosen]
        answers = generation.generate(trainer, self.model, [prompt for prompt, _ in pairs], most)
        rows = [
            [
                self.model.tokenizer.decode(prompt)[-_CHARACTERS_SHOWN:],
                answer,
                generation.text_after(self.model, prompt, reference[:most]),
            ]
            for (prompt, reference), answer in zip(pairs, answers, strict=True)
        ]
        return Table(
            title="Sample generations",
            note=f"{len(rows)} of the {self._split} split, greedy",
            headings=["prompt", "generated", "reference"],
            rows=rows,
        )


class AtTheStart(ts.Callback):
    """A callback that calls `function(trainer)` before a run's first step."""

    def __init__(self, function: Callable[[ts.Trainer], None]) -> None:
        self._function = function

    def on_train_begin(self, trainer: ts.Trainer) -> None:
        if trainer.global_step == 0:
            self._function(trainer)
