"""BatchNorm over the batches of all ranks.

`nn.SyncBatchNorm` runs only on GPUs, replaces the user's layers, and can't leave out a filler
batch, which a rank runs only to join the collectives. So a function mode takes over `F.batch_norm`
for the length of a pass.
"""

from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from truestep._support.floats import to_widest_float
from truestep._support.function_modes import BACKWARD, without_dispatch


class SynchronisedBatchNorm(TorchFunctionMode):
    """A function mode in which `F.batch_norm` takes its statistics over all ranks.

    Args:
        weightless: Whether to leave this rank's batch out of the statistics, because the rank runs
            it only to join the other ranks' collectives.
    """

    def __init__(self, weightless: bool) -> None:
        super().__init__()
        self._weightless = weightless

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if isinstance(func, FunctionType) and func.__name__ in BACKWARD:
            with self:
                return without_dispatch(func)(*args, **(kwargs or {}))
        return (self._batch_norm if func is F.batch_norm else func)(*args, **(kwargs or {}))

    def _batch_norm(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        if not training:
            return F.batch_norm(
                input, running_mean, running_var, weight, bias, False, momentum, eps
            )
        values = input.to(torch.promote_types(input.dtype, torch.float32))
        var, mean = torch.var_mean(values, [0, *range(2, input.ndim)], correction=0)
        local_count = 0 if self._weightless else input.numel() // input.shape[1]
        count, mean, var = _over_ranks(local_count, to_widest_float(mean), to_widest_float(var))

        if running_mean is not None and running_var is not None:
            with torch.no_grad():
                running_mean.lerp_(mean.to(running_mean.dtype), momentum)
                running_var.lerp_((var * count / (count - 1)).to(running_var.dtype), momentum)
        shape = (-1, *(1,) * (input.ndim - 2))
        gain = (var + eps).rsqrt() if weight is None else (var + eps).rsqrt() * weight
        output = (values - mean.to(values.dtype).view(shape)) * gain.to(values.dtype).view(shape)
        return (output if bias is None else output + bias.view(shape)).to(input.dtype)


def _over_ranks(local_count: int, mean: Tensor, var: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each channel's count, mean and variance over all ranks, given the local ones."""
    ones = torch.ones_like(mean)
    if mean.dtype == torch.float64:  # Only in float64 is E[x²] - E[x]² precise enough.
        count, total, squares = _Sum.apply(
            torch.stack([ones, mean, var + mean.square()]) * local_count
        )
        global_mean = total / count
        return count, global_mean, (squares / count - global_mean.square()).clamp(min=0)
    count, total = _Sum.apply(torch.stack([ones, mean]) * local_count)
    global_mean = total / count
    return (
        count,
        global_mean,
        _Sum.apply((var + (mean - global_mean).square()) * local_count) / count,
    )


class _Sum(torch.autograd.Function):
    """A differentiable all-reduce: the backward pass sums the ranks' gradients in the same way."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return _Sum.apply(*gradients)
