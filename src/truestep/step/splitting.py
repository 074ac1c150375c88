"""`split_on_oom`: running a step that ran out of memory again, in smaller batches."""

import gc
import logging
import math
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

from truestep._support import private
from truestep._support.samples import CannotSplit
from truestep._support.stateful import SavedState, Stateful
from truestep.data.cutting import cut_step, size_of
from truestep.data.source import StepBatches
from truestep.devices.memory import is_out_of_memory
from truestep.options import Options
from truestep.parallel.ranks import Ranks

logger = logging.getLogger("truestep")

T = TypeVar("T")


class BatchSplit(Stateful):
    """Cuts batches down to a size that halves whenever memory runs out.

    The size is in bytes, so that a batch of short sequences keeps more samples than one of long.

    Args:
        use: "training" or "evaluation", each of which has a size of its own.
    """

    def __init__(self, use: str, network: nn.Module, ranks: Ranks, options: Options) -> None:
        self._use, self._network, self._ranks = use, network, ranks
        self._is_on = options.split_on_oom and ranks.size == 1
        self._samples_per_step = options.samples_per_step
        self._most_bytes: float | None = None
        self._latest: tuple[StepBatches, StepBatches] | None = None

    def cut(self, data: StepBatches, seed: int) -> StepBatches:
        """Call it inside `retrying`. `seed` is for the collate function, if that must be run."""
        pieces = data
        if self._most_bytes is not None:
            pieces = cut_step(data, self._most_bytes, self._ranks.device.location, seed)
        self._latest = data, pieces
        return pieces

    def retrying(self, attempt: Callable[[], T], is_undone: Callable[[], bool]) -> T:
        """`attempt()`, again and again with a smaller size, while it runs out of memory."""
        before = self._most_bytes
        try:
            while True:
                try:
                    result = attempt()
                    break
                except (RuntimeError, MemoryError) as error:
                    if not (self._latest and is_out_of_memory(error) and is_undone()):
                        raise
                    self._halve(error, *self._latest)
                gc.collect()  # Only here has the error let go of the failed pass's tensors.
        except BaseException:
            if is_undone():
                self._most_bytes = before
            raise
        finally:
            latest, self._latest = self._latest, None
            if latest and self._most_bytes != before:
                self._announce(*latest)
        return result

    def _halve(self, error: Exception, data: StepBatches, pieces: StepBatches) -> None:
        if self._ranks.size > 1:
            raise type(error)(f"{error}\n{self._advice(data)}") from error
        if not self._is_on:
            raise error
        divisible = [
            size_of(batch, samples) / samples * math.ceil(samples / 2)
            for batch, samples in zip(pieces.batches, pieces.sizes, strict=True)
            if samples > 1
        ]
        if not divisible:
            error.add_note(
                "Memory ran out even with one sample in each batch. Try activation_checkpointing, "
                "an amp_level, or more ranks with Sharded()."
            )
            raise error
        self._most_bytes = min(max(divisible), (self._most_bytes or math.inf) * 0.75)
        try:
            self.cut(data, 0)
        except CannotSplit:
            error.add_note(
                "split_on_oom can't take this batch apart into its samples. Lower batch_size, and "
                "keep the step with samples_per_step."
            )
            raise error from None

    def _advice(self, data: StepBatches) -> str:
        largest = max(data.sizes, default=0)
        where = f"Rank {self._ranks.rank} ran out of memory in {self._use}"
        if largest <= 1:
            return f"{where}, on one sample. Try activation_checkpointing, or Sharded()."
        advice = f"{where}, on a batch of {largest}. Run again with batch_size={largest // 2}"
        if self._use != "training":
            return f"{advice} for that data."
        samples = self._samples_per_step or sum(data.sizes) * self._ranks.data.size
        return (
            f"{advice} and samples_per_step={samples}, in place of gradient_accumulation_steps. "
            "The step then stays the same, and the run resumes from its checkpoint."
        )

    def _announce(self, data: StepBatches, pieces: StepBatches) -> None:
        norms = (m for m in self._network.modules() if isinstance(m, private.BatchNorm))
        logger.warning(
            "Memory ran out in %s, so a batch of %d now runs in pieces of %d at most%s. %s",
            self._use,
            max(data.sizes),
            max(pieces.sizes),
            "" if data.sizes_are_known else ", cut along its first dimension",
            "BatchNorm will see those smaller batches, which changes the result."
            if self._use == "training" and any(norm.training for norm in norms)
            else "The step keeps its samples. split_on_oom=False makes this an error.",
        )

    def shared_state(self) -> dict[str, Any]:
        return {} if self._most_bytes is None else {f"{self._use}_batch_bytes": self._most_bytes}

    def restore(self, saved: SavedState) -> None:
        self._most_bytes = saved.entries.get(f"{self._use}_batch_bytes") if self._is_on else None
