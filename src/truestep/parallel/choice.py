"""Checking the `strategy` option, and choosing a strategy for "auto"."""

import logging
from typing import Any

from torch import Tensor, nn
from torch.optim import SGD, Optimizer

from truestep._support.checks import check_choice
from truestep._support.floats import HALVES
from truestep._support.private import is_sharded
from truestep.optim.update import held_groups
from truestep.parallel.data_parallel import DataParallel
from truestep.parallel.local_sgd import LocalSGD
from truestep.parallel.ranks import Ranks
from truestep.parallel.sharded import Sharded
from truestep.parallel.tensor_parallel import TensorParallel

logger = logging.getLogger("truestep")

Strategy = DataParallel | LocalSGD | Sharded | TensorParallel

STATE_SHARE = 0.6
"""The share of a device's memory that the training state may take. Activations need the rest."""


def check_strategy(strategy: Any) -> Strategy | None:
    """Validate the `strategy` option, and return its strategy object, or None for "auto"."""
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
    ranks: Ranks, network: nn.Module, optimizers: list[Optimizer], copies: int
) -> Strategy:
    """Return `DataParallel` if each rank has room for the whole training state, else `Sharded`.

    `copies` is the number of further copies of the trainable weights, such as the EMA.
    """
    needed = sum(p.numel() * p.element_size() for p in network.parameters())
    for optimizer in optimizers:
        for group, parameters in zip(optimizer.param_groups, held_groups(optimizer), strict=True):
            moments = bool(group["momentum"]) if isinstance(optimizer, SGD) else 2
            needed += sum(
                _training_bytes(p, moments + copies) for p in parameters if p.requires_grad
            )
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


def _training_bytes(parameter: Tensor, copies: int) -> int:
    """Return the bytes that training adds for a parameter: its gradient and `copies` more tensors.

    Those tensors are optimizer moments and the EMA, which are kept in at least fp32.
    """
    size = parameter.element_size()
    if parameter.dtype in HALVES:
        copies += 2  # The master weight and its gradient.
    return parameter.numel() * (size + copies * max(size, 4))
