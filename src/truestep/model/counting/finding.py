"""What measuring has shown of a loss so far."""

import copy
import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from truestep.model.counting.rules import Rule
from truestep.model.objectives.base import UNNAMED

_REPAIR = (
    "Say what the loss is the mean of, with loss_weight=f(batch) or with the count of a "
    "truestep.Objective."
)


@dataclasses.dataclass
class Finding:
    """The rules that a loss may follow. Those that fit equally well are all kept.

    While their counts keep the proportions that they had in the measured batch, it makes no
    difference which is right. A batch that breaks them can tell them apart, and is measured too.

    Attributes:
        rules: By term, each rule that fits, likeliest first, with its count of the measured batch.
            None until a loss has been seen.
        waiting: The terms that have been zero or NaN in every batch so far.
        waited: In how many batches.
        noisy: The terms that vary from pass to pass, so that their rules fit only roughly.
        items_per_sample: For a loss that returns its own count, what that was at first.
        warning: Why the rules in use are a guess, once that has mattered.
        zero_is_empty: Whether a batch that counts as empty was seen to have no loss.
        guess_refuted: Whether one was seen to have a loss.
        slack: The disagreement that is too small to measure.
    """

    rules: dict[str, dict[Rule, float]] | None = None
    waiting: list[str] = dataclasses.field(default_factory=list)
    waited: int = 0
    noisy: list[str] = dataclasses.field(default_factory=list)
    items_per_sample: float | None = None
    warning: str | None = None
    zero_is_empty: bool = False
    guess_refuted: bool = False
    slack: float = 1e-9

    def disagreement(self, name: str, counts: Mapping[Any, Any]) -> float:
        """By what share the choice among a term's rules would change a batch's weight."""
        (first, reference), *others = (self.rules or {})[name].items()
        worst = 0.0
        for other, own_reference in others:
            found, expected = float(counts[other]), own_reference * float(counts[first]) / reference
            if other.summed != first.summed or math.isnan(found + expected):
                return 1.0
            worst = max(worst, abs(found - expected) / (max(found, expected) or 1))
        return worst

    def has_other_size(self, counts: Mapping[Any, Any]) -> bool:
        """Whether a noisy term's batch differs in size. Its rule may then be off unseen."""
        firsts = (next(iter((self.rules or {})[name].items())) for name in self.noisy)
        return any(float(counts[rule]) != size for rule, size in firsts if not rule.summed)

    def describe(self) -> str:
        if self.items_per_sample is not None:
            return "The loss returns its own count"
        return "; ".join(
            f"{'The loss' if name == UNNAMED else f'The term {name!r}'} is {next(iter(rules))}"
            for name, rules in (self.rules or {}).items()
        )

    def give_up(self, why: str) -> None:
        """Go on with each term's likeliest rule, and have the user told."""
        self.rules = {
            name: dict([next(iter(own.items()))]) for name, own in (self.rules or {}).items()
        }
        self.waiting, self.noisy, guess = [], [], self.describe().replace("The ", "the ")
        self.warning = f"{why} So batches are weighted on a guess: {guess}. {_REPAIR}"

    def state_dict(self) -> dict[str, Any]:
        rules = {
            n: [[*rule, size] for rule, size in own.items()]
            for n, own in (self.rules or {}).items()
        }
        return dataclasses.asdict(dataclasses.replace(self, rules=None)) | {
            "rules": None if self.rules is None else rules
        }

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> "Finding":
        finding = cls(**copy.deepcopy(state))
        if state["rules"] is not None:
            finding.rules = {
                name: {Rule(*rule): size for *rule, size in own}
                for name, own in state["rules"].items()
            }
        return finding
