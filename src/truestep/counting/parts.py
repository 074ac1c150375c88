"""A loss as a sum of parts. Each part is one reduction of the batch, scaled by some factors.

For example, `0.5 * (error * mask).sum() / mask.sum() + kl.mean()` has two parts: a sum with the
factors 0.5 and `mask.sum()`, and a mean without factors.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

Weight = float | Tensor
"""A count or a share. One that was computed on a GPU stays a tensor, so the host need not wait."""

OPAQUE = "opaque"
"""The `source` of a scalar that none of the known reductions made, such as a square root."""

CONSTANT = "constant"
"""The `source` of a number, or of a scalar without a gradient, that is added to the loss."""


class Factor(NamedTuple):
    """A scalar that one summand of the loss is multiplied by, or divided by if `divides`.

    Attributes:
        count: The number of items that the factor stands for, should it be a count. This is its
            value, except that a count which was clamped up from 0 stands for 0 items.
        is_reduced: Whether it is a sum or a mean without a gradient, such as `mask.sum()`.
    """

    value: Any
    divides: bool
    count: Any
    is_reduced: bool = False


class Part(NamedTuple):
    """One summand of a loss: the scalar `base`, multiplied or divided by each of `factors`.

    Attributes:
        source: The name of the function that reduced the batch to `base`.
        size: The number that the function divided by, or None if it only adds up.
        shape: The shape of the tensor that it reduced, where each element counts alike.
        site: A number for the place in the user's code that called the function.
        guard: A number for the last check before that call, such as `if mask.any():`, provided
            that the check found items. Successive runs of one check have successive numbers.
        is_after_unique: Whether the pass had called `unique`, as a loop over its classes does.
        empty_checks: The numbers of all the checks in the pass that found no items.
    """

    source: str
    base: Any
    size: Any = None
    shape: tuple[int, ...] = ()
    factors: tuple[Factor, ...] = ()
    site: int = 0
    guard: int = 0
    is_after_unique: bool = False
    empty_checks: tuple[int, ...] = ()

    def times(self, factor: Factor) -> "Part":
        return Part(*self[:4], (*self.factors, factor), *self[5:])

    def value(self, without: Sequence[int] = (), base: Any = None) -> Any:
        """Return `base` times the factors, except those at the indices `without`.

        `base` defaults to this summand's own.
        """
        value = self.base if base is None else base
        for index, factor in enumerate(self.factors):
            if index not in without:
                value = value / factor.value if factor.divides else value * factor.value
        return value


class PartKey(NamedTuple):
    """An identifier of one summand of the loss that is the same in every batch and on every rank.

    Attributes:
        term: The name of the loss term that the summand belongs to.
        position: Its call site, and which call from there it is. That tells it from the term's
            other summands with the same `source`, the function that reduced the batch.
        kind: Whether the summand is a mean, a sum or neither.
    """

    term: str
    source: str
    position: tuple[int, ...]
    kind: str


def without_zero_divisors(parts: Sequence[Part]) -> Any:
    """Add up a loss's summands with each divisor of 0 replaced by 1, for a finite gradient."""

    def safe(factor: Factor) -> Factor:
        if not (factor.divides and isinstance(factor.value, Tensor)):
            return factor
        return factor._replace(value=factor.value.where(factor.value != 0, 1))

    return sum(part._replace(factors=tuple(map(safe, part.factors))).value() for part in parts)


def merged(parts: Sequence[Part], most_factors: int) -> Part:
    """Add up several summands of a loss into one, such as those from a loop over samples.

    Up to `most_factors` last factors that all of them share, such as a final division by the batch
    size, stay separate factors, so that they can still be recognised as a count.
    """
    first, shared = parts[0], 0
    while shared < min(most_factors, *(len(part.factors) for part in parts)) and all(
        part.factors[-1 - shared].value is first.factors[-1 - shared].value for part in parts
    ):
        shared += 1
    base = sum(part.value(range(len(part.factors) - shared, len(part.factors))) for part in parts)
    source = CONSTANT if all(part.source == CONSTANT for part in parts) else OPAQUE
    factors = first.factors[len(first.factors) - shared :]
    return Part(source, base, factors=factors, empty_checks=first.empty_checks)
