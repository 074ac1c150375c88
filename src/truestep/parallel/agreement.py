"""Checks that all ranks run the same job, made before a difference can make them hang or drift."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from truestep.data.fingerprints import fingerprint
from truestep.data.source import BatchSource, Cursor, StepBatches
from truestep.errors import InputError
from truestep.optim.saved import configuration
from truestep.parallel.ranks import Ranks

_SHARE_IT = "Give every rank the whole data, or pass data_is_sharded=True."


def require_same_setup(
    ranks: Ranks, settings: dict[str, Any], network: nn.Module, optimizers: Sequence[Optimizer]
) -> None:
    """Raise an error on every rank if the ranks' options, networks or optimizers differ."""
    if ranks.size == 1:
        return
    ranks.require_same("settings", settings, "Give them the same options.")
    tensors = {
        name: f"{tuple(t.shape)} {t.dtype}{'' if t.requires_grad else ', not trained'}"
        for name, t in (*network.named_parameters(), *network.named_buffers())
    }
    ranks.require_same("network", tensors, "Build the same one on each.")
    options = {
        f"{type(optimizer).__name__} group {number} {key}": repr(value)
        for optimizer in optimizers
        for number, group in enumerate(configuration(optimizer))
        for key, value in group.items()
    }
    ranks.require_same("optimizer", options, "Build the same one on each.")


def require_same_data(ranks: Ranks, source: BatchSource, epoch: int, cursor: Cursor) -> None:
    """Raise an error on every rank if the ranks differ in their data's kind, size or order."""
    if ranks.size > 1:
        facts: dict[str, Any] = {"data_is_sharded": source.spec.presharded_rank is not None}
        if source.spec.presharded_rank is None:
            facts |= {"the kind of data": type(source).__name__} | source.describe(epoch, cursor)
        ranks.require_same("data", facts, _SHARE_IT)


def require_same_first_step(ranks: Ranks, source: BatchSource, data: StepBatches) -> None:
    """Raise an error on every rank if the ranks read different data for the first step.

    This covers streams, which `require_same_data` can't compare before they are read.
    """
    if source.spec.ranks > 1:
        ranks.require_same("data", {"the hash of the first step": data.fingerprint}, _SHARE_IT)
    require_same_among_peers(ranks, data)


def require_same_among_peers(ranks: Ranks, data: StepBatches) -> None:
    """Raise an error on every rank if the ranks of a tensor-parallel group differ in batches."""
    if ranks.peers.size > 1:
        hashes = ranks.gather(fingerprint(data.loaded))
        for rank, digest in enumerate(hashes):
            if digest != hashes[first := rank - rank % ranks.peers.size]:
                raise InputError(
                    f"Ranks {first} and {rank} share their layers under TensorParallel, but were "
                    "given different batches. Give every rank the whole data, or divide it by "
                    "trainer.data_rank and trainer.data_ranks."
                )
