"""Testing a loss's rules by experiment.

Take the loss of some samples as one batch, and as two unequal parts. A rule fits if the parts'
losses, weighted by its counts, give the whole's. In fp32 the right rule is off by about 1e-7 of
the loss, and a wrong one by 1e-4 or more. A loss that draws random numbers is taken several times,
and a rule fits if it is off by no more than that noise explains.
"""

import dataclasses
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from truestep._support.samples import CannotSplit, SamplePool
from truestep.model.counting.rules import Rule, count_items

_ROUNDING = 1e-6
"""Errors below this share of the loss are all the same: rounding."""

_FIT = 1e-5
"""The largest share of the loss by which the best rule may be off."""

_REPEATS, _STANDARD_ERRORS = 4, 6
_MOST_CONTRASTED, _MOST_INSPECTED = 6, 256


class Trial(NamedTuple):
    """A forward pass that leaves no trace. By default: fp32, no gradients, no dropout.

    Attributes:
        as_in_training: At the level's precision, and with gradients on.
        all_eval: With the whole network in eval mode, not only its dropout and BatchNorm.
        shaken: With noise on the weights, for a loss that starts out equal for all samples.
    """

    batch: Any
    seed: int = 0
    as_in_training: bool = False
    all_eval: bool = False
    shaken: bool = False


class TrialResult(NamedTuple):
    """What a trial pass gave.

    Attributes:
        late_count: The count of a `Loss`.
        drew: Whether it drew random numbers.
        rounding: The relative size of a rounding in half precision, if it ran in that.
        proven: The rule of a Hugging Face model whose loss equals a cross-entropy of its logits.
        communicated: Whether the user's code exchanged tensors with other ranks.
    """

    terms: dict[str, float]
    late_count: float | None = None
    drew: bool = False
    rounding: float = 0.0
    proven: Rule | None = None
    communicated: bool = False


RunTrial = Callable[[Trial], TrialResult | None]
"""Gives None if the pass raised."""


class _Part(NamedTuple):
    """Some samples as one batch: its terms in each pass, and its count by each rule."""

    passes: list[dict[str, float]]
    counts: dict[Rule, float]

    def value(self, name: str) -> float:
        return sum(terms.get(name, 0.0) for terms in self.passes) / len(self.passes)

    def standard_error(self, name: str) -> float:
        values = [terms.get(name, 0.0) for terms in self.passes]
        is_known = len(values) > 1 and all(map(math.isfinite, values))
        return statistics.stdev(values) / math.sqrt(len(values)) if is_known else 0.0


Split = list[_Part]
"""A whole and its two parts."""


@dataclasses.dataclass
class Experiment:
    """The trials that follow a first one.

    Attributes:
        varying: The terms that differ from one pass to the next.
    """

    run: RunTrial
    trial: Trial
    first: TrialResult

    def __post_init__(self) -> None:
        """Find a mode in which the loss is the same each time, if there is one."""
        if self.first.drew:
            result = self.run(in_eval := self.trial._replace(all_eval=True))
            if result and result.terms.keys() == self.first.terms.keys():
                self.trial, self.first = in_eval, result
        again = self.run(self.trial._replace(seed=1)) if self.first.drew else None
        self.varying = {
            name
            for name, value in self.first.terms.items()
            if again and abs(again.terms.get(name, 0) - value) > _ROUNDING * abs(value)
        }

    def is_noisy(self, name: str) -> bool:
        return name in self.varying or self.first.rounding > 0

    def fitting(
        self, pool: SamplePool, rules: dict[str, list[Rule]], samples_per_row: float = 1.0
    ) -> dict[str, list[Rule]]:
        """For each term that splits of the pool's samples can test, those of its rules that fit."""
        try:
            splits = self._splits(pool, rules, samples_per_row) if pool.size else []
        except CannotSplit:
            return {}
        verdicts = {}
        for name, own in rules.items():
            if telling := [split for split in splits if is_loss(split[0].value(name))]:
                verdicts[name] = self._fitting(name, own, telling)
        return verdicts

    def _splits(
        self, pool: SamplePool, rules: dict[str, list[Rule]], samples_per_row: float
    ) -> list[Split]:
        every_rule = list(dict.fromkeys(rule for own in rules.values() for rule in own))

        def counts(batch: Any, rows: Sequence[int]) -> dict[Rule, float]:
            found = (float(count_items(r, batch, len(rows) * samples_per_row)) for r in every_rule)
            return {
                rule: 0.0 if math.isnan(n) else n for rule, n in zip(every_rule, found, strict=True)
            }

        def split(rows: list[int], cut: int, trial: Trial) -> Split | None:
            parts = []
            for place, own in enumerate((rows, rows[:cut], rows[cut:])):
                batch = pool.batch_of(own)
                seeds = range(place * _REPEATS, (place + 1) * _REPEATS) if self.varying else [0]
                results = [self.run(trial._replace(batch=batch, seed=seed)) for seed in seeds]
                if None in results:
                    return None
                parts.append(
                    _Part([result.terms for result in results if result], counts(batch, own))
                )
            return parts

        each = [counts(pool.batch_of([i]), [i]) for i in range(min(pool.size, _MOST_INSPECTED))]
        most = max(pool.batch_size, 2)
        choices = [(_contrasting(each, min(most, _MOST_CONTRASTED)), 1)]
        if (whole := min(pool.size, most)) > len(choices[0][0]):
            choices.append((list(range(whole)), max(whole // 3, 2)))
        splits = [parts for choice in choices if (parts := split(*choice, self.trial))]
        if pool.size > 1 and any(_are_level(name, splits) for name in rules):
            shaken = self.trial._replace(shaken=True)
            splits += [parts for choice in choices if (parts := split(*choice, shaken))]
        return splits

    def _fitting(self, name: str, rules: list[Rule], splits: list[Split]) -> list[Rule]:
        found = {rule: [_error(name, rule, split) for split in splits] for rule in rules}
        if self.is_noisy(name):
            margin = _FIT + 2 * self.first.rounding
            return [
                rule
                for rule, own in found.items()
                if all(error <= _STANDARD_ERRORS * noise + margin for error, noise in own)
            ]
        errors = {rule: max(error for error, _ in own) for rule, own in found.items()}
        best = min(errors.values())
        return [] if best > _FIT else [r for r in rules if errors[r] <= max(4 * best, _ROUNDING)]


def is_loss(value: float) -> bool:
    """The mean of no items comes out as NaN or as 0, and then fits any rule."""
    return math.isfinite(value) and value != 0


def _contrasting(counts: list[dict[Rule, float]], most: int) -> list[int]:
    """A few samples among which each rule's count varies as much as it can."""
    places = range(len(counts))
    chosen: list[int] = []
    for rule in counts[0]:
        column = [each[rule] for each in counts]
        if min(column) != max(column):
            chosen += [column.index(max(column)), column.index(min(column))]
    rows = list(dict.fromkeys([*chosen, *places]))[: min(most, max(len(set(chosen)), 3))]
    return rows * 2 if len(rows) == 1 else rows


def _error(name: str, rule: Rule, split: Split) -> tuple[float, float]:
    """How far the rule's sum of the parts is from the whole, and the standard error of that.

    Both are shares of the largest loss.
    """
    values, counts = [part.value(name) for part in split], [part.counts[rule] for part in split]
    if any(count == 0 and is_loss(value) for value, count in zip(values, counts, strict=True)):
        return math.inf, 0.0
    values = [value if count else 0.0 for value, count in zip(values, counts, strict=True)]
    factors = [-1.0, *(1.0 if rule.summed else n / (sum(counts[1:]) or 1) for n in counts[1:])]
    error = abs(sum(map(float.__mul__, factors, values)))
    noise = math.hypot(
        *(f * part.standard_error(name) for f, part in zip(factors, split, strict=True))
    )
    size = max(map(abs, values))
    return (error / size, noise / size) if math.isfinite(error) else (math.inf, 0.0)


def _are_level(name: str, splits: list[Split]) -> bool:
    """Whether the parts' losses are so alike that any weighted mean of them would fit."""
    return bool(splits) and all(
        math.isclose(first.value(name), second.value(name), rel_tol=100 * _FIT)
        for _, first, second in splits
    )
