"""The communication hook that averages DDP's buckets of gradients over the ranks."""

import bisect
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.futures import Future

from truestep._support.tensors import strides_of
from truestep.parallel.communicators import Communicators
from truestep.parallel.ranks import Ranks

_MOST_JOINED = 2**20
"""A last bucket with more values than this is sent separately, since copying it would cost more."""


class BucketReducer:
    """A DDP communication hook that averages buckets of gradients over the ranks.

    It can join buckets into larger all-reduces, and send them in another dtype. It also delays the
    last bucket until `finish`, which sends the step's other sums, such as the loss, in the same
    all-reduce. That costs no overlap, since the backward pass is over when that bucket is ready.

    Args:
        cuts: The indices at which `trainable` is divided into groups, each of which gets one
            all-reduce. With None, each of DDP's buckets gets one.
        dtype: The dtype in which gradients are sent, or None to leave it unchanged.
        in_views: Whether the gradients are views of the buckets.

    Attributes:
        is_on: If False, `reduce` returns each bucket unchanged and sends nothing.
    """

    def __init__(
        self,
        ranks: Ranks,
        communicators: Communicators,
        trainable: list[nn.Parameter],
        *,
        cuts: Sequence[int] | None,
        dtype: torch.dtype | None,
        in_views: bool,
    ) -> None:
        self._ranks, self._communicators, self._dtype = ranks, communicators, dtype
        self._piece_of: dict[Tensor, int] = {}
        if cuts is not None:
            self._piece_of = {p: bisect.bisect(cuts, i) for i, p in enumerate(trainable)}
        self._piece_sizes = Counter(self._piece_of.values())
        self._sends_in_place = cuts is None and dtype is None
        self._may_keep = self._sends_in_place and in_views
        self.is_on = False
        self._sizes: list[int] = []
        self.forget()

    def forget(self) -> None:
        """Drop any unsent buckets, which a backward pass that raised may have left behind."""
        self._waiting: dict[int, list[tuple[Tensor, Future[Tensor]]]] = {}
        self._kept: Tensor | None = None
        self._communicators.forget_unfinished()

    def reduce(self, bucket: dist.GradBucket) -> Future[Tensor]:
        """Average a bucket of gradients over the ranks. This is DDP's communication hook.

        The all-reduce normally starts at once. With `cuts`, it starts when all buckets of the same
        group of parameters have arrived. The last bucket, if `_can_keep` allows it, is returned to
        DDP unchanged, and `finish` averages it in place after the backward pass.
        """
        buffer, reduced = bucket.buffer(), self._future()
        if not self.is_on or self._can_keep(bucket):
            self._kept = buffer if self.is_on else None
            reduced.set_result(buffer)
            return reduced
        if self._sends_in_place and (self._ranks.device.is_host or not buffer.is_sparse):
            arrival = self._communicators.start_sum(buffer.div_(self._ranks.size)).get_future()
            return arrival.then(lambda done: done.value()[0])
        piece = self._piece_of.get(bucket.parameters()[0], -1)
        waiting = self._waiting.setdefault(piece, [])
        waiting.append((buffer, reduced))
        if len(waiting) >= self._piece_sizes[piece]:
            self._send_dense_copy(self._waiting.pop(piece))
        return reduced

    def room(self, length: int) -> Tensor:
        """Return a buffer of `length` fp32 values to fill, which `finish` sums over the ranks.

        Later steps get the same tensor, for as long as the sizes stay the same.
        """
        kept = 0 if self._kept is None else self._kept.numel()
        sizes = [kept if kept <= _MOST_JOINED else 0, length]
        if sizes != self._sizes:
            self._sizes, location = sizes, self._ranks.device.location
            self._message = torch.empty(sum(sizes), dtype=torch.float32, device=location)
            self._gradients, self._room = self._message.split(sizes)
        return self._room

    def finish(self) -> None:
        """Sum the buffer from `room` over the ranks, and average the last bucket if it was delayed.

        One all-reduce does both, unless the bucket is large. This waits for the result.
        """
        kept, self._kept = self._kept, None
        if kept is not None and self._sizes[0]:
            torch.div(kept, self._ranks.size, out=self._gradients)
            self._communicators.start_sum(self._message).wait()
            kept.copy_(self._gradients)
            return
        started = (
            [] if kept is None else [self._communicators.start_sum(kept.div_(self._ranks.size))]
        )
        for work in [*started, self._communicators.start_sum(self._message)]:
            work.wait()

    def _can_keep(self, bucket: dist.GradBucket) -> bool:
        """Return whether this is the last bucket, and its all-reduce can wait until `finish`.

        It can't if its gradients are copied out of the bucket before then, to convert them to fp32
        or to their weights' strides.
        """
        if not (self._may_keep and bucket.is_last()):
            return False
        buffer, parameters = bucket.buffer(), bucket.parameters()
        if buffer.dtype != torch.float32 or buffer.is_sparse:
            return False
        gradients: list[Any] = [parameter.grad for parameter in parameters]
        return strides_of(gradients) == strides_of(parameters)

    def _future(self) -> Future[Tensor]:
        device = self._ranks.device
        return Future(devices=None if device.is_host else [device.location])

    def _send_dense_copy(self, buckets: list[tuple[Tensor, Future[Tensor]]]) -> None:
        """Average the buckets in one all-reduce of a dense copy, and complete their futures.

        The copy is dense because only gloo can add up sparse tensors.
        """
        flat = torch.cat([b.to_dense().reshape(-1) for b, _ in buckets]).div_(self._ranks.size)

        def deliver(arrival: Future[Any]) -> None:
            try:
                parts = arrival.value()[0].split([buffer.numel() for buffer, _ in buckets])
            except RuntimeError as error:
                for _, reduced in buckets:
                    reduced.set_exception(error)  # type: ignore[arg-type]
                return
            for (buffer, reduced), part in zip(buckets, parts, strict=True):
                part = part.view(buffer.shape)
                reduced.set_result(buffer.copy_(part.to_sparse(1) if buffer.is_sparse else part))

        self._communicators.start_sum(
            flat.to(self._dtype or flat.dtype)
        ).get_future().add_done_callback(deliver)
