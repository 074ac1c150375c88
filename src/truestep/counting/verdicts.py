"""How each part of a loss is weighed, as a batch and the same batch doubled show it.

A mean stays and its divisor doubles. A sum doubles. Anything else is weighed by samples.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from truestep.counting.parts import CONSTANT, OPAQUE, Factor, Part, as_one_part

MEAN, SUM, SAMPLES = "a mean", "a sum", "weighed by samples"

Key = tuple[str, int]
"""A part's source, and its site plus its number among the term's parts of that source and site."""

Reading = Mapping[str, tuple[Tensor, Sequence[Part]]]
"""By name, each term of a pass with its parts."""


class Way(NamedTuple):
    """How one part is weighed.

    Attributes:
        by_size, factors: Whether a mean's count includes the part's `size`, and which factors.
        length: How many factors the part had when this was found.
    """

    kind: str
    by_size: bool = False
    factors: tuple[int, ...] = ()
    length: int = 0


class Verdict(NamedTuple):
    """The ways of a term's parts. With `is_whole`, the term is one part."""

    ways: Mapping[Key, Way]
    is_whole: bool = False


def keyed(parts: Sequence[Part]) -> dict[Key, Part]:
    numbers: Counter[Key] = Counter()
    table = {}
    for part in parts:
        table[part.source, part.site + numbers[part.source, part.site]] = part
        numbers[part.source, part.site] += 1
    return table


def likeliest_way(part: Part, parts: Sequence[Part]) -> Way:
    """For a part that no doubled batch has shown. `parts` are those of its term."""
    divisors, length = _divisors(part, only_reduced=part.size is not None), len(part.factors)
    if part.source != CONSTANT and (part.size is not None or divisors):
        return Way(MEAN, part.size is not None, divisors, length)
    are_sums = all(p.size is None and not any(f.divides for f in p.factors) for p in parts)
    return Way(
        SUM if are_sums and part.source not in (OPAQUE, CONSTANT) else SAMPLES, length=length
    )


def _divisors(part: Part, *, only_reduced: bool) -> tuple[int, ...]:
    """The places of the factors that may be counts."""

    def is_count(factor: Factor) -> bool:
        if not isinstance(factor.value, Tensor):
            return factor.count == 0
        return factor.is_reduced if only_reduced else not factor.value.requires_grad

    return tuple(i for i, factor in enumerate(part.factors) if factor.divides and is_count(factor))


def judge(
    single: Reading, doubled: Reading, tolerance: float
) -> tuple[dict[str, Verdict], bool | None]:
    """Each term's verdict, and whether the samples are independent. None if that does not show.

    `tolerance` is the share by which rounding may change a value.
    """
    verdicts, ratios = {}, []
    for name in (name for name in single if name in doubled):
        first, second = keyed(single[name][1]), keyed(doubled[name][1])
        if is_whole := _outline(first) != _outline(second):  # As with a loop over the samples.
            first, second = (
                keyed([as_one_part(r[name][1], r[name][0])]) for r in (single, doubled)
            )
        ways = {}
        for (key, part), twice in zip(first.items(), second.values(), strict=True):
            ways[key] = way = _way_of(part, twice, list(first.values()))
            if part.source != CONSTANT:
                expected = _number(part.value()) * (2 if way.kind == SUM else 1)
                ratios.append((way.kind, expected, _number(twice.value())))
        # Compiled code has no sites, so there the parts go by their order.
        in_order = keyed([part._replace(site=0) for part in first.values()])
        verdicts[name] = Verdict(dict(zip(in_order, ways.values(), strict=True)) | ways, is_whole)
    known = [(kind, a, b) for kind, a, b in ratios if math.isfinite(a) or math.isfinite(b)]
    if not all(math.isclose(a, b, rel_tol=tolerance, abs_tol=1e-9) for _, a, b in known):
        return verdicts, False
    return verdicts, True if known and all(kind != SAMPLES for kind, _, _ in known) else None


def _outline(parts: Mapping[Key, Part]) -> list[Any]:
    return [(key, [factor.divides for factor in part.factors]) for key, part in parts.items()]


def _way_of(part: Part, twice: Part, parts: Sequence[Part]) -> Way:
    likeliest, length = likeliest_way(part, parts), len(part.factors)
    if len(twice.factors) != length or (part.size is None) != (twice.size is None):
        return Way(SAMPLES, length=length)
    counts = [part.size, *(part.factors[i].count for i in likeliest.factors)]
    is_empty = any(n is not None and _number(n) == 0 for n in counts)
    if part.source == CONSTANT or is_empty or (likeliest.factors and _number(part.base) == 0):
        return likeliest

    of_size = 1.0 if part.size is None else _ratio(part.size, twice.size)
    of_factors = {}
    for place, (factor, other) in enumerate(zip(part.factors, twice.factors, strict=True)):
        ratio = _ratio(factor.value, other.value)
        if not math.isclose(ratio, 1, rel_tol=1e-2):
            if getattr(factor.value, "requires_grad", False):  # As the denominator of Dice is.
                return Way(SAMPLES, length=length)
            of_factors[place] = ratio if factor.divides else _ratio(ratio, 1)
    growth = math.prod(of_factors.values())
    # The bounds are wide, since a mask that is drawn at random does not double exactly.
    if 1.05 < of_size * growth < 3.5:
        factors = {*of_factors, *_divisors(part, only_reduced=True)}
        return Way(MEAN, of_size != 1, tuple(sorted(factors)), length)

    if _number(part.base) and math.isfinite(_number(part.base)):
        ratio = _ratio(part.base, twice.base) * _ratio(growth, 1)
    else:
        ratio = _ratio(math.prod(part.shape), math.prod(twice.shape))
    margin = 1.2 if part.source == OPAQUE else math.sqrt(2)
    return Way(SUM if 2 / margin < ratio < 2 * margin else SAMPLES, length=length)


def _number(value: Any) -> float:
    return float(value.detach() if isinstance(value, Tensor) else value)


def _ratio(first: Any, second: Any) -> float:
    """`second / first`."""
    first, second = _number(first), _number(second)
    return 1.0 if first == second else second / first if first else math.inf
