"""What `reproducible=True` can't hold with, and the device and PyTorch that its bits depend on."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from truestep._support.selection import paths_in
from truestep._support.stateful import SavedState, Stateful
from truestep.errors import InputError
from truestep.options import Options
from truestep.parallel.choice import Strategy
from truestep.parallel.data_parallel import DataParallel
from truestep.parallel.ranks import Ranks

logger = logging.getLogger("truestep")


def require_reproducible(
    options: Options,
    strategy: Strategy | None,
    roots: Sequence[nn.Module],
    optimizers: Sequence[Optimizer],
) -> None:
    """Raise `InputError` for the first option, layer or optimizer whose bits depend on the ranks.

    It does so in one process too, since the run may go on with more.
    """
    for name, reason in _obstacles(options, strategy, roots, optimizers):
        raise InputError(f"reproducible=True can't hold with {name}, since {reason}.")


def _obstacles(
    options: Options,
    strategy: Strategy | None,
    roots: Sequence[nn.Module],
    optimizers: Sequence[Optimizer],
) -> Iterator[tuple[str, str]]:
    """Yield the name of each thing that `reproducible=True` can't hold with, and the reason."""
    shared_statistics = "its statistics are those of as many batches as there are ranks"
    if isinstance(strategy, DataParallel):
        if strategy.sync_batchnorm:
            yield "sync_batchnorm", shared_statistics
        if strategy.wire_dtype:
            yield "wire_dtype", "one process would not round its gradients"
        if strategy.reduction.lower() == "sum":
            yield "reduction='sum'", "that multiplies the gradient by the number of ranks"
    elif strategy is not None:
        yield type(strategy).__name__, "that strategy's sums depend on the number of ranks"
    if options.compile:
        yield "compile=True", "the compiled kernels depend on the shapes that a rank has seen"
    if options.data_is_sharded:
        yield "data_is_sharded=True", "every rank needs the whole data"
    if options.local_buffers:
        yield "local_buffers", "a rank's buffers depend on which batches it has had"
    if options.split_on_oom is True:
        yield "split_on_oom=True", "the cut batches would depend on the memory that is free"
    for optimizer in optimizers:
        if hasattr(optimizer, "observe_batch"):
            yield type(optimizer).__name__, "that optimizer adds up its statistics rank by rank"
    for path, module in paths_in(*roots).items():
        if isinstance(module, nn.SyncBatchNorm):
            yield f"SyncBatchNorm in {path!r}", shared_statistics
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            if module.sparse:
                yield f"sparse=True in {path!r}", "only dense gradients are added in a fixed order"
            if module.max_norm is not None:
                yield f"max_norm in {path!r}", "that changes the rows that a rank looks up"


class Platform(Stateful):
    """The kind of device and the version of PyTorch, which a reproducible run must keep.

    Creating it raises `InputError` if the ranks differ in them. A resume on others gives a warning.
    """

    def __init__(self, ranks: Ranks) -> None:
        self._logs = ranks.rank == 0
        self._facts = {"the device": ranks.device.kind, "PyTorch": str(torch.__version__)}
        ranks.require_same("platform", self._facts, "reproducible=True needs the same on each.")

    def shared_state(self) -> dict[str, Any]:
        return {"platform": self._facts}

    def restore(self, saved: SavedState) -> None:
        for name, then in saved.entries.get("platform", {}).items():
            if self._logs and then != self._facts[name]:
                logger.warning(
                    "From step %d on, this run may not have the bits of an unbroken one, though "
                    "reproducible=True: %s was %s and is now %s.",
                    *(saved.steps + 1, name, then, self._facts[name]),
                )
