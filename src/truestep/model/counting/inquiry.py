"""Adding to a finding what trials on one more batch can show."""

import dataclasses
from collections.abc import Collection
from typing import Any

from truestep._support.samples import SamplePool, count_samples, pool_of_rows
from truestep.model.counting.finding import Finding
from truestep.model.counting.measurement import Experiment, RunTrial, Trial, TrialResult, is_loss
from truestep.model.counting.rules import SAMPLES, Rule, count_items, is_far_fetched
from truestep.model.objectives.base import UNNAMED

_HARMLESS = 0.01
"""Rules that no trial can tell apart are left so while their counts differ by under this share."""

_MOST_WAITED = 100

_COMMUNICATES = (
    "The loss exchanges tensors with other ranks itself, so it can't be measured, and it needs "
    "equal batches on all of them, which a last step has only with drop_last=True. A "
    "truestep.WholeStep gathers the rows for you, however many each rank has."
)
_NONE_FITS = (
    "No way of counting makes the losses of a batch's parts add up to the whole's. If the loss "
    "compares samples with each other, make it a truestep.WholeStep. If it adds up several kinds "
    "of term, return them in a dict."
)


@dataclasses.dataclass
class Inquiry:
    """The measuring of one batch.

    Attributes:
        candidates: The rules to test, with the guess first.
        declared: The terms whose rules the user gave.
        joined: Its rows with one of an earlier batch, for rules that neither can tell apart alone.
        loaded: The loader's samples, which also split batches that are not laid out in rows.
    """

    finding: Finding
    run: RunTrial
    batch: Any
    samples: int
    candidates: list[Rule]
    declared: Collection[str | None]
    joined: SamplePool | None
    loaded: SamplePool | None

    def __call__(self, *, combined: bool) -> None:
        """`combined`: whether the batch's weight is set against those of others."""
        finding, trial = self.finding, Trial(self.batch)
        first = self.run(trial) or self.run(trial := trial._replace(as_in_training=True))
        if first is not None and first.late_count is not None:
            finding.rules, finding.items_per_sample = {}, (first.late_count or 1) / self.samples
            return
        every = {UNNAMED: 1.0} if first is None else first.terms
        terms = {name: value for name, value in every.items() if name not in self.declared}
        present = [name for name, value in terms.items() if is_loss(value)]
        self._drop_rules_that_count_nothing(present)
        if not combined or finding.warning:
            return

        new = self._start(terms, present)
        if first is None:
            finding.give_up("The loss could not be run in a trial pass.")
        elif first.communicated:
            finding.give_up(_COMMUNICATES)
        elif first.proven and UNNAMED in new:
            finding.rules = {UNNAMED: {first.proven: self._count(first.proven)}}
        elif finding.waited > _MOST_WAITED:
            finding.give_up(f"The term {finding.waiting[0]!r} has been zero or NaN in every batch.")
        elif new or self._unsettled():
            self._measure(trial, first, new, present)

    def _count(self, rule: Rule) -> float:
        return float(count_items(rule, self.batch, self.samples))

    def _drop_rules_that_count_nothing(self, present: list[str]) -> None:
        """A batch with a loss is never left out."""
        finding = self.finding
        if self._count(self.candidates[0]) == 0:
            finding.guess_refuted |= bool(present)
        finding.zero_is_empty |= not present
        for name in (finding.rules or {}).keys() & present:
            assert finding.rules is not None
            left = {rule: n for rule, n in finding.rules[name].items() if self._count(rule) > 0}
            finding.rules[name] = left or {SAMPLES: float(self.samples)}
            if not left:
                finding.give_up(
                    "A batch has a loss, though the rule that was found counts nothing."
                )

    def _start(self, terms: Collection[str], present: list[str]) -> list[str]:
        """Give every candidate to the terms that have a loss for the first time."""
        finding, rules = self.finding, self.finding.rules or {}
        new = [name for name in present if name not in rules]
        counts = {rule: self._count(rule) for rule in self.candidates} if new else {}
        rules |= {name: {rule: n for rule, n in counts.items() if n > 0} for name in new}
        waiting = dict.fromkeys([*finding.waiting, *terms])
        finding.waiting = [name for name in waiting if name not in rules]
        finding.waited += bool(finding.waiting and rules)
        finding.rules = rules if rules or not terms else None
        return new

    def _unsettled(self) -> list[str]:
        finding, rules = self.finding, self.finding.rules or {}
        counts = {rule: self._count(rule) for own in rules.values() for rule in own}
        return [name for name in rules if finding.disagreement(name, counts) > finding.slack]

    def _measure(
        self, trial: Trial, first: TrialResult, new: list[str], present: list[str]
    ) -> None:
        finding, experiment = self.finding, Experiment(self.run, trial, first)
        assert finding.rules is not None
        names = list(dict.fromkeys([*new, *self._unsettled()]))
        rows = max(count_samples(self.batch), 1)
        tested, fitted = self._narrow(
            experiment, pool_of_rows([self.batch]), names, self.samples / rows
        )
        refuted = set()
        if self.joined:
            tested_too, fitted_too = self._narrow(experiment, self.joined, names)
            refuted = tested_too - fitted_too
        if self.loaded and (
            rest := [n for n in names if n not in fitted or n in self._unsettled()]
        ):
            tested_too, fitted_too = self._narrow(experiment, self.loaded, rest)
            tested, fitted = tested | tested_too, fitted | fitted_too

        if refuted or tested - fitted:
            finding.give_up(_NONE_FITS)
        elif set(new) - tested:
            finding.give_up("A batch can't be split into its samples, to measure what they count.")
        elif set(self._unsettled()) & set(present):
            finding.slack = _HARMLESS
            if set(self._unsettled()) & set(present):
                finding.give_up("Several ways of counting fit the loss, and they now disagree.")

    def _narrow(
        self,
        experiment: Experiment,
        pool: SamplePool,
        names: list[str],
        samples_per_row: float = 1.0,
    ) -> tuple[set[str], set[str]]:
        """Drop the rules that don't fit. Returns the terms that were tested, and those that fit."""
        finding, rules = self.finding, self.finding.rules or {}
        verdicts = experiment.fitting(
            pool, {name: list(rules[name]) for name in names}, samples_per_row
        )
        narrowed = []
        for name, fitting in verdicts.items():
            if experiment.is_noisy(name):
                fitting = [r for r in fitting if not is_far_fetched(r, self.batch)] or fitting
                finding.noisy = list(dict.fromkeys([*finding.noisy, name]))
            if 0 < len(fitting) < len(rules[name]):
                rules[name] = {rule: rules[name][rule] for rule in fitting}
                narrowed.append(name)
        # Other samples may tell apart the rules that are left.
        if again := [name for name in self._unsettled() if name in narrowed]:
            self._narrow(experiment, pool, again, samples_per_row)
        return set(verdicts), {name for name, fitting in verdicts.items() if fitting}
