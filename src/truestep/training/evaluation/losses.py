"""One objective's loss, terms and logged figures over a whole set of data."""

import contextlib
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from truestep._support.tensors import detached
from truestep.counting.counting import Counting
from truestep.counting.parts import PartKey
from truestep.counting.presence import Presence
from truestep.counting.verdicts import SUM
from truestep.counting.watch import LossWatch
from truestep.model.memory_format import in_usual_format
from truestep.model.objectives.base import BaseObjective, NoLoss
from truestep.model.objectives.custom import WholeStep
from truestep.model.objectives.figures import Figure, LoggedFigures, require_one_reduction
from truestep.parallel.engine import Engine
from truestep.step.whole_step import require_a_row_for_each_sample, rows_of_step

Amounts = list[tuple[PartKey | Figure, Any, Any]]
"""Entries for a `LossTally`: a part's key or a logged figure, a total, and its count."""


def ordered_sum(values: Iterable[float]) -> float:
    """Return a sum that doesn't depend on the values' order, and so on which rank had which."""
    return sum(sorted(values))


class BatchScore(NamedTuple):
    """One batch's output, loss terms, and (key, total, count) entries for a `LossTally`.

    They are kept apart from the tally until the step has succeeded, so that a retry adds none
    twice.
    """

    output: Any
    terms: list[Tensor]
    amounts: Amounts


class LossTally:
    """Accumulates one objective's loss and logged figures over a data set.

    Each mean in the loss is summed with its number of items, so the result doesn't depend on how
    the data is batched.

    Attributes:
        missing: The exception that says why a batch gave no loss, or None. With one, the scores
            leave the loss out.
    """

    def __init__(self, objective: BaseObjective, counting: Counting, engine: Engine) -> None:
        self.objective, self.counting = objective, counting
        self._model, self._ranks, device = engine.model, engine.ranks.data, engine.ranks.device
        self._zero = torch.zeros((), dtype=device.widest, device=device.location)
        self._amounts: dict[PartKey | Figure, list[Tensor]] = {}
        self._presence = Presence()
        self.missing: Exception | None = None

    def run(self, batch: Any, loaded: Any, samples: int) -> BatchScore:
        """Run one batch's forward pass, and return its output and losses without tallying them.

        `loaded` is the batch on the host, from which its items are counted. With 0 `samples`, the
        pass only joins other ranks' collectives, and nothing of it counts.
        """
        objective, watch = self.objective, LossWatch()
        reading: Any = watch if self.counting.reads and samples else contextlib.nullcontext()
        with LoggedFigures() as logged:
            with reading if objective.loss_is_in_network else contextlib.nullcontext():
                output = objective.forward(self._model, batch)
            output, has_batch_loss = in_usual_format(output), not isinstance(objective, WholeStep)
            terms, amounts = (
                self._score(output, batch, loaded, samples, watch, reading)
                if samples and has_batch_loss
                else ([], [])
            )
        output = detached(output) if torch.is_grad_enabled() else output
        return BatchScore(output, terms, amounts + self._figures(logged, samples))

    def _score(
        self, output: Any, batch: Any, loaded: Any, samples: int, watch: LossWatch, reading: Any
    ) -> tuple[list[Tensor], Amounts]:
        try:
            with reading:
                result = self.objective.score(self._model, output, batch)
        except NoLoss as missing:
            self.missing = missing
            return [], []
        result = result._replace(parts=watch.parts_of(result.terms))
        counted = self.counting.counted(result, self.counting.count(loaded, samples), samples)
        self._presence.add(counted, samples)
        amounts = [(part.key, part.total(), part.count) for part in counted]
        return detached(list(result.terms.values())), detached(amounts)

    def _figures(self, logged: LoggedFigures, samples: int) -> Amounts:
        values = logged.values(self._zero) if samples else {}
        return [
            (figure, value * samples if figure.reduce == "mean" else value, samples)
            for figure, value in values.items()
        ]

    def add(
        self, passes: Sequence[BatchScore], batches: Sequence[Any], sizes: Sequence[int]
    ) -> None:
        """Add the results of `run` for one step's batches to the totals. All ranks must call this.

        `passes` has one result for each of `batches`, and then any that only joined collectives.
        """
        amounts = [amount for each in passes for amount in each.amounts]
        if isinstance(self.objective, WholeStep) and passes:
            amounts += self._of_whole_step([each.output for each in passes], batches, sizes)
        for key, total, count in amounts:
            both = torch.stack([self._zero + total, self._zero + count])
            self._amounts.setdefault(key, []).append(both)

    def _of_whole_step(
        self, rows: list[Any], batches: Sequence[Any], sizes: Sequence[int]
    ) -> Amounts:
        for of_batch, batch, samples in zip(rows, batches, sizes, strict=False):
            require_a_row_for_each_sample(of_batch, batch, samples)
        rows[len(batches) :] = [tuple(t[:0] for t in filler) for filler in rows[len(batches) :]]
        with LoggedFigures() as logged:
            every, unwatched = rows_of_step(self._ranks, rows), contextlib.nullcontext()
            samples = 0 if self._ranks.rank else len(every[0])  # All ranks have the same loss.
            _, amounts = self._score(every, None, None, samples, LossWatch(), unwatched)
        return amounts + self._figures(logged, samples)

    def compute(self) -> tuple[dict[str, float], dict[str, float], float]:
        """Return each term, each logged figure and the mean loss of one item, over all ranks."""
        local = {key: torch.stack(amounts).tolist() for key, amounts in self._amounts.items()}
        every = self._ranks.gather((local, self.missing is not None, self._presence))
        by_rank, are_missing, presences = zip(*every, strict=True)
        terms: dict[str, list[float]] = {}
        logged, means, presence = {}, [], Presence.of_all(presences)
        keys = dict.fromkeys(itertools.chain(*by_rank))
        require_one_reduction(key for key in keys if isinstance(key, Figure))
        for key in keys:
            of_batches = [amount for amounts in by_rank for amount in amounts.get(key, ())]
            total, count = map(ordered_sum, zip(*of_batches, strict=True))
            if isinstance(key, Figure):
                most = float(np.max(of_batches, axis=0)[0])
                logged[key.name] = {"mean": total / count, "sum": total, "max": most}[key.reduce]
            elif not any(are_missing):
                parts = terms.setdefault(key.term, [])
                if count:
                    mean = total / count * presence.share(key)
                    parts.append(total if key.kind == SUM else mean)
                    means.append(mean)
        values = {name: ordered_sum(parts) if parts else math.nan for name, parts in terms.items()}
        return values, logged, ordered_sum(means) if terms and all(terms.values()) else math.nan
