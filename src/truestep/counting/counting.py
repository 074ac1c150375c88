"""What each part of a batch's loss counts for: declared, known, or read from the loss."""

import logging
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from truestep._support.samples import has_clear_length
from truestep.counting import verdicts
from truestep.counting.parts import (
    CONSTANT,
    OPAQUE,
    Part,
    Weight,
    as_one_part,
    without_zero_divisors,
)
from truestep.counting.rules import CLASS_LOSSES, SAMPLES, Rule, checked_count
from truestep.counting.verdicts import MEAN, SUM, Reading, Verdict, Way, keyed, likeliest_way
from truestep.errors import InputError, did_you_mean

logger = logging.getLogger("truestep")

RETURNED, DECLARED = "returned", "declared"
"""The source of a term whose count came with it in a `truestep.Loss`, or was known ahead."""


class Counted(NamedTuple):
    """A part of one batch's loss, with its count.

    Attributes:
        key: The same for the same part in every batch: its term, source, number and kind.
        count: What it is the mean of. For a sum, the batch's samples.
        items: The same, but with a row in place of each row's elements.
    """

    key: tuple[str, str, int, str]
    part: Part
    way: Way
    count: Weight  # type: ignore[assignment]
    items: Weight

    @property
    def is_sum(self) -> bool:
        return self.way.kind == SUM

    def total(self) -> Any:
        """The sum of its items' losses. It is 0 for no items, where their mean is NaN."""
        part, way = self.part, self.way
        if way.kind != MEAN:
            return part.value() if self.is_sum else part.value() * self.count
        if isinstance(self.count, float) and self.count == 0:
            return 0.0
        if not way.by_size:
            return part.value(way.factors)
        size = self.count if not way.factors else _as_weight(part.size)
        base = part.base.where(size != 0, 0) if isinstance(size, Tensor) else part.base
        return part.value(way.factors, base * size)


class Counting:
    """Counts the items of one objective's batches, for each of its terms.

    Args:
        declared: The rules that are known ahead, by term. The one under None serves every term.
        reads: Whether the counts of other terms are read from the loss. If not, they are samples.
        said: The notices given so far. Training and evaluation share it, to give each once.

    Attributes:
        rules: The distinct rules by which batches are counted before a step.
        verdicts: By term, what the doubled batch showed. None until that has been tried.
        are_independent: Whether it showed the loss to be a mean or a sum over separate samples.
        items_per_sample: Of the loss's first part in that batch, or None if some part is a sum.
    """

    def __init__(self, declared: Mapping[str | None, Rule], *, reads: bool, said: set[str]) -> None:
        self.reads, self._declared, self._said = reads, declared, said
        self.rules = list(dict.fromkeys([*([SAMPLES] if reads else []), *declared.values()]))
        self.rules_with_terms = len(self.rules)
        """How many of `rules`, from the first on, decide whether a batch has anything to count."""
        if None not in declared and SAMPLES not in self.rules:
            self.rules.append(SAMPLES)  # For a term that `count` turns out to have left out.
        self._places = {name: self.rules.index(rule) for name, rule in declared.items()}
        self.verdicts: dict[str, Verdict] | None = None
        self.are_independent: bool | None = None
        self.has_tried_independence = self.writes_to_batch = self._has_checked_terms = False
        self.items_per_sample: float | None = None

    def count(self, batch: Any, samples: int) -> list[Weight]:
        """By each of `rules`."""
        return [rule.count(batch, samples) for rule in self.rules]

    def place_of(self, term: str) -> int:
        """The place in `rules` of a declared term's rule."""
        if (place := self._places.get(term, self._places.get(None))) is not None:
            return place
        self.rules_with_terms = len(self.rules)
        self.warn(
            f"count has no entry for the term {term!r}, so it is weighted as a mean over "
            "samples. Give it one, or 'auto' to have it read from the loss."
        )
        return self.rules.index(SAMPLES)

    def counted(self, result: Any, counts: Sequence[Weight], samples: int) -> list[Counted]:
        """The parts of a pass's terms. `counts` are the batch's, by each of `rules`."""
        self.check_terms(result)
        counted = []
        for name, term in result.terms.items():
            if result.late_count is not None:
                count = checked_count("truestep.Loss", result.late_count)
                if isinstance(count, Tensor):  # It can't be checked here, so the step is skipped.
                    count = torch.where(count >= 0, count, torch.nan)
                    term = without_zero_divisors(result.parts[name]) if result.parts else term
                counted.append(_given(name, RETURNED, term, MEAN, count))
            elif self._is_read(name, result):
                counted += self._read(name, term, result.parts[name], float(samples))
            else:
                place = self.place_of(name)
                kind = SUM if self.rules[place].summed else MEAN
                counted.append(_given(name, DECLARED, term, kind, counts[place]))
        return counted

    def _read(
        self, name: str, term: Tensor, parts: Sequence[Part], samples: float
    ) -> list[Counted]:
        ways, is_whole = (self.verdicts or {}).get(name, Verdict({}))
        parts, counted = [as_one_part(parts, term)] if is_whole else parts, []
        for key, part in keyed(parts).items():
            way = ways.get(key)
            if (
                way is None
                or way.length != len(part.factors)
                or way.by_size > (part.size is not None)
            ):
                way = likeliest_way(part, parts)
            count = items = _count_of(part, way) if way.kind == MEAN else samples
            if way.by_size and len(part.shape) > 1 and part.size:
                items = count * (part.shape[0] / part.size)
            counted.append(Counted((name, *key, way.kind), part, way, count, items))
        return counted

    def needs_doubling(self, single: Any, samples: int) -> bool:
        """Not for a cross-entropy over tokens or pixels that is a term by itself.

        That can only be what it seems, and its scores may be too large to double. One that has a
        kernel of its own, as `CausalLM`'s does, shows as a scalar over a whole number.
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

    def _is_read(self, name: str, result: Any) -> bool:
        return self.reads and name not in self._places and result.late_count is None

    def judge(self, single: Any, doubled: Any, samples: int, tolerance: float) -> bool | None:
        """Take on what the passes of a batch and of its double show. Either may be None.

        Returns whether the samples are independent, if that shows.
        """
        self.verdicts, are_independent, self._first = {}, None, []
        if single is not None and doubled is not None:
            self.verdicts, are_independent = verdicts.judge(
                _reading(single), _reading(doubled), tolerance
            )
        elif single is not None and self.needs_doubling(single, samples):
            self._judge_alone(single)
        if single is not None and self.reads:
            self._first = self.counted(single, [float(samples)] * len(self.rules), samples)
            first, has_sum = first_part(self._first), any(part.is_sum for part in self._first)
            is_late = first.way.kind == MEAN and not has_sum
            self.items_per_sample = float(first.count) / samples if is_late else None
        return are_independent

    def _judge_alone(self, single: Any) -> None:
        for name, parts in single.parts.items():
            kinds = {likeliest_way(part, parts).kind for part in parts}
            if self._is_read(name, single) and (kinds != {MEAN} or len(parts) > 1):
                if kinds != {SUM}:
                    self.verdicts[name] = Verdict({}, is_whole=True)  # type: ignore[index]
                self.warn(
                    "The batch can't be doubled to show what the loss is the mean of, so batches "
                    f"are {'added up' if kinds == {SUM} else 'weighted by their samples'}. To say "
                    "it, pass loss_weight=f(batch), or the count of a truestep.Objective."
                )

    def warn_of_coupling(self) -> None:
        self.warn(
            "The loss of a batch changes when its samples are repeated, so a part of it is no mean "
            "or sum over them. That part is taken for each batch alone, as in a plain loop. If it "
            "compares samples with each other, a truestep.WholeStep gives the whole step's loss. "
            "loss_weight, or the count of a truestep.Objective, says that it is meant so."
        )

    def share_findings(self, share: Callable[[Any], Any]) -> None:
        """Take on one rank's, since rounding might lead another to a different verdict."""
        findings = self.verdicts, self.are_independent, self.items_per_sample
        self.verdicts, self.are_independent, self.items_per_sample = share(findings)

    def announce(self) -> None:
        """Say once what the trial has read."""
        kinds: dict[str, dict[str, None]] = {}
        for name, source, _, kind in (each.key for each in self._first):
            if source not in (RETURNED, DECLARED, CONSTANT):
                called = "" if source in (OPAQUE, "mean", "sum") else f" ({source})"
                kind = f"a part that is {kind}" if kind == verdicts.SAMPLES else kind
                kinds.setdefault(name, {})[kind + called] = None
        self._first = []
        text = "; ".join(f"{name} is {' plus '.join(own)}" for name, own in list(kinds.items())[:8])
        if text and text not in self._said:
            self._said.add(text)
            logger.info("Counts are read from the loss: %s. That took a trial pass or two.", text)

    def check_length(self, batch: Any) -> None:
        """Warn if the weight of a batch that came ready-made rests on a guess at its samples."""
        if SAMPLES in self._declared.values() and not has_clear_length(batch):
            self.warn(
                "Batches are weighted by their samples, but their parts differ in length, so that "
                "number is a guess. Let a DataLoader make the batches, or pass count=f(batch)."
            )

    def warn(self, text: str) -> None:
        if "warning" not in self._said:
            self._said.add("warning")
            warnings.warn(text, stacklevel=2)

    def check_terms(self, result: Any) -> None:
        """Refuse a count that is given twice, or for a term which the first pass does not have."""
        if result.late_count is not None and self._declared:
            raise InputError(
                "A truestep.Loss has its own count, which contradicts the count, loss_weight or "
                "reduction that was given. Leave one of them out."
            )
        if not self._has_checked_terms:
            require_terms(self._declared.keys() - {None}, result.terms)
            self._has_checked_terms = True


def first_part(counted: Sequence[Counted]) -> Counted:
    """The one whose items are the step's."""
    return next((each for each in counted if each.part.source != CONSTANT), counted[0])


def _reading(result: Any) -> Reading:
    if result.late_count is None:
        return {name: (term, result.parts[name]) for name, term in result.terms.items()}
    return {
        k: (term, [Part(RETURNED, term, result.late_count)]) for k, term in result.terms.items()
    }


def require_terms(wanted: Collection[Any], names: Collection[str]) -> None:
    for name in sorted(set(wanted) - set(names), key=str):
        terms = ", ".join(repr(term) for term in names if term != "loss") or "none"
        raise InputError(
            f"count names {name!r}, which is no term of the loss. Its named terms are: "
            f"{terms}.{did_you_mean(str(name), names, most=1)}"
        )


def _given(name: str, source: str, term: Tensor, kind: str, count: Weight) -> Counted:
    way = Way(kind, by_size=kind == MEAN)
    return Counted((name, source, 0, kind), Part(source, term, count), way, count, count)


def _count_of(part: Part, way: Way) -> Weight:
    count = _as_weight(part.size) if way.by_size else 1.0
    for factor in (part.factors[place] for place in way.factors):
        value = _as_weight(factor.count)
        count = count * value if factor.divides else count / value if _is_usable(value) else 0.0
    return count


def _is_usable(multiplier: Weight) -> bool:
    return isinstance(multiplier, Tensor) or multiplier != 0


def _as_weight(value: Any) -> Weight:
    if isinstance(value, Tensor):
        return float(value.tolist()) if value.is_cpu else value.detach()  # type: ignore[arg-type]
    return float(value)
