"""The key `mix`: training on a corpus's sources in given shares, and scoring each source."""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import ConcatDataset, Dataset

import truestep as ts
from truestep.errors import InputError
from truestep.recipes.language_model.corpus import Corpus
from truestep.recipes.language_model.examples import Examples

OTHER = "other"
"""The name under which all the files that belong to no source of `mix` are scored."""


class Mix:
    """The sources of a corpus, with the share of the run's items that each is to give.

    An item is what the loss is the mean of: a token that is learnt, or a preference pair.

    Args:
        weights: The key `mix`. If it is empty, the training split is read as it is.
    """

    def __init__(self, corpus: Corpus, weights: Mapping[str, float]) -> None:
        self._corpus, self._weights = corpus, weights
        self._items = functools.cache(self._count_items)
        self._parts = functools.cache(self._find_parts)
        self._sources: dict[str, Examples] = {}
        if weights and "train" in corpus.examples:
            self._sources = corpus.sources("train")
            for name, weight in weights.items():
                if weight and name not in self._sources:
                    raise InputError(
                        f"the source {name} has no token to learn. Raise max_length, or set "
                        f"mix.{name}=0."
                    )

    def training_data(self) -> Dataset[Any]:
        """Return the training split, or under `mix` an endless mixture of its sources."""
        if not self._sources:
            return self._corpus.examples["train"]
        return ts.data.Mixture(self._sources, self._examples_per_item())

    def total_items(self) -> int:
        """Return the number of items in one pass over all the training data."""
        return sum(map(self._items, self._sources.values() or [self._corpus.examples["train"]]))

    def mean_items(self) -> float:
        """Return the mean number of items in an example of `training_data()`."""
        if not self._sources:
            return self.total_items() / len(self._corpus.examples["train"])
        return 1 / math.fsum(self._examples_per_item().values())

    def describe(self, max_items: int) -> Iterator[str]:
        """Yield a line for each source, which says how often a run of `max_items` reads it."""
        unit = "pairs" if self._corpus.has_pairs else "learnt tokens"
        for name, examples in self._sources.items():
            share, items = self._share(name), self._items(examples)
            yield (
                f"The source {name} has {items:,} {unit}. At {100 * share:.3g}% of {max_items:,}, "
                f"that makes {share * max_items / items:,.2f} passes."
            )

    def scored_data(self, split: str) -> dict[str, Dataset[Any]]:
        """Return the examples of the split "val" or "test" by source."""
        return {
            name: parts[0] if len(parts) == 1 else ConcatDataset(parts)
            for name, parts in self._parts(split).items()
        }

    def with_totals(self, split: str, scores: Mapping[str, Any]) -> dict[str, Any]:
        """Return the scores of the whole split, followed by the `scores` of `scored_data(split)`.

        Each item counts once, whatever the weights are, so that changing them moves no score.
        """
        counts = {name: sum(map(self._items, parts)) for name, parts in self._parts(split).items()}
        totals = {
            key: sum(scores[name][key] * counts[name] for name in counts) / sum(counts.values())
            for key in scores[next(iter(counts))]
        }
        if "perplexity" in totals:
            totals["perplexity"] = math.exp(min(totals["loss"], 100))
        return totals | {name: scores[name] for name in counts}

    def _find_parts(self, split: str) -> dict[str, list[Examples]]:
        parts: dict[str, list[Examples]] = {}
        for name, examples in self._corpus.sources(split).items():
            parts.setdefault(name if name in self._weights else OTHER, []).append(examples)
        return parts

    def _count_items(self, examples: Examples) -> int:
        return len(examples) if self._corpus.has_pairs else examples.count_learnt()

    def _share(self, name: str) -> float:
        return self._weights[name] / math.fsum(self._weights.values())

    def _examples_per_item(self) -> dict[str, float]:
        """Return how many examples each source gives for one item of the run.

        A `Mixture` weighs examples, and a source of short examples needs more for the same share.
        """
        return {
            name: self._share(name) * len(examples) / self._items(examples)
            for name, examples in self._sources.items()
        }


class TotalScores(ts.Callback):
    """A callback that adds the scores of the whole validation split to those of its sources."""

    def __init__(self, mix: Mix) -> None:
        self._mix = mix

    def on_eval_end(self, trainer: ts.Trainer, scores: dict[str, Any]) -> None:
        ordered = self._mix.with_totals("val", scores)
        scores.clear()
        scores.update(ordered)
