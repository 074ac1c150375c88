"""Records, for each tensor of a forward pass, which means and sums it was computed from.

The record of one tensor is a `Note`. A "part" is one mean or sum, times its scalar factors.
"""

import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from truestep._support import private
from truestep.counting.parts import CONSTANT, OPAQUE, Factor, Part

on_scalar: ContextVar[Callable[[], None]] = ContextVar("on_scalar", default=lambda: None)
"""A function that is called whenever eager code gets a note for a floating-point scalar."""

_NEGATION = Factor(-1, False, -1)


class Note(NamedTuple):
    """How one tensor was computed from means and sums. With no field set, nothing is known.

    Attributes:
        parts: The scaled means and sums that add up to a scalar. A tensor of zeros has an empty
            list.
        elements: A note for each element of a vector of scalars, such as a stack of losses.
        element_of: The vector and the index, for a scalar that is a view into such a vector.
        was_nonzero: For the result of a clamp, as in `count.clamp(min=1)`, whether its input was
            other than 0.
        divisors: The scalars that a whole tensor was divided by, as in `error / mask.sum()`.
    """

    parts: list[Part] | None = None
    elements: list["Note"] | None = None
    element_of: tuple[Tensor, int] | None = None
    was_nonzero: Tensor | None = None
    divisors: tuple[Factor, ...] = ()


class Notes:
    """A table of how each tensor of a pass was computed from means and sums, as a `Note` for each.

    Attributes:
        last_check_was_empty: Whether the user's latest check, such as `count > 0`, found no items.
    """

    def __init__(self) -> None:
        self.with_gradients, self.last_check_was_empty = torch.is_grad_enabled(), False
        self._by_id: dict[int, tuple[weakref.ref[Tensor], int, Note]] = {}
        self._compiled: list[tuple[Tensor, Note]] = []  # The compiler can't trace `id`.

    def set(self, tensor: Tensor, note: Note) -> None:
        if torch.compiler.is_compiling():
            self._compiled.append((tensor, note))
            return
        self._by_id[id(tensor)] = weakref.ref(tensor), _version(tensor), note
        if tensor.is_floating_point() and not tensor.ndim:
            on_scalar.get()()

    def find(self, value: Any) -> Note | None:
        """Return the tensor's record, or None if it has none or has been written to since."""
        if not isinstance(value, Tensor):
            return None
        for tensor, note in reversed(self._compiled):
            if tensor is value:
                return note
        if torch.compiler.is_compiling() or id(value) not in self._by_id:
            return None
        reference, version, note = self._by_id[id(value)]
        return note if reference() is value and _version(value) == version else None

    def of(self, value: Any) -> Note:
        note = self.find(value)
        return Note() if note is None else note

    def is_reduced(self, value: Any) -> bool:
        """Return whether the value is a scalar that includes a known sum, mean or loss function."""
        return any(part.source not in (OPAQUE, CONSTANT) for part in self.of(value).parts or ())

    def parts(self, scalar: Any) -> list[Part]:
        """Return the summands of a number or scalar tensor. One of unknown origin has just one."""
        if not isinstance(scalar, Tensor):
            return [Part(CONSTANT, scalar)] if scalar != 0 else []
        if (parts := self.of(scalar).parts) is not None:
            return parts
        is_constant = self.with_gradients and not scalar.requires_grad
        return [Part(CONSTANT if is_constant else OPAQUE, copy_of(scalar))]

    def factor(self, value: Any, *, divides: bool) -> Factor:
        if not isinstance(value, Tensor):
            is_clamped = divides and value == 1 and self.last_check_was_empty  # `max(count, 1)`
            return Factor(value, divides, 0 if is_clamped else value)
        copy, was_nonzero = copy_of(value), self.of(value).was_nonzero
        count = copy if was_nonzero is None else copy * was_nonzero
        return Factor(copy, divides, count, self.is_reduced(value) and not value.requires_grad)

    def scalars(self, value: Any, length: int) -> list[Any]:
        """Return `length` scalars: a vector's elements, or one scalar repeated, as in broadcasting.

        Each element keeps the record of the means and sums that it was computed from.
        """
        if not isinstance(value, Tensor) or (value.numel() == 1 and not self.of(value).elements):
            return [value] * length
        flat, elements = value.reshape(-1), self.of(value).elements or []
        scalars = [flat[index] for index in range(value.numel())]
        for scalar, note in zip(scalars, elements, strict=False):
            self.set(scalar, note)
        return scalars * (length // len(scalars))

    def arithmetic(self, operation: str, args: Any, kwargs: Any) -> list[Part] | None:
        """Return the summands of the result of an operation on scalars, such as "add" or "divide".

        Returns None if the result is not a weighted sum of the operands' summands.
        """
        first = args[0]
        if operation == "negate":
            return times(self.parts(first), _NEGATION)
        if operation == "where":
            return self._selected(*args) if len(args) == 3 else None
        if len(args) != 2:
            return None
        second = args[1]
        if operation == "add" and kwargs.get("alpha", 1) != 1:
            alpha = self.factor(kwargs["alpha"], divides=False)
            return self.parts(first) + times(self.parts(second), alpha)
        if any(value is not None for value in kwargs.values()):
            return None
        if operation == "add":
            return self.parts(first) + self.parts(second)
        if operation == "subtract":
            return self.parts(first) + times(self.parts(second), _NEGATION)
        if operation == "subtract from":
            return self.parts(second) + times(self.parts(first), _NEGATION)
        if operation == "divide":
            return times(self.parts(first), self.factor(second, divides=True))
        return self._product(first, second) if operation == "multiply" else None

    def _product(self, first: Any, second: Any) -> list[Part] | None:
        """Return the summands of a product: those of one operand, each scaled by the other.

        The operand that comes from no sum or mean is the factor. Returns None for two tensors of
        which both or neither come from one.
        """
        are_reduced = self.is_reduced(first), self.is_reduced(second)
        if are_reduced[1] or not isinstance(first, Tensor):
            first, second = second, first
        if isinstance(second, Tensor) and are_reduced[0] == are_reduced[1]:
            return None
        return times(self.parts(first), self.factor(second, divides=False))

    def _selected(self, condition: Tensor, chosen: Any, other: Any) -> list[Part] | None:
        """Return the summands of both branches of a `where`, with zeros for the unselected one.

        Returns None if neither branch comes from a sum or a mean.
        """
        if condition.dtype != torch.bool:  # The method `Tensor.where` takes the condition second.
            condition, chosen = chosen, condition
        if not (self.is_reduced(chosen) or self.is_reduced(other)):
            return None
        return [
            Part(part.source, torch.where(is_selected.reshape(()), part.base, 0), *part[2:])
            for branch, is_selected in ((chosen, condition), (other, ~condition))
            for part in self.parts(branch)
        ]


def times(parts: list[Part], factor: Factor) -> list[Part]:
    return [part.times(factor) for part in parts]


def copy_of(scalar: Tensor) -> Tensor:
    """Copy a scalar, in fp32 or wider, since the user's code may go on to write to it."""
    is_half = scalar.dtype in (torch.float16, torch.bfloat16)
    copy = scalar.float() if is_half else scalar.clone()
    return copy.reshape(()) if copy.ndim else copy


def _version(tensor: Tensor) -> int:
    """Return a number that changes with each write to the tensor, also through a view of it."""
    return 0 if tensor.is_inference() else private.version(tensor)
