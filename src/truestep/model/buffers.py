"""A network's buffers, kept from before a step so that a skip can undo what `forward` did."""

import operator
from collections import defaultdict

import torch
from torch import Tensor, nn

from truestep._support import private
from truestep._support.tensors import is_finite

LARGE = 65_536
"""Buffers with more elements than this are too large to send between ranks at every step."""


class BufferGroup:
    """Buffers of one kind, with flat copies, so that one operation serves them all."""

    def __init__(self, buffers: list[Tensor], watched: bool, large: bool) -> None:
        self.buffers, self.watched, self.large = buffers, watched, large
        sizes = [buffer.numel() for buffer in buffers]
        self.before, self.after = (buffers[0].new_empty(sum(sizes)) for _ in range(2))
        self.before_views, self.after_views = (
            [part.view(buffer.shape) for part, buffer in zip(parts, buffers, strict=True)]
            for parts in (self.before.split(sizes), self.after.split(sizes))
        )


class Buffers:
    """Copies the buffers before the passes, and restores them if the step is skipped."""

    def __init__(self, module: nn.Module) -> None:
        self._slots = [
            (private.buffer_table(m), name)
            for m in module.modules()
            for name in private.buffer_table(m)
        ]
        # A mask of -inf is a constant, not a running statistic gone wrong.
        self._masks = {
            place
            for place, buffer in enumerate(self._current())
            if buffer is not None and not is_finite(buffer)
        }
        self._group(self._current())

    def _current(self) -> list[Tensor | None]:
        return [buffers.get(name) for buffers, name in self._slots]

    def _group(self, current: list[Tensor | None]) -> None:
        self._seen = current
        self._present = [buffer for buffer in current if buffer is not None]
        self._shapes = list(map(Tensor.size, self._present))
        kinds = defaultdict(list)
        for place, buffer in enumerate(current):
            # Expanded and sparse tensors can't be written to, by the network or by us.
            if buffer is not None and buffer.layout == torch.strided and not _expanded(buffer):
                watched = buffer.is_floating_point() and place not in self._masks
                kinds[buffer.dtype, watched, buffer.numel() > LARGE].append(buffer)
        self.groups = [
            BufferGroup(buffers, watched, large) for (_, watched, large), buffers in kinds.items()
        ]

    def _same_tensors(self) -> bool:
        return all(map(operator.is_, self._current(), self._seen))

    def _same_shapes(self) -> bool:
        return list(map(Tensor.size, self._present)) == self._shapes

    def remember(self) -> None:
        """Copy the buffers as they are before the step."""
        if not self._slots:
            return
        if not (self._same_tensors() and self._same_shapes()):
            self._group(self._current())
        with torch.no_grad():
            for group in self.groups:
                private.foreach_copy_(group.before_views, group.buffers)

    def _put_back_in_place(self) -> None:
        """`self.mean = 0.9 * self.mean + ...` puts another tensor in a buffer's place.

        One of another shape is a cache that has grown, and stays.
        """
        for (buffers, name), then in zip(self._slots, self._seen, strict=True):
            now = buffers.get(name)
            if now is then or now is None or then is None:
                continue
            if now.shape == then.shape and now.dtype == then.dtype and not _expanded(then):
                buffers[name] = then.copy_(now)

    def collect(self) -> list[Tensor]:
        """Copy them as the passes left them. Returns scalars that are finite if they all are."""
        if not self._slots:
            return []
        with torch.no_grad():
            self._follow_modules()
            for group in self.groups:
                private.foreach_copy_(group.after_views, group.buffers)
        return [(group.after * 0).sum() for group in self.groups if group.watched]

    def _follow_modules(self) -> None:
        if not self._same_tensors():
            self._put_back_in_place()
        if not self._same_shapes():  # Resized in place, as quantisation observers are at first.
            self._regroup_resized()

    def _regroup_resized(self) -> None:
        before = {
            id(buffer): view
            for group in self.groups
            for buffer, view in zip(group.buffers, group.before_views, strict=True)
        }
        self._group(self._current())
        for group in self.groups:
            for buffer, view in zip(group.buffers, group.before_views, strict=True):
                old = before.get(id(buffer), buffer)
                view.copy_(old if old.shape == buffer.shape else buffer)

    def keep_if(self, applied: Tensor) -> None:
        """Write back what was collected, or else what was remembered."""
        for group in self.groups:
            torch.where(applied, group.after, group.before, out=group.after)
            private.foreach_copy_(group.buffers, group.after_views)

    @torch.no_grad()
    def restore(self, *, collected: bool = False) -> None:
        """Write back what was remembered, or what was last collected."""
        self._follow_modules()
        for group in self.groups:
            private.foreach_copy_(
                group.buffers, group.after_views if collected else group.before_views
            )


def _expanded(tensor: Tensor) -> bool:
    return any(
        step == 0 and size > 1 for step, size in zip(tensor.stride(), tensor.shape, strict=True)
    )
