"""A loss as a sum of parts, each a reduction of the batch that is multiplied by some factors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

Weight = float | Tensor
"""A float, unless it was counted on a GPU, where reading it would make the host wait."""

OPAQUE, CONSTANT = "opaque", "constant"
"""The `source` of a scalar that no known reduction made, and that of a plain number."""


class Factor(NamedTuple):
    """A scalar that a part is multiplied or divided by.

    Attributes:
        count: What it says as a count. That is its value, or 0 where it was clamped up from 0.
        is_reduced: Whether it is a sum or a mean that has no gradient, such as that of a mask.
    """

    value: Any
    divides: bool
    count: Any
    is_reduced: bool = False


class Part(NamedTuple):
    """`base` times or over each of `factors`.

    Attributes:
        source: The name of the function that reduced the batch to `base`.
        size: What that function divided by. None for one that only adds up.
        shape: That of the tensor which it reduced, where `size` is its number of elements.
        site: Where the user's code called that function.
        guard: The site of the last check, such as `if mask.any():`, that found items before that.
        empty_checks: The sites of all the pass's checks that found none.
    """

    source: str
    base: Any
    size: Any = None
    shape: tuple[int, ...] = ()
    factors: tuple[Factor, ...] = ()
    site: int = 0
    guard: int = 0
    empty_checks: tuple[int, ...] = ()

    def times(self, factor: Factor) -> "Part":
        return Part(*self[:4], (*self.factors, factor), *self[5:])

    def value(self, without: Sequence[int] = (), base: Any = None) -> Any:
        """`without` has the places of factors that are left out."""
        value = self.base if base is None else base
        for place, factor in enumerate(self.factors):
            if place not in without:
                value = value / factor.value if factor.divides else value * factor.value
        return value


def without_zero_divisors(parts: Sequence[Part]) -> Any:
    """The sum of the parts, with 1 for each divisor of 0, so that the gradient is finite."""

    def safe(factor: Factor) -> Factor:
        if not (factor.divides and isinstance(factor.value, Tensor)):
            return factor
        return factor._replace(value=factor.value.where(factor.value != 0, 1))

    return sum(part._replace(factors=tuple(map(safe, part.factors))).value() for part in parts)


def as_one_part(parts: Sequence[Part], term: Tensor) -> Part:
    """A term as a whole. If its last operation scaled all its parts, that factor is kept apart."""
    if len(parts) == 1:
        return parts[0]
    last = parts[0].factors[-1:]
    if not last or any(not p.factors or p.factors[-1].value is not last[0].value for p in parts):
        return Part(OPAQUE, term)
    return Part(OPAQUE, sum(p.value([len(p.factors) - 1]) for p in parts), factors=last)
