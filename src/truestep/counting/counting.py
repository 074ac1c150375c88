"""Finds how many items, such as tokens, each mean in a batch's loss is taken over.

That count decides the batch's share of a step. It is declared by the user, known for the loss
function, or read from the loss as it runs. A "part" is one mean or sum that is added into the loss.
"""

import logging
import math
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from truestep._support.samples import has_clear_length
from truestep._support.traces import is_readable
from truestep.counting import verdicts
from truestep.counting.parts import CONSTANT, OPAQUE, Part, PartKey, Weight, without_zero_divisors
from truestep.counting.rules import CLASS_LOSSES, SAMPLES, Rule, checked_count
from truestep.counting.verdicts import MEAN, SUM, Verdict, Weighting, likeliest_weighting
from truestep.errors import InputError, did_you_mean

logger = logging.getLogger("truestep")

RETURNED = "returned"
"""The `source` of a term whose count came with it, in a `truestep.Loss`."""

DECLARED = "declared"
"""The `source` of a term whose count was known before the pass."""


class CountedPart(NamedTuple):
    """One summand of a batch's loss, such as a mean over tokens, with its number of items.

    Attributes:
        count: The number that the summand is a mean over. If it is no mean, the batch's samples.
        items: The count that an optimizer such as THOR is told. For a mean over a tensor's
            elements, this counts the rows instead.
    """

    key: PartKey
    part: Part
    weighting: Weighting
    count: Weight  # type: ignore[assignment]
    items: Weight

    @property
    def is_sum(self) -> bool:
        return self.key.kind == SUM

    def total(self) -> Any:
        """Return the sum of the items' losses. It is 0 for no items, where their mean is NaN."""
        part, weighting = self.part, self.weighting
        if weighting.kind != MEAN:
            return part.value() if self.is_sum else part.value() * self.count
        if isinstance(self.count, float) and self.count == 0:
            return 0.0
        if not weighting.by_size:
            return part.value(weighting.factors)
        size = self.count if not weighting.factors else _as_weight(part.size)
        base = part.base.where(size != 0, 0) if isinstance(size, Tensor) else part.base
        return part.value(weighting.factors, base * size)


class Counting:
    """Finds how many items each term of a batch's loss is the mean of, to weigh batches in a step.

    A count comes from a `Rule` before the pass, or is read from the operations that compute the
    loss. Reading relies on a trial: extra forward passes on one batch, and on that batch doubled.

    Args:
        declared: The rules that are known ahead, by term. The rule under None serves every term.
        reads: Whether the counts of other terms are read from the loss. If not, they are samples.
        said: The notices given so far. Training and evaluation share the set, to give each once.

    Attributes:
        rules: The distinct rules by which batches are counted before a step.
        rules_with_terms: How many of the first `rules` decide whether a batch has any items.
        verdicts: By term, which of its summands the trial showed to be means or sums. None before
            the trial.
        are_independent: Whether a trial showed the loss to be a mean or a sum over separate
            samples, so that a batch may be split. None if that is not known.
        items_per_sample: The count of the loss's first summand in the trial, per sample. None if
            that summand is no mean, or if the loss has a sum.
    """

    def __init__(self, declared: Mapping[str | None, Rule], *, reads: bool, said: set[str]) -> None:
        self.reads, self._declared, self._said = reads, declared, said
        self.rules = list(dict.fromkeys([*([SAMPLES] if reads else []), *declared.values()]))
        self.rules_with_terms = len(self.rules)
        if None not in declared and SAMPLES not in self.rules:
            self.rules.append(SAMPLES)  # For a term that `count` turns out to have left out.
        self._rule_indices = {name: self.rules.index(rule) for name, rule in declared.items()}
        self.verdicts: dict[str, Verdict] | None = None
        self.are_independent: bool | None = None
        self.has_tried_independence = self.writes_to_batch = self._has_checked_terms = False
        self.items_per_sample: float | None = None
        self._trial_keys: list[PartKey] = []
        self._adds_up: dict[tuple[str, int], bool] = {}

    def count(self, batch: Any, samples: int) -> list[Weight]:
        """Count a batch's items by each of `rules`."""
        return [rule.count(batch, samples) for rule in self.rules]

    def rule_index(self, term: str) -> int:
        """Return the index in `rules` of the rule that counts a term before the pass.

        A term that the user gave no rule for is counted by samples, with a warning.
        """
        if (index := self._rule_indices.get(term, self._rule_indices.get(None))) is not None:
            return index
        self.rules_with_terms = len(self.rules)
        self._warn_once(
            f"count has no entry for the term {term!r}, so it is weighted as a mean over "
            "samples. Give it one, or 'auto' to have it read from the loss."
        )
        return self.rules.index(SAMPLES)

    def counted(self, result: Any, counts: Sequence[Weight], samples: int) -> list[CountedPart]:
        """Split the loss of one pass into its summands, each with the number of items it covers.

        `result` is the `PassResult`, and `counts` is what `count` returned for its batch.
        """
        self.check_terms(result)
        counted = []
        for name, term in result.terms.items():
            if result.late_count is not None:
                count = checked_count("truestep.Loss", result.late_count)
                if isinstance(count, Tensor):  # A negative count on a GPU makes the step a skip.
                    count = torch.where(count >= 0, count, torch.nan)
                    term = without_zero_divisors(result.parts[name]) if result.parts else term
                counted.append(_whole_term(name, RETURNED, term, MEAN, count))
            elif self._is_read(name, result):
                parts = self._trusted(name, term, result.parts[name])
                counted += self._read(name, parts, float(samples))
            else:
                index = self.rule_index(name)
                kind = SUM if self.rules[index].summed else MEAN
                counted.append(_whole_term(name, DECLARED, term, kind, counts[index]))
        return counted

    def _is_read(self, name: str, result: Any) -> bool:
        return self.reads and name not in self._rule_indices and result.late_count is None

    def _trusted(self, name: str, term: Tensor, parts: Sequence[Part]) -> Sequence[Part]:
        """Return the summands `parts`, or `term` as one if they are from compiled code and wrong.

        `LossWatch` misses an assignment such as `losses[0] = 0` in compiled code, so the summands
        may not add up to the term. That is checked once for each number of summands, since it makes
        the host wait.
        """
        if all(part.site or part.source in (OPAQUE, CONSTANT) for part in parts):
            return parts
        if (outline := (name, len(parts))) not in self._adds_up:
            values = [verdicts.number(part.value()) for part in parts]
            if not math.isfinite(difference := sum(values) - verdicts.number(term)):
                return parts
            self._adds_up[outline] = abs(difference) <= 0.01 * sum(map(abs, values))
        return parts if self._adds_up[outline] else [Part(OPAQUE, term)]

    def _read(self, name: str, parts: Sequence[Part], samples: float) -> list[CountedPart]:
        verdict, counted = (self.verdicts or {}).get(name, _NO_VERDICT), []
        identified = verdict.identify(parts)
        for part_id, part in identified.items():
            weighting = verdict.weightings.get(part_id)
            if (
                weighting is None
                or weighting.length != len(part.factors)
                or (weighting.by_size and part.size is None)
            ):
                weighting = verdict.guess(part, identified.values())
                if verdict.weightings and part.source == OPAQUE and weighting.kind != MEAN:
                    self._log_once(f"A part of {name} that the trial lacked is {weighting.kind}.")
            count = items = _count_of(part, weighting) if weighting.kind == MEAN else samples
            if weighting.by_size and len(part.shape) > 1 and part.size:
                items = count * (part.shape[0] / part.size)
            key = PartKey(name, *part_id, weighting.kind)
            counted.append(CountedPart(key, part, weighting, count, items))
        return counted

    def needs_doubling(self, single: Any, samples: int) -> bool:
        """Return whether a pass on the doubled batch is needed to tell the loss's means from sums.

        `single` is the result for the batch itself. It suffices if each term is just a
        cross-entropy over tokens or pixels. That can only be a mean, and its logits may be too
        large to double. A cross-entropy from a custom kernel, such as `CausalLM`'s, is recognised
        as a scalar that is divided by an integer tensor.
        """

        def is_plain(parts: Sequence[Part]) -> bool:
            part, *others = parts
            if part.source == OPAQUE and len(part.factors) == 1:
                size, divides, *_ = part.factors[0]
                is_mean = divides and isinstance(size, Tensor) and not size.is_floating_point()
            else:
                size, is_mean = part.size, part.source in CLASS_LOSSES and not part.factors
            return is_mean and not others and (size is None or float(size) != samples)

        read = (parts for name, parts in single.parts.items() if self._is_read(name, single))
        return not all(map(is_plain, read))

    def judge(self, single: Any, doubled: Any, samples: int, tolerance: float) -> bool | None:
        """Decide which summands of the loss are means and which are sums, and set `verdicts`.

        `single` and `doubled` are the results of passes on a batch and on that batch doubled.
        Either may be None. Returns whether the loss treats the samples independently, or None if
        the results don't show that.
        """
        self.verdicts, are_independent = {}, None
        if single is not None and doubled is not None:
            self.verdicts, are_independent = verdicts.judge(
                _parts_by_term(single), _parts_by_term(doubled), tolerance
            )
        elif single is not None and self.needs_doubling(single, samples):
            self.verdicts = self._judge_without_double(single)
        if single is not None and self.reads:
            counted = self.counted(single, [float(samples)] * len(self.rules), samples)
            first, self._trial_keys = first_part(counted), [part.key for part in counted]
            is_mean = first.key.kind == MEAN and not any(part.is_sum for part in counted)
            self.items_per_sample = float(first.count) / samples if is_mean else None
        return are_independent

    def _judge_without_double(self, single: Any) -> dict[str, Verdict]:
        """Decide how to weigh each term when the batch could not be doubled to test it.

        A term that is one mean needs no entry. Any other gets a warning, and is treated as a single
        summand unless it consists of sums only.
        """
        found = {}
        for name, parts in single.parts.items():
            kinds = {likeliest_weighting(part, parts).kind for part in parts}
            if self._is_read(name, single) and (kinds != {MEAN} or len(parts) > 1):
                if kinds != {SUM}:
                    found[name] = Verdict(to_merge={verdicts.WHOLE_TERM: 1})
                self._warn_once(
                    "The batch can't be doubled to show what the loss is the mean of, so batches "
                    f"are {'added up' if kinds == {SUM} else 'weighted by their samples'}. To say "
                    "it, pass loss_weight=f(batch), or the count of a truestep.Objective."
                )
        return found

    def warn_of_coupling(self) -> None:
        self._warn_once(
            "The loss of a batch changes when its samples are repeated, so a part of it is no mean "
            "or sum over them. That part is taken for each batch alone, as in a plain loop. If it "
            "compares samples with each other, a truestep.WholeStep gives the whole step's loss. "
            "loss_weight, or the count of a truestep.Objective, says that it is meant so."
        )

    def share_findings(self, broadcast: Callable[[Any], Any]) -> None:
        """Replace this rank's conclusions about the loss by those that `broadcast` returns.

        All ranks must weigh the loss alike, and rounding might lead them to different conclusions.
        """
        findings = self.verdicts, self.are_independent, self.items_per_sample
        self.verdicts, self.are_independent, self.items_per_sample = broadcast(findings)

    def announce(self) -> None:
        """Log, once, the means and sums that each term of the loss was found to consist of."""
        kinds: dict[str, dict[str, None]] = {}
        for name, source, _, kind in self._trial_keys:
            if source not in (RETURNED, DECLARED, CONSTANT):
                called = "" if source in (OPAQUE, "mean", "sum") else f" ({source})"
                kind = f"a part that is {kind}" if kind == verdicts.SAMPLES else kind
                kinds.setdefault(name, {})[kind + called] = None
        text = "; ".join(f"{name} is {' plus '.join(of)}" for name, of in list(kinds.items())[:8])
        if text:
            self._log_once(
                f"Counts are read from the loss: {text}. Each batch is weighed by the number of "
                "items in its means. Finding that out took one or two extra forward passes."
            )

    def _log_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            logger.info("%s", text)

    def check_length(self, batch: Any) -> None:
        """Warn if batches are weighed by samples, and this batch doesn't show how many it has."""
        if SAMPLES in self._declared.values() and not has_clear_length(batch):
            self._warn_once(
                "Batches are weighted by their samples, but their parts differ in length, so that "
                "number is a guess. Let a DataLoader make the batches, or pass count=f(batch)."
            )

    def _warn_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            warnings.warn(text, stacklevel=2)

    def check_terms(self, result: Any) -> None:
        """Raise `InputError` if the declared counts don't fit the loss in a pass's `result`.

        They don't if the pass returns its own count in a `truestep.Loss`, or if one of them names a
        term that the first pass does not have.
        """
        if result.late_count is not None and self._declared:
            raise InputError(
                "A truestep.Loss has its own count, which contradicts the count, loss_weight or "
                "reduction that was given. Leave one of them out."
            )
        if not self._has_checked_terms:
            _require_terms(self._declared.keys() - {None}, result.terms)
            self._has_checked_terms = True


_NO_VERDICT = Verdict()


def first_part(counted: Sequence[CountedPart]) -> CountedPart:
    """Return the loss's first summand that is no constant. Its items are reported as the step's."""
    return next((each for each in counted if each.part.source != CONSTANT), counted[0])


def _parts_by_term(result: Any) -> Mapping[str, Sequence[Part]]:
    if result.late_count is None:
        return result.parts
    return {name: [Part(RETURNED, term, result.late_count)] for name, term in result.terms.items()}


def _require_terms(wanted: Collection[Any], names: Collection[str]) -> None:
    for name in sorted(set(wanted) - set(names), key=str):
        terms = ", ".join(repr(term) for term in names if term != "loss") or "none"
        raise InputError(
            f"count names {name!r}, which is no term of the loss. Its named terms are: "
            f"{terms}.{did_you_mean(str(name), names, most=1)}"
        )


def _whole_term(name: str, source: str, term: Tensor, kind: str, count: Weight) -> CountedPart:
    """Wrap a whole term as one summand, for a `count` that the user has declared or returned."""
    key, weighting = PartKey(name, source, (), kind), Weighting(kind, by_size=kind == MEAN)
    return CountedPart(key, Part(source, term, count), weighting, count, count)


def _count_of(part: Part, weighting: Weighting) -> Weight:
    """Return a mean's items: the product of its divisors, over any counts that multiply it."""
    count = _as_weight(part.size) if weighting.by_size else 1.0
    for factor in (part.factors[index] for index in weighting.factors):
        value = _as_weight(factor.count)
        if factor.divides:
            count = count * value
        else:
            count = count / value if isinstance(value, Tensor) or value != 0 else 0.0
    return count


def _as_weight(value: Any) -> Weight:
    if isinstance(value, Tensor):
        return float(value.tolist()) if is_readable(value) else value.detach()  # type: ignore[arg-type]
    return float(value)
