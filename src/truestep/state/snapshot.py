"""The user's state at one moment, which can be put back in whole or in its tensors."""

import functools
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from truestep._support import private
from truestep._support.interrupts import restore_uninterrupted
from truestep._support.stateful import Write
from truestep._support.tree import map_held_tensors, map_tensors, tensors_in
from truestep.state.copies import (
    BindingCopy,
    ContentsCopy,
    Copy,
    FlatCopy,
    LengthCopy,
    TensorCopy,
    by_kind,
    copy_of,
    flat_copy,
)
from truestep.state.walker import Found, Kind, is_writable


class Snapshot:
    """Copies of found things.

    Args:
        groups: More tensors to copy, in groups of one dtype and device.
        look: Called before anything is put back. It may `add` what has changed for the first time.
        lose: Called with each copy that was needed, and can't be put back.
    """

    def __init__(
        self,
        found: Iterable[Found],
        groups: Iterable[list[Tensor]] = (),
        look: Callable[[], None] = lambda: None,
        lose: Callable[[Copy], None] = lambda copy: None,
    ) -> None:
        self._look, self._lose = look, lose
        self.copies: list[Copy] = []
        tensors = []
        for each in found:
            if each.kind is Kind.TENSOR:
                tensors.append(each.value)
            else:
                self.copies.append(copy_of(each))
        self._flat = list(map(FlatCopy, (*groups, *by_kind(tensors)) if tensors else groups))

    def add(self, copy: Copy) -> None:
        self.copies.append(copy)

    def put_back(self, wanted: Callable[[Copy], bool] = lambda copy: True) -> None:
        """Everything, or the tensors and the `wanted` copies."""

        def work() -> None:
            self._look()
            for copy in filter(wanted, reversed(self.copies)):
                copy.put_back() if copy.is_whole else self._lose(copy)
            for flat in self._flat:
                flat.put_back()

        restore_uninterrupted(work)

    def put_back_tensors(self) -> None:
        """The values of tensors, and which tensors each place and container holds."""
        self._look()
        self.put_back(set(self._tensor_changes()).__contains__)

    def _tensor_changes(self) -> list[Copy]:
        """With a tensor of a new shape go the attributes beside it, which may describe it.

        So does a flag that the step has set, which may say that some tensor has been initialised.
        """
        changed = [c for c in self.copies if not isinstance(c, LengthCopy) and _holds_tensors(c)]
        bindings = [c for c in self.copies if isinstance(c, BindingCopy) and c.differs()]
        reshaped = {id(c.place.owner) for c in bindings if c in changed and not _is_alike(c)}
        return changed + [
            copy
            for copy in bindings
            if id(copy.place.owner) in reshaped or (copy.then is False and copy.place.get() is True)
        ]

    def keep_buffers_in_place(self) -> None:
        """After `self.mean = 0.9 * self.mean + x`, give the new values to the buffer of before.

        A CUDA graph needs one address for it, and no buffer stays a view of the batch.
        """
        self._look()
        moved = [
            copy
            for copy in self.copies
            if isinstance(copy, BindingCopy)
            and copy.place.is_buffer
            and copy.differs()
            and _is_alike(copy)
            and is_writable(copy.then)
            and not any(copy.then is other for other in copy.place.holder.values())
        ]
        for copy, values in [(copy, copy.place.get().detach().clone()) for copy in moved]:
            if not any(copy.then is tensor for flat in self._flat for tensor in flat.tensors):
                self._flat.append(FlatCopy([copy.then]))
            copy.then.detach().copy_(values)
            copy.place.set(copy.then)

    def undo_unless(self, applied: Tensor) -> list[Write]:
        """The writes that put the tensors back if `applied` is false.

        On an accelerator the host reads that flag only in a step that has changed a shape.
        """
        if applied.is_cpu:
            return [] if applied.tolist() else [self.put_back_tensors]
        changes = [copy for copy in self._tensor_changes() if not _is_activation(copy)]
        if not all(map(_is_alike, changes)) or any(flat.is_reshaped for flat in self._flat):
            return [] if applied else [self.put_back_tensors]

        def chosen(now: Tensor, then: Tensor) -> Tensor:
            return torch.where(applied.to(now.device), now, then)

        writes: list[Write] = []
        for flat in self._flat:
            values = private.unflatten_dense_tensors(
                chosen(flat_copy(flat.tensors), flat.then), flat.tensors
            )
            writes.append(functools.partial(private.foreach_copy_, flat.tensors, values))
        for copy in changes:
            before = iter(tensors_in(copy.then))
            value = map_tensors(lambda now: chosen(now, next(before)), copy.place.get())  # noqa: B023
            writes.append(functools.partial(copy.place.set, value))
        return writes


def _now(copy: Copy) -> Any:
    return copy.place.get() if isinstance(copy, BindingCopy) else copy.value


def _holds_tensors(copy: Copy) -> bool:
    """Whether it differs, and does so in tensors."""
    if not isinstance(copy, BindingCopy | ContentsCopy):
        return isinstance(copy, TensorCopy)
    if not copy.differs():
        return False
    found: list[Tensor] = []
    for value in (copy.then, _now(copy)):
        value = list(value) if isinstance(value, deque | set) else value
        map_held_tensors(lambda tensor: found.append(tensor) or tensor, value)  # type: ignore[func-returns-value]
    return bool(found)


def _is_alike(copy: Copy) -> bool:
    """Whether a place has been given tensors of the shapes and dtypes that it had."""
    if not isinstance(copy, BindingCopy):
        return False
    then, now = (
        [(t.shape, t.dtype, t.device, t.layout) for t in tensors_in(value)]
        for value in (copy.then, copy.place.get())
    )
    return bool(now) and now == then and all(each[-1] == torch.strided for each in now)


def _is_activation(copy: Copy) -> bool:
    """Whether a place keeps a result of the latest pass, whose shape follows the batch's."""
    tensors = tensors_in(_now(copy))
    is_attached = bool(tensors) and all(tensor.grad_fn is not None for tensor in tensors)
    return is_attached and bool(tensors_in(copy.then)) and not _is_alike(copy)
