"""One objective's loss, terms and logged figures over a whole set of data."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from truestep.model.counting.counting import Counting, Counts
from truestep.model.counting.rules import checked_count
from truestep.model.memory_format import in_usual_format
from truestep.model.objectives.base import NoLoss, PassResult
from truestep.model.objectives.custom import WholeStep
from truestep.model.objectives.figures import LoggedFigures
from truestep.parallel.engine import Engine
from truestep.step.layout_check import LayoutCheck
from truestep.step.whole_step import require_a_row_for_each_sample, rows_of_step

_LATE = "late"


class LossTally:
    """Sums each term by every rule that is in play, since a later batch may decide among them.

    Attributes:
        missing: Why some batch gave no loss. The scores then have none.
    """

    def __init__(self, counting: Counting, engine: Engine, layout_check: LayoutCheck) -> None:
        self._counting, self._objective, self._engine = counting, counting.objective, engine
        self._model, self._ranks, self._layout_check = engine.model, engine.ranks.data, layout_check
        self._zero = torch.zeros((), dtype=torch.float64, device=self._ranks.device.location)
        self._sums: dict[tuple[str, Any], Tensor] = defaultdict(lambda: self._zero.new_zeros(2))
        self.missing: Exception | None = None

    def add_step(
        self,
        batches: Sequence[Any],
        sizes: Sequence[int],
        counts: Sequence[Counts],
        fillers: list[Any],
    ) -> list[tuple[Any, list[Tensor]]]:
        """Run this rank's batches. Returns each one's output, and any terms that it has."""
        with self._engine.apart():
            outputs = list(map(self._forward, batches, sizes))
            unweighted = [self._forward(filler, 0) for filler in fillers]
        if isinstance(self._objective, WholeStep):
            for rows, batch, samples in zip(outputs, batches, sizes, strict=True):
                require_a_row_for_each_sample(rows, batch, samples)
            empty = [tuple(tensor[:0] for tensor in rows) for rows in unweighted]
            if outputs or empty:
                rows = rows_of_step(self._ranks, outputs + empty)
                self._score(rows, None, sum(sizes), {self._counting.rules[0]: float(sum(sizes))})
            return [(rows, []) for rows in outputs]
        losses = map(self._score, outputs, batches, sizes, counts)
        return list(zip(outputs, losses, strict=True))

    def _forward(self, batch: Any, samples: int) -> Any:
        def run(batch: Any) -> tuple[Any, LoggedFigures]:
            with LoggedFigures() as logged:
                return self._objective.forward(self._model, batch), logged

        output, logged = self._layout_check.evaluate(self._counting, run, batch)
        self._add_logged(logged, samples)
        return in_usual_format(output)

    def _score(self, output: Any, batch: Any, samples: int, counts: Counts) -> list[Tensor]:
        try:
            with LoggedFigures() as logged:
                result = self._objective.score(self._model, output, batch)
        except NoLoss as missing:
            self.missing = missing
            return []
        self._add_logged(logged, samples)
        self._add_terms(result, counts)
        return list(result.terms.values())

    def _add_logged(self, logged: LoggedFigures, samples: int) -> None:
        for name, mean in logged.means(self._zero).items():
            self._add(name, None, mean, samples, summed=False)

    def _add_terms(self, result: PassResult, counts: Counts) -> None:
        for name, term in result.terms.items():
            value = term.detach().double()
            if result.late_count is not None:
                self._add(
                    name, _LATE, value, checked_count("truestep.Loss", result.late_count), False
                )
            for rule, count in counts.items() if result.late_count is None else ():
                self._add(name, rule, value, count, rule.summed)

    def _add(self, name: str, rule: Any, value: Tensor, count: Any, summed: bool) -> None:
        weight = self._zero + count
        total = value if summed else (value * weight).where(weight > 0, 0)
        self._sums[name, rule] += torch.stack([total, weight])

    def compute(self) -> tuple[dict[str, float], dict[str, float], float]:
        """Over all ranks: each term, each logged figure, and the loss of one item."""
        counting, own = self._counting, {}
        for (name, rule), sums in self._sums.items():
            chosen = counting.rules[0 if rule is None else counting.place_of(name)]
            if rule in (None, _LATE, chosen):
                own[name, rule is None] = [*sums.tolist(), rule == chosen and chosen.summed]
        every = self._ranks.gather((own, self.missing is not None))
        terms, logged, per_item = {}, {}, 0.0
        for name, is_logged in dict.fromkeys(key for sums, _ in every for key in sums):
            shares = [sums[name, is_logged] for sums, _ in every if (name, is_logged) in sums]
            total, weight, summed = map(sum, zip(*shares, strict=True))
            mean = total / weight if weight else math.nan
            if is_logged:
                logged[name] = mean
            elif not any(missing for _, missing in every):
                terms[name], per_item = total if summed else mean, per_item + mean
        return terms, logged, per_item if terms else math.nan
