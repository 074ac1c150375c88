"""Handling parameters that a step uses on only some ranks, or on none.

DDP and `fully_shard` need a gradient for every parameter on every rank. So a parameter that a
rank's pass doesn't reach gets zeros there. If no rank reached it, the zeros are dropped again, and
the optimizer leaves the parameter alone as it would in one process.
"""

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor


def reached_from(loss: Tensor) -> tuple[set[Tensor], bool]:
    """Return the leaves that `loss.backward()` will reach, and whether that set is complete.

    It may be incomplete under reentrant activation checkpointing, which builds its part of the
    graph only during the backward pass.
    """
    leaves, complete = set(), True
    seen, pending = {None}, [loss.grad_fn]
    while pending:
        node: Any = pending.pop()
        if node in seen:
            continue
        seen.add(node)
        if type(node).__name__ == "ReachWithoutGradientBackward":
            pending.append(node.next_functions[0][0])
        elif parents := node.next_functions:
            pending += [parent for parent, _ in parents]
            complete &= type(node).__name__ != "CheckpointFunctionBackward"
        elif hasattr(node, "variable"):
            leaves.add(node.variable)
    return leaves, complete


def with_zero_gradients(
    loss: Tensor, parameters: Iterable[Tensor], sparse: Container[Any]
) -> Tensor:
    """Return `loss`, extended so that its backward pass adds zeros to each parameter's gradient.

    The last parameter's gradient arrives first. The parameters in `sparse` get sparse zeros.
    """
    for parameter in parameters:
        loss = _ZeroGradient.apply(loss, parameter, parameter in sparse)
    return loss


class _ZeroGradient(torch.autograd.Function):
    """Passes a loss through, and gives one parameter a gradient of zeros."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, parameter: Tensor, sparse: bool) -> Tensor:
        ctx.parameter, ctx.sparse = parameter, sparse
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None]:
        zeros = torch.zeros_like(ctx.parameter)
        return gradients[0], zeros.to_sparse(1) if ctx.sparse else zeros, None


class ReachWithoutGradient(torch.autograd.Function):
    """Returns the loss, and makes its backward pass also reach other tensors, with no gradient."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, *others: Tensor) -> Tensor:
        ctx.others = len(others)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return gradients[0], *[None] * ctx.others


class ParameterUsage:
    """A record of which parameters this rank's passes have used in the current step.

    Args:
        masters: The fp32 master weight of each half parameter. Optimizers hold the masters.
    """

    def __init__(self, masters: Mapping[Tensor, Tensor]) -> None:
        self._masters = masters
        self._used: set[Tensor] = set()

    def note(self, parameters: Iterable[Tensor]) -> None:
        self._used.update(parameters)

    def idle(self, parameters: Sequence[Tensor]) -> list[bool]:
        """Return for each parameter whether this rank left it unused, and clear the record."""
        used = {self._masters.get(p, p) for p in self._used} if self._masters else self._used
        self._used = set()
        return [p not in used for p in parameters]


def idle_everywhere(
    parameters: Sequence[Tensor], idle: list[bool], idle_ranks: Tensor, ranks: int
) -> list[Tensor]:
    """Return the parameters that no rank has used in the step.

    Args:
        idle: For each parameter, whether this rank left it unused. If it left none, the host need
            not wait to read `idle_ranks`.
        idle_ranks: For each parameter, the number of ranks that left it unused.
        ranks: The number of all ranks.
    """
    if not any(idle):
        return []
    return [p for p, count in zip(parameters, idle_ranks.tolist(), strict=True) if count == ranks]
