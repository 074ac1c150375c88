"""Makes new batches from chosen samples of a step, so that each sample can be run alone."""

from collections.abc import Sequence
from typing import Any

from truestep._support.samples import CannotSplit, count_samples, take_samples
from truestep._support.tensors import to_device
from truestep.data.source import BatchSource, StepBatches
from truestep.data.transforms import Draws


class Rebatcher:
    """Makes a batch of chosen samples of a step.

    It collates the samples again where it can, instead of slicing the step's batches, since a
    collate function may reorder or mix a batch's rows.

    Attributes:
        count: The number of samples in the step.
        batch_size: The number of samples in the step's largest batch.
    """

    def __init__(self, source: BatchSource, step: StepBatches) -> None:
        self._source, self._step, self.count = source, step, sum(step.sizes)
        self.batch_size = max(step.sizes)
        self._pool = step.pool
        self._rows = [(n, row) for n, size in enumerate(step.sizes) for row in range(size)]

    def batch_of(self, positions: Sequence[int]) -> Any:
        """Return a batch of the samples at these positions in the step, or raise `CannotSplit`.

        If the batches must be sliced, only the samples in the batch of `positions[0]` are taken.
        """
        if self._pool is None:
            number = self._rows[positions[0]][0]
            rows = [row for n, row in map(self._rows.__getitem__, positions) if n == number]
            return take_samples(self._step.batches[number], self._step.sizes[number], rows)
        device, transform = self._source.spec.device.location, self._source.transform
        batch = to_device(self._pool(positions), device)
        if not (samples := count_samples(batch)):  # The collate function has left them out.
            raise CannotSplit
        if transform is None:
            return batch
        return transform(batch, Draws(self._step.seeds[0] + positions[0], samples, device))
