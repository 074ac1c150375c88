"""`split_on_oom`: running a step that ran out of memory again, in smaller batches."""

import functools
import logging
import math
from collections.abc import Sequence
from typing import Any

from torch import nn

from truestep._support import private
from truestep._support.attempts import Applied
from truestep._support.samples import CannotSplit
from truestep._support.stateful import SavedState, Stateful
from truestep.counting.counting import Counting
from truestep.data.cutting import cut_step, size_of
from truestep.data.source import StepBatches
from truestep.devices.memory import is_out_of_memory
from truestep.errors import InputError
from truestep.options import Options
from truestep.parallel.ranks import Ranks

logger = logging.getLogger("truestep")


class BatchSplit(Stateful):
    """Splits batches into smaller ones, whose size limit is halved whenever memory runs out.

    The size is in bytes, so that a batch of short sequences keeps more samples than one of long.

    Args:
        use: "training" or "evaluation". The two have separate limits.
    """

    def __init__(self, use: str, network: nn.Module, ranks: Ranks, options: Options) -> None:
        self._use, self._ranks, self._option = use, ranks, options.split_on_oom
        self._norms = [m for m in network.modules() if isinstance(m, private.BatchNorm)]
        self._samples_per_step = options.samples_per_step
        self._most_bytes: float | None = None

    def cut(self, data: StepBatches, countings: Sequence[Counting], seed: int) -> StepBatches:
        """Return `data` with its batches split to fit the size limit. `seed` is for collating.

        Returns `data` itself if memory has never run out, or if splitting is not allowed.
        """
        if self._most_bytes is None or self._obstacle(data, countings):
            return data
        return cut_step(data, self._most_bytes, self._ranks.device.location, seed)

    def is_refused(self, data: StepBatches, countings: Sequence[Counting]) -> bool:
        """Return whether the batches must not be split, as when the loss compares their samples.

        The answer can change once `Trials.run` has tested the loss.
        """
        return self._obstacle(data, countings) is not None

    def _obstacle(self, data: StepBatches, countings: Sequence[Counting]) -> str | None:
        """Return the reason why these batches must not be split, or None if they may be."""
        if self._option is False:
            return "split_on_oom is False"
        if self._ranks.size > 1:
            return "there are several ranks"
        if self._ranks.is_reproducible:
            return "reproducible=True fixes them"
        if not data.sizes_are_known:
            return "no DataLoader has collated them from samples"
        if self._option == "auto" and self._has_training_norms():
            return "BatchNorm would see other batches, which split_on_oom=True allows"
        for counting in (each for each in countings if each.has_tried_independence):
            is_declared = not counting.reads and data.pool is not None
            if not (counting.are_independent or (counting.are_independent is None and is_declared)):
                return "the loss is not known to be a mean or a sum over independent samples"
        return None

    def _has_training_norms(self) -> bool:
        return any(norm.training for norm in self._norms)

    def remedy(
        self, data: StepBatches, countings: Sequence[Counting], error: Exception
    ) -> Applied | None:
        """If `error` is for lack of memory, halve the batches' size limit for a retry.

        Returns an `Applied` that announces or reverts the change. Returns None for any other error,
        and also if the batches can't be split further, in which case `error` gets a note of advice.
        """
        if not is_out_of_memory(error) or not data.batches:
            return None
        if obstacle := self._obstacle(data, countings):
            error.add_note(self._advice(data, obstacle))
            if self._ranks.size > 1:  # The other ranks report the error's text, without its notes.
                error.args = (f"{error}\n{error.__notes__.pop()}",)
            return None
        pieces, before = self.cut(data, countings, 0), self._most_bytes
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
            return None
        self._most_bytes = size = min(max(divisible), (before or math.inf) * 0.75)
        try:
            largest = max(self.cut(data, countings, 0).sizes)
        except CannotSplit:
            self._most_bytes = before
            error.add_note(self._advice(data, "they can't be taken apart into their samples"))
            return None

        def announce() -> None:
            if self._obstacle(data, countings):  # The whole batches have fitted after all.
                self._most_bytes = None
            elif self._most_bytes == size:
                self._announce(max(data.sizes), largest)

        return Applied(announce, functools.partial(setattr, self, "_most_bytes", before))

    def _advice(self, data: StepBatches, obstacle: str) -> str:
        largest = max(data.sizes, default=0)
        who = (
            f"Rank {self._ranks.rank} ran out of memory"
            if self._ranks.size > 1
            else "Memory ran out"
        )
        if largest <= 1:
            return (
                f"{who} in {self._use}, on one sample. Try activation_checkpointing, or Sharded()."
            )
        advice = (
            f"{who} in {self._use}, on a batch of {largest}. Batches were not cut, since "
            f"{obstacle}. Run again with batch_size={largest // 2}"
        )
        if self._use != "training":
            return f"{advice} for that data."
        samples = self._samples_per_step or sum(data.sizes) * self._ranks.data.size
        return (
            f"{advice} and samples_per_step={samples}, in place of gradient_accumulation_steps. "
            "The step then keeps its samples, and the run resumes from its checkpoint. A loss that "
            "compares samples with each other also needs to be a truestep.WholeStep."
        )

    def _announce(self, whole: int, piece: int) -> None:
        logger.warning(
            "Memory ran out in %s, so a batch of %d now runs in pieces of %d at most. %s",
            self._use,
            whole,
            piece,
            "BatchNorm will see those smaller batches, which changes the result."
            if self._has_training_norms()
            else "The step keeps its samples. split_on_oom=False makes this an error.",
        )

    def shared_state(self) -> dict[str, Any]:
        return {} if self._most_bytes is None else {f"{self._use}_batch_bytes": self._most_bytes}

    def restore(self, saved: SavedState) -> None:
        is_on = self._option is not False and self._ranks.is_alone
        self._most_bytes = saved.entries.get(f"{self._use}_batch_bytes") if is_on else None
        if self._most_bytes is not None:
            logger.warning(
                "Memory ran out in %s before the checkpoint, so batches are still cut where "
                "split_on_oom allows it. split_on_oom=False ends that.",
                self._use,
            )


def require_independent_rows(countings: Sequence[Counting], samples_per_step: int | None) -> None:
    """Raise if the loss couples a batch's samples, given that `samples_per_step` splits batches."""
    if any(counting.are_independent is False for counting in countings):
        raise InputError(
            f"samples_per_step={samples_per_step} cuts the data's batches, but the loss is no mean "
            "or sum over independent rows: it compares samples, pairs them, or has time as its "
            "first dimension. Make the batch size on each rank divide samples_per_step, or use "
            "gradient_accumulation_steps."
        )
