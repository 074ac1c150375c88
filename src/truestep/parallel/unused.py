"""Parameters that a step uses on some ranks, or on none.

DDP and `fully_shard` need a gradient for every parameter on every rank. So one that a rank's pass
doesn't reach gets zeros there, and loses them again if no rank reached it: as in one process, the
optimizer then leaves it alone.
"""

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor


def reached_from(loss: Tensor) -> tuple[set[Tensor], bool]:
    """The tensors in which `loss.backward()` will leave a gradient, and whether that is all.

    Reentrant activation checkpointing builds its part of the graph only during the backward pass.
    """
    leaves, complete = set(), True
    seen, pending = {None}, [loss.grad_fn]
    while pending:
        node: Any = pending.pop()
        if node in seen:
            continue
        seen.add(node)
        if type(node).__name__ == "VisitingBackward":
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
    """`loss`, with a gradient of zero for each of the parameters. The last one's comes first."""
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


class Visiting(torch.autograd.Function):
    """Passes a loss through. Its backward pass reaches the other tensors, without a gradient."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, *others: Tensor) -> Tensor:
        ctx.others = len(others)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return gradients[0], *[None] * ctx.others


class ParameterUsage:
    """Which of the optimizers' parameters this rank has used in the step."""

    def __init__(self, masters: Mapping[Tensor, Tensor]) -> None:
        self._masters = masters
        self._used: set[Tensor] = set()

    def note(self, parameters: Iterable[Tensor]) -> None:
        self._used.update(parameters)

    def idle(self, parameters: Sequence[Tensor]) -> list[bool]:
        """For each parameter, whether this rank left it out. Starts the next step afresh."""
        used = {self._masters.get(p, p) for p in self._used} if self._masters else self._used
        self._used = set()
        return [p not in used for p in parameters]


def idle_everywhere(
    parameters: Sequence[Tensor], idle: list[bool], idle_ranks: Tensor, ranks: int
) -> list[Tensor]:
    """Those that no rank used. The host looks only if this rank left some out."""
    if not any(idle):
        return []
    return [p for p, count in zip(parameters, idle_ranks.tolist(), strict=True) if count == ranks]
