"""A network's buffers, kept from before a step so that a skip can undo what `forward` did."""

from collections import defaultdict

import torch
from torch import Tensor, nn

LARGE = 65_536
"""Buffers with more elements than this are too large to send between ranks at every step."""


class Pack:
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
    def __init__(self, module: nn.Module) -> None:
        self._slots = [(m._buffers, name) for m in module.modules() for name in m._buffers]
        # A mask of -inf is a constant, not a running statistic gone wrong.
        self._masks = {
            place
            for place, buffer in enumerate(self._current())
            if buffer is not None and not buffer.isfinite().all()
        }
        self._pack(self._current())

    def _current(self) -> list[Tensor | None]:
        return [buffers.get(name) for buffers, name in self._slots]

    def _pack(self, current: list[Tensor | None]) -> None:
        self._seen = current
        self._shapes = [None if buffer is None else buffer.shape for buffer in current]
        kinds = defaultdict(list)
        for place, buffer in enumerate(current):
            # Expanded and sparse tensors can't be written to, by the network or by us.
            if buffer is not None and buffer.layout == torch.strided and not _expanded(buffer):
                watched = buffer.is_floating_point() and place not in self._masks
                kinds[buffer.dtype, watched, buffer.numel() > LARGE].append(buffer.detach())
        self.packs = [
            Pack(buffers, watched, large) for (_, watched, large), buffers in kinds.items()
        ]

    def remember(self) -> None:
        """Copy the buffers as they are before the step."""
        current = self._current()
        if any(
            now is not then or (now is not None and now.shape != shape)
            for now, then, shape in zip(current, self._seen, self._shapes, strict=True)
        ):
            self._pack(current)
        for pack in self.packs:
            torch._foreach_copy_(pack.before_views, pack.buffers)

    def collect(self) -> list[Tensor]:
        """Copy them as the passes left them. Returns values that are finite if they all are."""
        for (buffers, name), then in zip(self._slots, self._seen, strict=True):
            now = buffers.get(name)
            if now is then or now is None or then is None:
                continue
            # `self.mean = 0.9 * self.mean + ...` put another tensor in the buffer's place. One
            # of another shape is a cache that has grown, and stays.
            if now.shape == then.shape and now.dtype == then.dtype and not _expanded(then):
                then.detach().copy_(now.detach())
                buffers[name] = then
        for pack in self.packs:
            torch._foreach_copy_(pack.after_views, pack.buffers)
        return [(pack.after * 0).sum() for pack in self.packs if pack.watched]

    def keep_if(self, applied: Tensor) -> None:
        """Write back what was collected, or else what was remembered."""
        for pack in self.packs:
            torch.where(applied, pack.after, pack.before, out=pack.after)
            torch._foreach_copy_(pack.buffers, pack.after_views)

    def restore(self, *, collected: bool = False) -> None:
        """Write back what was remembered, or what was last collected."""
        for pack in self.packs:
            torch._foreach_copy_(pack.buffers, pack.after_views if collected else pack.before_views)


def _expanded(tensor: Tensor) -> bool:
    return any(
        step == 0 and size > 1 for step, size in zip(tensor.stride(), tensor.shape, strict=True)
    )
