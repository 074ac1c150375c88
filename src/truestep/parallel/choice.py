"""Which strategy a run uses."""

import logging
from typing import Any

from torch import nn
from torch.optim import SGD, Optimizer

from truestep._support.checks import check_choice
from truestep._support.private import is_sharded
from truestep.parallel.data_parallel import DataParallel
from truestep.parallel.local_sgd import LocalSGD
from truestep.parallel.ranks import Ranks
from truestep.parallel.sharded import Sharded
from truestep.parallel.tensor_parallel import TensorParallel

logger = logging.getLogger("truestep")

Strategy = DataParallel | LocalSGD | Sharded | TensorParallel

STATE_SHARE = 0.6
"""How much of a device's memory the state may take. Activations need the rest."""


def check_strategy(strategy: Any) -> Strategy | None:
    """The strategy that the option names, or None for "auto"."""
    if isinstance(strategy, Strategy):
        return strategy
    named = {"auto": None, "data_parallel": DataParallel(), "sharded": Sharded()}
    if not isinstance(strategy, str):
        raise TypeError(
            "strategy must be 'auto', a DataParallel, a LocalSGD, a Sharded or a TensorParallel, "
            f"got {strategy!r}."
        )
    return named[check_choice("strategy", strategy, named)]


def choose_strategy(
    ranks: Ranks, network: nn.Module, optimizers: list[Optimizer], ema: bool
) -> Strategy:
    """Data parallel if each rank has room for the whole state, and sharded otherwise."""
    needed = 4 * sum(p.numel() for p in network.parameters())
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            moments = bool(group["momentum"]) if isinstance(optimizer, SGD) else 2
            trainable = sum(p.numel() for p in group["params"] if p.requires_grad)
            needed += 4 * trainable * (1 + moments + ema)
    room = min(ranks.gather(ranks.device.memory_bytes()))
    fits = needed <= STATE_SHARE * room and not any(map(is_sharded, network.parameters()))
    if ranks.rank == 0:
        logger.info(
            "strategy='auto' is %s on %d ranks: weights, gradients, optimizer state and EMA take "
            "about %.3g GiB, and a rank has %.3g GiB.",
            "data parallel" if fits else "sharded",
            ranks.size,
            needed / 2**30,
            room / 2**30,
        )
    return DataParallel() if fits else Sharded()
