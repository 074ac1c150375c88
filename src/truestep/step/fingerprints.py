"""Checksums of a step's samples, weights and optimizer state, which the ranks compare."""

import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from torch import Tensor

from truestep._support import shards
from truestep._support.quantised import plain_parts
from truestep._support.tensors import host_bytes
from truestep._support.tree import tensors_in
from truestep.data.source import StepBatches
from truestep.errors import RankMismatchError
from truestep.state.buffers import buffers_at
from truestep.step.counters import StepCounters
from truestep.step.step import Step

Checksums = dict[tuple[str, str], int]
"""The CRC-32 of each tensor, by its part ("weights", "optimizer" or "ema") and its name."""


class Fingerprints:
    """Takes the checksums of every `every`-th step, and checks that all ranks have the same state.

    With `every` at 0 it does nothing.
    """

    def __init__(self, every: int, steps: Sequence[Step], counters: StepCounters) -> None:
        self._every, self._steps, self._counters = every, steps, counters
        self._engine = steps[0].engine

    def of_step(self, number: int, data: StepBatches) -> dict[str, str] | None:
        """Return the checksums after the step `number`, or None if they are not due.

        Raises:
            RankMismatchError: If the ranks' weights or optimizer states differ.
        """
        if not self._every or number % self._every:
            return None
        checksums = self._agreed_checksums()
        # A sum over the batches doesn't depend on which rank has which.
        samples = sum(_crc(tensors_in(batch)) for batch in data.batches)
        parts = {"samples": sum(self._engine.ranks.data.gather(samples)) % 2**32}
        for (part, _), checksum in checksums.items():
            parts[part] = zlib.crc32(checksum.to_bytes(4), parts.get(part, 0))
        return {part: f"{checksum:08x}" for part, checksum in ({"optimizer": 0} | parts).items()}

    def compare_ranks(self) -> None:
        """Raise `RankMismatchError` if the ranks' states differ. Every rank must call it."""
        if self._every and self._engine.ranks.size > 1:
            self._agreed_checksums()

    def _agreed_checksums(self) -> Checksums:
        checksums = {(part, name): _crc([tensor]) for part, name, tensor in self._tensors()}
        if not self._engine.ranks_differ:
            by_rank = self._engine.ranks.gather(checksums)
            if any(each != checksums for each in by_rank):
                raise RankMismatchError(_describe(by_rank, self._counters.steps))
        return checksums

    def _tensors(self) -> Iterator[tuple[str, str, Tensor]]:
        """Yield the part, the name and the value of each tensor that the ranks must agree on."""
        first = self._steps[0]
        model, masters = first.model, first.masters.of
        local = set(buffers_at(first.buffers.local))
        for name, tensor in model.state_dict(keep_vars=True).items():
            if isinstance(tensor, Tensor) and tensor not in local:
                yield "weights", name.removeprefix("network."), tensor
        optimizers = [optimizer for step in self._steps for optimizer in step.update.optimizers]
        for path, parameter in model.named_parameters():
            name, held = path.removeprefix("network."), masters.get(parameter, parameter)
            if held is not parameter:
                yield "optimizer", f"the fp32 master of {name}", held
            for optimizer in optimizers:
                for key, value in sorted(optimizer.state.get(held, {}).items()):
                    if isinstance(value, Tensor):
                        yield "optimizer", f"the {key} of {name}", value
        for name, tensor in sorted(first.average.tensors.items()):
            if first.average.live(name) not in local:
                yield "ema", f"the average of {name}", tensor


def _crc(tensors: Iterable[Tensor]) -> int:
    """Return the CRC-32 of the tensors' values, whatever their strides, device and sharding."""
    checksum = 0
    for tensor in tensors:
        for part in plain_parts(shards.whole(tensor)).values():
            checksum = zlib.crc32(host_bytes(part.to_dense()).data, checksum)
    return checksum


def _describe(by_rank: Sequence[Mapping[tuple[str, str], int]], step: int) -> str:
    """Return the error's text: which ranks differ from most others, and in which tensors."""
    votes = Counter(tuple(each.items()) for each in by_rank)
    ((items, count),) = votes.most_common(1)
    usual = dict(items)
    odd = [rank for rank, each in enumerate(by_rank) if each != usual]
    theirs = by_rank[odd[0]]
    first, *more = (key[1] for key in usual | dict(theirs) if usual.get(key) != theirs.get(key))
    who = f"rank {odd[-1]} differs"
    if odd[1:]:
        who = f"ranks {', '.join(map(str, odd[:-1]))} and {odd[-1]} differ"
    has_majority = 2 * count > len(by_rank)
    return (
        f"After step {step}, {who} from "
        f"{f'the other {count}' if has_majority else f'rank {by_rank.index(usual)}'} in {first}"
        f"{f' and {len(more)} more' if more else ''}. "
        f"{'' if has_majority else 'With no majority, any of them may be wrong. '}"
        "Either a device is faulty, or code has changed a weight on some ranks only. This state "
        "has not been saved, so start again from the last checkpoint."
    )
