"""A copy of the user's state at one moment, with which to undo a pass or a step."""

import functools
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from truestep._support import private
from truestep._support.interrupts import restore_uninterrupted
from truestep._support.stateful import Write
from truestep._support.tree import held_tensors_in, map_tensors, tensors_in
from truestep.state.copies import (
    BindingCopy,
    ContentsCopy,
    Copy,
    FlatCopy,
    LengthCopy,
    TensorCopy,
    by_dtype_and_device,
    copy_of,
    flat_copy,
)
from truestep.state.walker import Found, Kind, is_writable


class Snapshot:
    """Copies of the user's objects in `found`, with which to undo a pass or a step.

    `put_back` restores everything, as a retry needs. `put_back_tensors` restores only tensors, as
    after a skipped step.

    Args:
        groups: Further tensors to copy, in groups of one dtype and device.
        check: Called before anything is put back. It may `add` an earlier copy of an object that is
            not in `found`, and has changed for the first time since this snapshot was taken.
        on_loss: Called with each copy that should be put back, but holds only a checksum.
    """

    def __init__(
        self,
        found: Iterable[Found],
        groups: Iterable[list[Tensor]] = (),
        check: Callable[[], None] = lambda: None,
        on_loss: Callable[[Copy], None] = lambda copy: None,
    ) -> None:
        self._check, self._on_loss = check, on_loss
        self.copies: list[Copy] = []
        tensors = []
        for each in found:
            if each.kind is Kind.TENSOR:
                tensors.append(each.value)
            else:
                self.copies.append(copy_of(each))
        self._flat = list(
            map(FlatCopy, (*groups, *by_dtype_and_device(tensors)) if tensors else groups)
        )

    def add(self, copy: Copy) -> None:
        self.copies.append(copy)

    def put_back(self, wanted: Callable[[Copy], bool] = lambda copy: True) -> None:
        """Restore the copied tensors' values, and each other copy for which `wanted` is true."""

        def work() -> None:
            self._check()
            for copy in filter(wanted, reversed(self.copies)):
                copy.put_back() if copy.is_whole else self._on_loss(copy)
            for flat in self._flat:
                flat.put_back()

        restore_uninterrupted(work)

    def put_back_tensors(self) -> None:
        """Restore tensors' values, and undo changes to attributes and containers that hold tensors.

        Other Python state, such as a counter, mostly keeps its new value: see `_tensor_changes`.
        """
        self._check()
        self.put_back(set(self._tensor_changes()).__contains__)

    def python_changes(self) -> list[str]:
        """Return the names of what has changed since, other than by a write to a tensor."""
        others = (copy for copy in self.copies if not isinstance(copy, TensorCopy))
        return [copy.place.name for copy in others if copy.differs()]

    def _tensor_changes(self) -> list[Copy]:
        """Return the copies that must be put back along with the tensors of a skipped step.

        If a tensor has changed its shape, the other attributes of its owner are among them, since
        they may describe it. So is a flag that became True, which may mark a tensor as initialised.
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
        """Turn an assignment to a buffer, such as `self.n = self.n + 1`, into an in-place write.

        The old tensor gets the new values, and becomes the module's buffer again. A CUDA graph
        needs the buffer at one address, and a buffer must not remain a view of the batch.
        """
        self._check()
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
        """Return functions that restore the tensors if the step is skipped, as `applied` says.

        `applied` is a boolean scalar. On an accelerator, `torch.where` picks the old or the new
        values, so the host waits for the flag only if the step has changed a tensor's shape.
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
    """Return whether the copy is of a tensor, or of a changed attribute or container with one."""
    if not isinstance(copy, BindingCopy | ContentsCopy):
        return isinstance(copy, TensorCopy)
    if not copy.differs():
        return False
    values = (list(v) if isinstance(v, deque | set) else v for v in (copy.then, _now(copy)))
    return any(map(held_tensors_in, values))


def _is_alike(copy: Copy) -> bool:
    """Return whether a copied attribute still holds dense tensors of the same shapes and dtypes."""
    if not isinstance(copy, BindingCopy):
        return False
    then, now = (
        [(t.shape, t.dtype, t.device, t.layout) for t in tensors_in(value)]
        for value in (copy.then, copy.place.get())
    )
    return bool(now) and now == then and all(each[-1] == torch.strided for each in now)


def _is_activation(copy: Copy) -> bool:
    """Return whether an attribute or container holds only activations, which have changed shape.

    The next pass will overwrite those, so a skipped step need not wait for the device to undo them.
    """
    tensors = tensors_in(_now(copy))
    is_attached = bool(tensors) and all(tensor.grad_fn is not None for tensor in tensors)
    return is_attached and bool(tensors_in(copy.then)) and not _is_alike(copy)
