"""Copies of buffers, from before a step's passes and from after them."""

import functools

import torch
from torch import Tensor

from truestep._support import private
from truestep._support.write_stamps import Stamp, write_stamp


class BufferGroup:
    """Small buffers of one kind, with flat copies, so that one operation serves them all.

    Attributes:
        watched: Whether a step is skipped if they are not finite.
    """

    large = False

    def __init__(self, buffers: list[Tensor], watched: bool) -> None:
        self.buffers, self.watched = buffers, watched
        self.shapes = [buffer.shape for buffer in buffers]
        self.before = buffers[0].new_empty(sum(shape.numel() for shape in self.shapes))
        self.before_views = self._views(self.before)

    def _views(self, flat: Tensor) -> list[Tensor]:
        parts = flat.split([shape.numel() for shape in self.shapes])
        return list(map(Tensor.view, parts, self.shapes))

    @functools.cached_property
    def after(self) -> Tensor:
        return torch.empty_like(self.before)

    @functools.cached_property
    def after_views(self) -> list[Tensor]:
        return self._views(self.after)

    def remember(self) -> None:
        private.foreach_copy_(self.before_views, self.buffers)

    def may_have_moved(self) -> bool:
        """Whether they may differ from what was remembered."""
        return True


class LargeBuffer(BufferGroup):
    """One large buffer, which costs a step nothing unless something writes to it."""

    large = True
    _stamp: Stamp | None = None
    _hides_writes: bool | None = None

    def remember(self) -> None:
        if (stamp := write_stamp(self.buffers[0])) != self._stamp or self._hides_writes:
            super().remember()
            self._stamp = stamp

    def may_have_moved(self) -> bool:
        if (stamp := write_stamp(self.buffers[0])) != self._stamp:
            return True
        if not stamp.mark and self._hides_writes is None:
            # Only its version is known. One step shows whether the passes write past that.
            buffer = self.buffers[0]
            self._hides_writes = not (buffer.is_meta or buffer.equal(self.before_views[0]))
        return bool(self._hides_writes)
