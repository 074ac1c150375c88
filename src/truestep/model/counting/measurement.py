"""Finding a loss's rule by experiment.

Take the loss of some samples as one batch, and as two unequal parts. A rule fits if the parts'
losses, weighted by its counts, give the whole's. In fp32 the right rule is off by about 1e-7 of
the loss, and a wrong one by 1e-4 or more.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from truestep._support.samples import CannotSplit, SamplePool, count_samples, pool_of_rows
from truestep.model.counting.rules import Rule, count_items

_ROUNDING = 1e-6
"""Errors below this share of the loss are all the same: rounding."""

_FIT = 1e-5
"""The largest share of the loss by which the best rule may be off."""

_MOST_CONTRASTED = 6
_MOST_INSPECTED = 256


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
        precision: The relative size of a rounding in its least precise dtype.
        proven: The rule of a Hugging Face model whose loss equals a cross-entropy of its logits.
    """

    terms: dict[str, float]
    late_count: float | None = None
    drew: bool = False
    precision: float = 0.0
    proven: Rule | None = None


RunTrial = Callable[[Trial], TrialResult | None]
"""Gives None if the pass raised."""


class _Part(NamedTuple):
    """Some samples as one batch: their losses, and their count by each rule."""

    terms: dict[str, float]
    counts: dict[Rule, float]


@dataclasses.dataclass
class Experiment:
    """The trials on one batch.

    Attributes:
        noise: By term, how much the loss varies from one pass to the next. Empty if it doesn't.
    """

    run: RunTrial
    trial: Trial
    first: TrialResult
    samples: int
    pools: Sequence[SamplePool]
    noise: dict[str, float] = dataclasses.field(default_factory=dict)

    def hold_still(self) -> None:
        """Find a mode in which the loss is the same each time. Failing that, note its noise."""
        if self.first.drew:
            in_eval = self.trial._replace(all_eval=True)
            result = self.run(in_eval)
            if result and result.terms.keys() == self.first.terms.keys():
                self.trial, self.first = in_eval, result
        seeds = range(1, 4) if self.first.drew else ()
        repeats = [self.run(self.trial._replace(seed=seed)) for seed in seeds]
        for name, value in self.first.terms.items():
            spread = max((abs(r.terms.get(name, 0) - value) for r in repeats if r), default=0)
            noise = max(spread, self.first.precision * abs(value))
            if noise > _ROUNDING * abs(value):
                self.noise[name] = noise

    def verdicts(self, rules: dict[str, list[Rule]]) -> Iterator[dict[str, list[Rule]]]:
        """For each way to split the samples that works: by term, those of its rules that fit.

        The batch's own rows come first. The pools join samples of several batches, and the loader's
        also splits batches that are not laid out in rows.
        """
        batch = self.trial.batch
        rows = count_samples(batch)
        by_rows = pool_of_rows([batch])._replace(batch_size=rows)
        for pool, samples_per_row in (
            (by_rows, self.samples / max(rows, 1)),
            *((pool, 1.0) for pool in self.pools),
        ):
            try:
                splits = pool.size and self._splits(pool, samples_per_row, rules)
            except CannotSplit:
                continue
            if splits:
                yield {name: self._fitting(name, own, splits) for name, own in rules.items()}

    def _splits(
        self, pool: SamplePool, samples_per_row: float, rules: dict[str, list[Rule]]
    ) -> list[list[_Part]]:
        """Each is a whole and its two parts."""
        every_rule = list(dict.fromkeys(rule for own in rules.values() for rule in own))

        def counts(batch: Any, rows: Sequence[int]) -> dict[Rule, float]:
            samples = len(rows) * samples_per_row
            return {rule: float(count_items(rule, batch, samples)) for rule in every_rule}

        def split(rows: list[int], cut: int, trial: Trial) -> list[_Part] | None:
            parts = []
            for own in (rows, rows[:cut], rows[cut:]):
                batch = pool.batch_of(own)
                if (result := self.run(trial._replace(batch=batch))) is None:
                    return None
                parts.append(_Part(result.terms, counts(batch, own)))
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

    def _fitting(self, name: str, rules: list[Rule], splits: list[list[_Part]]) -> list[Rule]:
        errors = {rule: max(_error(name, rule, *parts) for parts in splits) for rule in rules}
        best = min(errors.values())
        if name in self.noise:  # Only the difference between a sum and a mean is large enough.
            summed = min(errors, key=errors.__getitem__).summed
            other = min(
                (e for rule, e in errors.items() if rule.summed != summed), default=math.inf
            )
            return [rule for rule in rules if rule.summed == summed or other < 2 * best]
        if best > _FIT:
            return []
        return [rule for rule in rules if errors[rule] <= max(4 * best, _ROUNDING)]


def _contrasting(counts: list[dict[Rule, float]], most: int) -> list[int]:
    """A few samples among which each rule's count varies as much as it can."""
    places = range(len(counts))
    chosen: list[int] = []
    for rule in counts[0]:
        least, greatest = (pick(places, key=lambda i: counts[i][rule]) for pick in (min, max))
        chosen += [greatest, least] if least != greatest else []
    rows = list(dict.fromkeys([*chosen, *places]))[: min(most, max(len(set(chosen)), 3))]
    return rows * 2 if len(rows) == 1 else rows


def _error(name: str, rule: Rule, whole: _Part, *parts: _Part) -> float:
    """How far the parts' losses, combined by the rule, are from the whole's, as a share of them."""
    # The mean of no items may be NaN, or 0.
    values = [part.terms.get(name, 0.0) for part in (whole, *parts)]
    counts = [part.counts[rule] for part in (whole, *parts)]
    if any(n == 0 and math.isfinite(v) and v != 0 for v, n in zip(values, counts, strict=True)):
        return math.inf
    total, *values = [v if n else 0.0 for v, n in zip(values, counts, strict=True)]
    shares = [1.0 if rule.summed else n / (sum(counts[1:]) or 1) for n in counts[1:]]
    combined = sum(value * share for value, share in zip(values, shares, strict=True))
    error = abs(combined - total) / (max(map(abs, (total, *values))) or 1)
    return error if math.isfinite(error) else math.inf


def _are_level(name: str, splits: list[list[_Part]]) -> bool:
    """Whether the parts' losses are so alike that any weighted mean of them would fit."""
    return bool(splits) and all(
        math.isclose(first.terms.get(name, 0), second.terms.get(name, 0), rel_tol=100 * _FIT)
        for _, first, second in splits
    )
