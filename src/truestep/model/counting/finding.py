"""What measuring has shown of a loss so far, and how one more batch adds to that."""

import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import Any

from truestep._support.samples import SamplePool
from truestep.model.counting.measurement import Experiment, RunTrial, Trial
from truestep.model.counting.rules import SAMPLES, Rule, count_items
from truestep.model.objectives.alignment import IGNORED_LABEL
from truestep.model.objectives.base import UNNAMED

_HARMLESS = 0.01
"""Rules that no trial can tell apart are left so while their counts differ by under this share."""

_MOST_POSTPONED = 5

_REPAIR = (
    "Say what the loss is the mean of, with loss_weight=f(batch) or with the count of a "
    "truestep.Objective."
)


@dataclasses.dataclass
class Finding:
    """The rules that a loss may follow. Those that fit equally well are all kept.

    While their counts keep the proportions of `reference`, it makes no difference which is right.
    A batch that breaks them is one that can tell them apart, so it is measured in turn.

    Attributes:
        rules: By term, likeliest first. None until the loss has been measured.
        reference: Each rule's count of the first batch that was measured.
        items_per_sample: For a loss that returns its own count, what that was at first.
        noisy: Whether the loss varies from pass to pass, so that only a sum was ruled out.
        warning: Why the rules in use are a guess, once that has mattered.
        zero_is_empty: Whether a batch that the guess counts as empty was seen to have no loss.
    """

    rules: dict[str, list[Rule]] | None = None
    reference: dict[Rule, float] = dataclasses.field(default_factory=dict)
    items_per_sample: float | None = None
    noisy: bool = False
    warning: str | None = None
    zero_is_empty: bool = False
    guess_refuted: bool = False
    slack: float = 1e-9
    postponed: int = 0

    def disagreement(self, counts: dict[Rule, Any]) -> float:
        """By what share the choice among a term's rules would change a batch's weight."""
        worst = 0.0
        for first, *others in (self.rules or {}).values() if self.warning is None else ():
            for other in [*others, first] if self.noisy else others:
                if other.summed != first.summed:
                    return 1.0
                # With noise not even the first rule is confirmed, so any change of count matters.
                growth = 1.0 if self.noisy else float(counts[first]) / self.reference[first]
                found, expected = float(counts[other]), self.reference[other] * growth
                worst = max(worst, abs(found - expected) / (max(found, expected) or 1))
        return worst

    def describe(self) -> str:
        if self.items_per_sample is not None:
            return "The loss returns its own count"
        return "; ".join(
            f"{'The loss' if name == UNNAMED else f'The term {name!r}'} is {rules[0]}"
            for name, rules in (self.rules or {}).items()
        )

    def give_up(self, why: str) -> None:
        """Go on with each term's likeliest rule, and have the user told."""
        self.rules = {name: rules[:1] for name, rules in (self.rules or {}).items()}
        guess = self.describe()
        self.warning = f"{why} So batches are weighted on a guess: {guess[0].lower()}{guess[1:]}."
        self.warning += f" {_REPAIR}"

    def state_dict(self) -> dict[str, Any]:
        rules = {name: [(*rule,) for rule in own] for name, own in (self.rules or {}).items()}
        reference = [[tuple(rule), count] for rule, count in self.reference.items()]
        return vars(self) | {"rules": None if self.rules is None else rules, "reference": reference}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> "Finding":
        rules = state["rules"] and {n: [Rule(*r) for r in own] for n, own in state["rules"].items()}
        reference = {Rule(*rule): count for rule, count in state["reference"]}
        return dataclasses.replace(cls(**state), rules=rules, reference=reference)


@dataclasses.dataclass
class Inquiry:
    """Adds to a finding what trials on one batch can show.

    Attributes:
        candidates: The rules to test, with the guess first.
        declared: The terms whose rules the user gave.
        pools: Samples from this batch and others, which can be made into batches anew.
    """

    finding: Finding
    run: RunTrial
    batch: Any
    samples: int
    candidates: list[Rule]
    declared: Collection[str | None]
    pools: Sequence[SamplePool]

    def __call__(self, *, combined: bool) -> None:
        """`combined`: whether the batch's weight is set against those of others."""
        finding, trial = self.finding, Trial(self.batch)
        first = self.run(trial) or self.run(trial := trial._replace(as_in_training=True))
        if first is None:
            finding.guess_refuted |= self._count(self.candidates[0]) == 0
            if combined:
                self._start([UNNAMED])
                finding.give_up("The loss could not be run in a trial pass.")
            return
        if first.late_count is not None:
            finding.rules, finding.items_per_sample = {}, (first.late_count or 1) / self.samples
            return
        terms = {name: v for name, v in first.terms.items() if name not in self.declared}
        has_loss = any(math.isfinite(value) and value != 0 for value in terms.values())
        if self._count(self.candidates[0]) == 0:
            finding.guess_refuted, finding.zero_is_empty = has_loss, not has_loss
            if not has_loss:
                return
        if not combined or finding.warning or not all(map(math.isfinite, terms.values())):
            return

        self._start(terms)
        if first.proven and UNNAMED in terms:
            finding.rules = {UNNAMED: [first.proven]}
        elif terms:
            self._measure(Experiment(self.run, trial, first, self.samples, self.pools))

    def _count(self, rule: Rule) -> float:
        return float(count_items(rule, self.batch, self.samples))

    def _start(self, terms: Collection[str]) -> None:
        finding = self.finding
        if finding.rules is None:
            counts = {rule: self._count(rule) for rule in [*self.candidates, SAMPLES]}
            finding.reference = {rule: count for rule, count in counts.items() if count}
            finding.rules = {name: list(finding.reference) for name in terms}

    def _is_settled(self) -> bool:
        in_play = {rule for rules in (self.finding.rules or {}).values() for rule in rules}
        return self.finding.disagreement({r: self._count(r) for r in in_play}) <= self.finding.slack

    def _measure(self, experiment: Experiment) -> None:
        finding = self.finding
        assert finding.rules is not None
        if finding.noisy:
            finding.give_up(
                "The batches differ in size, and the loss draws random numbers or is rounded to "
                "half, so what it is the mean of can't be measured."
            )
            return
        experiment.hold_still()
        was_measured = any(len(own) < len(finding.reference) for own in finding.rules.values())
        fitted, tried = self._narrow(experiment)
        if self._is_settled() and (fitted or was_measured):
            return
        if not tried:
            finding.give_up("A batch can't be split into its samples, to measure what they count.")
        elif not fitted and not was_measured:
            finding.give_up(
                "No way of counting makes the losses of a batch's parts add up to the whole's. If "
                "the loss compares samples with each other, make it a truestep.WholeStep."
            )
        elif 0 in experiment.first.terms.values() and finding.postponed < _MOST_POSTPONED:
            finding.postponed += 1  # A term that is zero fits every rule, and may not stay zero.
        else:
            finding.slack = _HARMLESS
            if not self._is_settled():
                finding.give_up("Several ways of counting fit the loss, and they now disagree.")

    def _narrow(self, experiment: Experiment) -> tuple[bool, bool]:
        """Drop the rules that don't fit. Returns whether each term had one, and any trial ran."""
        finding, fitted, tried = self.finding, False, False
        assert finding.rules is not None
        for verdict in experiment.verdicts(finding.rules):
            tried = True
            if not all(verdict.values()):
                continue
            fitted, narrowed = True, verdict != finding.rules
            finding.rules.update(verdict)
            if experiment.noise:
                finding.noisy = True
                for name in experiment.noise.keys() & verdict.keys():
                    finding.rules[name] = [r for r in verdict[name] if r.ignored == IGNORED_LABEL]
            if self._is_settled():
                break
            if narrowed:  # Other samples may tell apart the rules that are left.
                self._narrow(experiment)
                break
        return fitted, tried
