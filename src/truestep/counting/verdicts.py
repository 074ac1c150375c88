"""Tells the means in a loss from its sums, by comparing a batch with the same batch doubled.

Each summand ("part") of the loss is judged separately. A mean keeps its value while its divisor
doubles. A sum doubles. A part that does neither is weighed by the batch's samples, as a plain loop
would weigh it.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from truestep.counting.parts import CONSTANT, OPAQUE, Factor, Part, merged

MEAN, SUM, SAMPLES = "a mean", "a sum", "weighed by samples"
"""The kinds of part, in the words that the log uses."""

WHOLE_TERM = (OPAQUE, -1)
"""The key in `Verdict.to_merge` which asks that all parts of the term be added up into one."""

PartId = tuple[str, tuple[int, ...]]
"""The `source` and the `position` of a `PartKey`, which tell the parts of one term apart."""


class Weighting(NamedTuple):
    """How one summand ("part") of the loss is combined over the batches of a step.

    Attributes:
        kind: `MEAN` to weigh each batch by the part's count, `SUM` to add the batches up, or
            `SAMPLES` to weigh each by its samples.
        by_size: Whether a mean's count includes the number that its reduction divided by.
        factors: The indices of the part's factors that belong to a mean's count.
        length: How many factors the part had when this was decided.
    """

    kind: str
    by_size: bool = False
    factors: tuple[int, ...] = ()
    length: int = 0


class Verdict(NamedTuple):
    """How to weigh each summand ("part") of one loss term, as a pass on a doubled batch showed.

    Attributes:
        to_merge: The reducing function and call site of each loop over samples or classes, whose
            parts are added up into one. The value is the number of last factors that they share.
        checked_loops: The call sites in loops that skip an iteration when a check such as `if
            mask.any():` finds no items. Their parts are told apart by iteration, not by order.
    """

    weightings: Mapping[PartId, Weighting] = {}
    to_merge: Mapping[tuple[str, int], int] = {}
    checked_loops: frozenset[int] = frozenset()

    def identify(self, parts: Sequence[Part]) -> dict[PartId, Part]:
        """Return a term's summands by ids that are the same in every batch.

        The summands from a loop that is listed in `to_merge` are added up into one.
        """
        groups: dict[PartId, list[Part]] = {}
        earlier: Counter[tuple[str, int, int]] = Counter()
        for part in parts:
            source, site = WHOLE_TERM if WHOLE_TERM in self.to_merge else (part.source, part.site)
            position: tuple[int, ...] = (site,)
            if (source, site) not in self.to_merge:
                turn = part.guard if site in self.checked_loops else 0
                position = (site, turn, earlier[source, site, turn])
                earlier[source, site, turn] += 1
            groups.setdefault((source, position), []).append(part)
        return {
            (source, position): group[0]
            if len(position) > 1
            else merged(group, self.to_merge[source, position[0]])
            for (source, position), group in groups.items()
        }

    def guess(self, part: Part, parts: Iterable[Part]) -> Weighting:
        """Choose the weighting of a summand that the doubled batch did not have, from its form.

        One that looks like a sum is weighed by samples if the term had no sum in that batch.
        """
        likeliest = likeliest_weighting(part, parts)
        kinds = {weighting.kind for weighting in self.weightings.values()}
        is_unlike_trial = likeliest.kind == SUM and kinds and SUM not in kinds
        return likeliest._replace(kind=SAMPLES) if is_unlike_trial else likeliest


def likeliest_weighting(part: Part, parts: Iterable[Part]) -> Weighting:
    """Guess from its form alone how one of a term's summands `parts` is combined over batches.

    It is a mean if it was divided by a count, and a sum if nothing in the term was divided.
    Otherwise it is weighed by the batch's samples.
    """
    divisors, length = _divisors(part, only_reduced=part.size is not None), len(part.factors)
    if part.source != CONSTANT and (part.size is not None or divisors):
        return Weighting(MEAN, part.size is not None, divisors, length)
    are_sums = all(p.size is None and not any(f.divides for f in p.factors) for p in parts)
    is_sum = are_sums and part.source not in (OPAQUE, CONSTANT)
    return Weighting(SUM if is_sum else SAMPLES, length=length)


def _divisors(part: Part, *, only_reduced: bool) -> tuple[int, ...]:
    """Return the indices of a summand's factors that divide it and look like counts of items.

    That is a tensor without a gradient, which with `only_reduced` must come from a sum or a mean,
    or a Python number that was clamped up from 0, as in `max(count, 1)`.
    """

    def is_count(factor: Factor) -> bool:
        if not isinstance(factor.value, Tensor):
            return factor.count == 0
        return factor.is_reduced if only_reduced else not factor.value.requires_grad

    return tuple(i for i, factor in enumerate(part.factors) if factor.divides and is_count(factor))


def judge(
    single: Mapping[str, Sequence[Part]], doubled: Mapping[str, Sequence[Part]], tolerance: float
) -> tuple[dict[str, Verdict], bool | None]:
    """Tell means from sums, by comparing each term's summands in a batch and in that batch doubled.

    Returns each term's verdict, and whether the loss treats the samples independently, which is
    None if the values don't show it. `tolerance` is the share by which rounding may change a value.
    """
    verdicts, values = {}, []
    for name in (name for name in single if name in doubled):
        verdict = _find_loops(single[name], doubled[name])
        first, second = verdict.identify(single[name]), verdict.identify(doubled[name])
        weightings, parts = {}, list(first.values())
        for (part_id, part), twice in zip(first.items(), second.values(), strict=True):
            weightings[part_id] = weighting = _weighting_of(part, twice, parts)
            if part.source != CONSTANT:
                expected = number(part.value()) * (2 if weighting.kind == SUM else 1)
                values.append((weighting.kind, expected, number(twice.value())))
        # Compiled code has no sites, so there the parts go by their order.
        in_order = verdict.identify([part._replace(site=0) for part in single[name]])
        if len(in_order) == len(weightings):
            weightings = dict(zip(in_order, weightings.values(), strict=True)) | weightings
        verdicts[name] = verdict._replace(weightings=weightings)
    known = [(kind, a, b) for kind, a, b in values if math.isfinite(a) or math.isfinite(b)]
    if not all(math.isclose(a, b, rel_tol=tolerance, abs_tol=1e-9) for _, a, b in known):
        return verdicts, False
    return verdicts, True if known and all(kind != SAMPLES for kind, _, _ in known) else None


def _find_loops(single: Sequence[Part], doubled: Sequence[Part]) -> Verdict:
    """Return a `Verdict`, without weightings, that pairs a term's summands in the two batches.

    Summands from a loop over samples or classes differ from batch to batch, so they are to be added
    up into one. If the two batches still don't match, the whole term is treated as one summand.
    """
    once, twice = (Counter((p.source, p.site) for p in parts) for parts in (single, doubled))
    # In a loop over the classes that a batch has, one turn is for another class in the next batch.
    over_classes = {(p.source, p.site) for p in doubled if p.is_after_unique}
    to_merge = {}
    for (source, site), turns in twice.items():
        if turns == once[source, site] and (turns == 1 or (source, site) not in over_classes):
            continue
        group = [part for part in doubled if (part.source, part.site) == (source, site)]
        shared = len(merged(group, len(group[0].factors)).factors)
        to_merge[source, site] = to_merge[source, 0] = shared
    checks = {part.guard for part in single} | set(single[0].empty_checks)
    in_loops = frozenset(part.site for part in single if part.guard and part.guard + 1 in checks)
    verdict = Verdict({}, to_merge, in_loops)
    first, second = (
        [(key, [f.divides for f in part.factors]) for key, part in verdict.identify(parts).items()]
        for parts in (single, doubled)
    )
    return verdict if first == second else Verdict({}, {WHOLE_TERM: 1})


def _weighting_of(part: Part, twice: Part, parts: Sequence[Part]) -> Weighting:
    """Decide whether a summand is a mean, a sum or neither, from `twice`, its doubled-batch form.

    It is a mean if its divisors have about doubled, and a sum if its value has.
    """
    likeliest, length = likeliest_weighting(part, parts), len(part.factors)
    if len(twice.factors) != length or (part.size is None) != (twice.size is None):
        return Weighting(SAMPLES, length=length)
    counts = [part.size, *(part.factors[i].count for i in likeliest.factors)]
    is_empty = any(n is not None and number(n) == 0 for n in counts)
    if part.source == CONSTANT or is_empty or (likeliest.factors and number(part.base) == 0):
        return likeliest

    size_growth = 1.0 if part.size is None else _ratio(part.size, twice.size)
    growths = {}
    for index, (factor, other) in enumerate(zip(part.factors, twice.factors, strict=True)):
        ratio = _ratio(factor.value, other.value)
        if not math.isclose(ratio, 1, rel_tol=1e-2):
            if getattr(factor.value, "requires_grad", False):  # The denominator of Dice does.
                return Weighting(SAMPLES, length=length)
            growths[index] = ratio if factor.divides else _ratio(ratio, 1)
    growth = math.prod(growths.values())
    # The bounds are wide, since a mask that is drawn at random does not double exactly.
    if 1.05 < size_growth * growth < 3.5:
        factors = {*growths, *_divisors(part, only_reduced=True)}
        return Weighting(MEAN, size_growth != 1, tuple(sorted(factors)), length)

    if number(part.base) and math.isfinite(number(part.base)):
        ratio = _ratio(part.base, twice.base) * _ratio(growth, 1)
    else:
        ratio = _ratio(math.prod(part.shape), math.prod(twice.shape))
    margin = 1.2 if part.source == OPAQUE else math.sqrt(2)
    return Weighting(SUM if 2 / margin < ratio < 2 * margin else SAMPLES, length=length)


def number(value: Any) -> float:
    return float(value.detach() if isinstance(value, Tensor) else value)


def _ratio(first: Any, second: Any) -> float:
    """Return `second / first`, which is 1 if they are equal and infinite if only `first` is 0."""
    first, second = number(first), number(second)
    return 1.0 if first == second else second / first if first else math.inf
