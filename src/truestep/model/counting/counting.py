"""The rules by which one objective's batches are weighed: declared, measured or guessed."""

import contextlib
import copy
import enum
import hashlib
import inspect
import logging
import warnings
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn

from truestep._support.samples import CannotSplit, SamplePool, has_clear_length, pool_of_rows
from truestep._support.stateful import SavedState, Stateful
from truestep._support.tensors import to_device
from truestep.errors import InputError, did_you_mean
from truestep.model.counting.finding import Finding
from truestep.model.counting.inquiry import Inquiry
from truestep.model.counting.measurement import RunTrial
from truestep.model.counting.rules import (
    MISSING,
    SAMPLES,
    AnyRule,
    Rule,
    candidate_rules,
    count_items,
    declared_rules,
    likeliest_rule,
)
from truestep.model.objectives.alignment import is_named_as_causal
from truestep.model.objectives.base import UNNAMED, BaseObjective, Weight
from truestep.model.objectives.plain import NetworkLoss

logger = logging.getLogger("truestep")

Counts = dict[AnyRule, Weight]
"""A batch's items, by each rule that is in play."""

GUESS = Rule("guess")
"""Stands for `likeliest_rule` of each batch, until a rule has been measured."""


class Doubt(enum.IntEnum):
    """Whether a batch should be measured before its counts are used."""

    NONE = 0
    IF_COMBINED = 1
    ALWAYS = 2


class Counting(Stateful):
    """Counts the items of one objective's batches, for each of its terms.

    Args:
        said: The notices given so far. Training and evaluation share it, to give each once.

    Attributes:
        rules: The distinct rules in use. The first serves a term that was not measured.
        is_declared: Whether the rules are known, so that nothing is ever measured.
        earlier_rows: A row of a batch that left several rules open. Joined with those of a
            later batch, it may tell the rules apart where neither batch can.
        version: Rises whenever `rules` may have changed.
    """

    def __init__(
        self,
        objective: BaseObjective,
        network: nn.Module,
        loss_weight: Callable[[Any], Weight] | None,
        said: set[str],
        *,
        training: bool,
    ) -> None:
        self.objective, self._said, self._training = objective, said, training
        self._declared = declared_rules(objective, loss_weight)
        count = objective.count
        by_term = isinstance(count, dict) and bool(count) and "auto" not in count.values()
        self.is_declared = None in self._declared or by_term
        self._has_undeclared_term = False
        self._causal = isinstance(objective, NetworkLoss) and is_named_as_causal(network)
        self._identity = _identity((*objective.functions, network))
        self.earlier_rows: Any = None
        self._terms_checked, self.version = False, 0
        self.adopt(Finding())

    def adopt(self, finding: Finding) -> None:
        self.finding, measured = finding, finding.rules or {}
        self.version += 1
        by_term = {name: next(iter(rules)) for name, rules in measured.items()} | self._declared
        if finding.rules is None and not self.is_declared:
            by_term = {None: GUESS} | by_term
        self.rules: list[AnyRule] = list(dict.fromkeys(by_term.values())) or [SAMPLES]
        self._places = {name: self.rules.index(rule) for name, rule in by_term.items()}
        self._named_rules = len(self.rules)
        if self.is_declared and None not in self._declared and SAMPLES not in self.rules:
            self.rules.append(SAMPLES)  # For a term that `count` turns out to have left out.
        self._wants_rows = any(len(rules) > 1 for rules in measured.values())
        self._in_play = {*self.rules, *(rule for rules in measured.values() for rule in rules)}

    @property
    def is_late(self) -> bool:
        """Whether the loss was found to return its own count."""
        return self.finding.items_per_sample is not None

    @property
    def rules_with_terms(self) -> int:
        """How many of `rules`, from the first on, decide whether a batch has anything to count."""
        return len(self.rules) if self._has_undeclared_term else self._named_rules

    def place_of(self, term: str) -> int:
        """The place in `rules` of a term's rule."""
        if term in self._places or None in self._places or self.is_late:
            return self._places.get(term, 0)
        if self.is_declared:
            self._has_undeclared_term = True
            self._warn(
                f"count has no entry for the term {term!r}, so it is weighted as a mean over "
                "samples. Give it one, or 'auto' to have it measured."
            )
            return self.rules.index(SAMPLES)
        if term not in self.finding.waiting:
            self._warn(
                f"The term {term!r} was not there when the loss was measured, so it is weighted on "
                f"a guess, as {self.rules[0]}. Return it in every pass, if only as zero, or give "
                "it a count."
            )
        return 0

    def count(self, batch: Any, samples: int) -> Counts:
        return {
            rule: count_items(self._guess(batch) if rule is GUESS else rule, batch, samples)
            for rule in self._in_play
        }

    def _guess(self, batch: Any) -> Rule:
        refuted = self.finding.guess_refuted or self._declared
        return SAMPLES if refuted else likeliest_rule(batch, self._causal)

    def doubt(self, counts: Counts) -> Doubt:
        finding = self.finding
        if self.is_declared:
            return Doubt.NONE
        is_empty = all(isinstance(counts[rule], float) and not counts[rule] for rule in self.rules)
        if (is_empty and not finding.zero_is_empty) or any(n is MISSING for n in counts.values()):
            return Doubt.ALWAYS
        if finding.rules is None:
            return Doubt.NONE if is_empty else Doubt.IF_COMBINED
        disagreements = (finding.disagreement(name, counts) for name in finding.rules)
        if finding.waiting or any(share > finding.slack for share in disagreements):
            return Doubt.IF_COMBINED
        return (
            Doubt.IF_COMBINED if self._training and finding.has_other_size(counts) else Doubt.NONE
        )

    def measure(
        self, run: RunTrial, batch: Any, samples: int, pool: SamplePool | None, *, combined: bool
    ) -> None:
        finding, joined = copy.deepcopy(self.finding), None  # An error must leave no half of one.
        if self._training and combined and finding.has_other_size(self.count(batch, samples)):
            finding.give_up(
                "The batches differ in size, and the loss draws random numbers or is rounded to "
                "half, so what it is the mean of can't be measured closely."
            )
        if self.earlier_rows is not None:
            joined = pool_of_rows([self.earlier_rows, to_device(batch, torch.device("cpu"))])
        candidates = candidate_rules(self.objective, batch, self._guess(batch))
        inquiry = Inquiry(finding, run, batch, samples, candidates, self._declared, joined, pool)
        inquiry(combined=combined)
        self.adopt(finding)

    def keep_rows_of(self, batch: Any) -> None:
        """`batch` is one whose counts are not in doubt."""
        if self.earlier_rows is None and self._wants_rows:
            self._wants_rows = False  # One try is enough for batches that can't be split.
            with contextlib.suppress(CannotSplit):
                self.earlier_rows = to_device(
                    pool_of_rows([batch]).batch_of([0]), torch.device("cpu")
                )

    def announce(self, *, logs: bool) -> None:
        """Say once what was found, or why it is a guess."""
        finding = self.finding
        if finding.warning:
            self._warn(finding.warning)
        elif logs and (found := finding.describe()) and found not in self._said:
            self._said.add(found)
            logger.info(
                "%s: %s in a few extra passes, which hooks see. loss_weight or count would say it.",
                found,
                "measured roughly, since it varies," if finding.noisy else "measured",
            )

    def check_length(self, batch: Any) -> None:
        """Warn if the weight of a batch that came ready-made rests on a guess at its samples."""
        if SAMPLES in self._declared.values() and not has_clear_length(batch):
            self._warn(
                "Batches are weighted by their samples, but their parts differ in length, so that "
                "number is a guess. Let a DataLoader make the batches, or pass count=f(batch)."
            )

    def _warn(self, text: str) -> None:
        if "warning" not in self._said:
            self._said.add("warning")
            warnings.warn(text, stacklevel=2)

    def check_terms(self, names: Collection[str]) -> None:
        """Refuse a `count` that names a term which the first pass does not have."""
        if self._terms_checked or not isinstance(count := self.objective.count, dict):
            return
        for name in count:
            if name not in names:
                terms = ", ".join(repr(term) for term in names if term != UNNAMED) or "none"
                raise InputError(
                    f"count names {name!r}, which is no term of the loss. Its named terms are: "
                    f"{terms}.{did_you_mean(str(name), names, most=1)}"
                )
        self._terms_checked = True

    def shared_state(self) -> dict[str, Any]:
        if self.is_declared:
            return {}
        return {"counting": {"of": self._identity, "finding": self.finding.state_dict()}}

    def restore(self, saved: SavedState) -> None:
        state = saved.entries.get("counting")
        applies = state and state["of"] == self._identity and not self.is_declared
        self.earlier_rows = None
        self.adopt(Finding.from_state_dict(state["finding"]) if state and applies else Finding())


def _identity(functions: tuple[Any, ...]) -> str:
    """Changes when the code of the loss is edited, after which it is measured afresh."""
    digest = hashlib.blake2b(digest_size=8)
    for function in functions:
        # Of a partial or a module, the options that decide a count are part of it too.
        values = list(getattr(function, "keywords", {}).values())
        values += [getattr(function, name, None) for name in ("reduction", "ignore_index")]
        function = inspect.unwrap(getattr(type(function), "forward", function))
        if code := getattr(function, "__code__", None):
            digest.update(code.co_code + repr(code.co_names).encode())
            values += code.co_consts
        digest.update(repr([v for v in values if isinstance(v, str | int)]).encode())
    return digest.hexdigest()
