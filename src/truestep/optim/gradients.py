"""A step's gradients, and the factor by which they have yet to be divided."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from truestep._support import private
from truestep._support.floats import widest_float_dtype
from truestep._support.private import local
from truestep._support.tensors import all_dense_fp32, all_local, strides_of, with_strides_of
from truestep._support.traces import is_readable, is_recording

_LARGE = 2**15

SumOverParts = Callable[[Tensor, list[Tensor]], Tensor]
"""A function (squared norms of this rank's shards, parameters) -> squared norms over all shards."""


class Gradients:
    """A step's gradients, with a pending division: the true gradients are `tensors / divisor`.

    Unscaling and clipping by the global norm only change the divisor. A fused optimizer applies it
    as it reads the gradients, which saves two passes over them.

    Attributes:
        candidates: All of the optimizers' parameters.
        parameters: The candidates that have a gradient.
        tensors: This rank's shard of each gradient, as a dense real view of `.grad`.
        divisor: A scalar tensor, or None for 1.
        dense_fp32: Whether all gradients are dense and in fp32, as the fused kernels need.
    """

    def __init__(
        self, candidates: list[Tensor], divisor: Tensor | None, device: torch.device
    ) -> None:
        self.candidates, self.divisor, self._device = candidates, divisor, device
        self._norms: Tensor | None = None
        self._sum_over_shards: SumOverParts | None = None
        self._collect()

    def _collect(self) -> None:
        self._norm: Tensor | None = None
        self.parameters = [p for p in self.candidates if p.grad is not None]
        gradients: list[Any] = [p.grad for p in self.parameters]
        self.dense_fp32 = all_dense_fp32(gradients)
        if self.dense_fp32 and strides_of(gradients) == strides_of(self.parameters):
            self.tensors = all_local(gradients)
        else:
            self.tensors = [_values(parameter) for parameter in self.parameters]

    def drop(self, parameters: Sequence[Tensor]) -> None:
        """Set these parameters' gradients to None, so that the optimizers leave them alone."""
        for parameter in parameters:
            parameter.grad = None
        if parameters:
            self._collect()

    def local_norms(self) -> Tensor:
        """Return the L2 norm of each of `tensors`, undivided, in float64 if the device has it."""
        widest = widest_float_dtype(self._device)
        if not self.tensors:
            return torch.zeros(0, dtype=widest, device=self._device)
        # The square of a float32 overflows from 2e19 on. A GPU sums in float64 at no extra cost.
        # A CPU takes five times as long, so it tries float32 first and checks for overflow.
        if is_readable(self.tensors[0]):
            norms = torch.stack(private.foreach_norm(self.tensors)).double()
            if torch.inf not in norms.tolist():
                return norms
        elif is_recording():  # Inductor fuses these with the kernels that make the gradients.
            return torch.stack([torch.linalg.vector_norm(t, dtype=widest) for t in self.tensors])
        return torch.stack(private.foreach_norm(self.tensors, 2, dtype=widest))

    def assume_shards(self, norms: Mapping[Tensor, Tensor], sum_over_shards: SumOverParts) -> None:
        """Declare that the gradients are sharded over ranks, and supply their unsharded norms.

        `norms` has each parameter's whole norm, before the division by `divisor`. `sum_over_shards`
        all-reduces squared norms, to compute them again if a clip by value changes them.
        """
        self._collect()
        self._sum_over_shards = sum_over_shards
        if self.parameters:
            self._norms = torch.stack([norms[parameter] for parameter in self.parameters])

    def norms(self) -> Tensor:
        """Return the L2 norm of each parameter's gradient over all shards, divided by `divisor`."""
        if self._norms is None:
            self._norms = self.local_norms()
            if self._sum_over_shards is not None and self.parameters:
                self._norms = self._sum_over_shards(self._norms.square(), self.parameters).sqrt()
        return self._norms if self.divisor is None else self._norms / self.divisor

    def norm(self) -> Tensor:
        """Return the gradients' global L2 norm, divided by `divisor`. The result is cached."""
        if self._norm is None:
            self._norm = self._quick_norm()
            self._is_norm_readable = self._norm is not None
        if self._norm is None:
            self._norm = torch.linalg.vector_norm(self.norms())
        return self._norm

    def is_norm_within(self, limit: float) -> bool:
        """Return whether the host knows, without any wait, that `norm` is at most `limit`."""
        norm: Any = self.norm()
        return self._is_norm_readable and norm.tolist() <= limit

    def _quick_norm(self) -> Tensor | None:
        """Return the global norm from dot products, which is faster on a CPU.

        The result is None on other devices, for gradients that are sharded or not dense fp32, and
        if the sum overflows.
        """
        is_whole = self.dense_fp32 and self._sum_over_shards is None
        if not (is_whole and self.tensors and is_readable(self.tensors[0])):
            return None
        small = [tensor for tensor in self.tensors if tensor.numel() < _LARGE]
        rows = [_flat(tensor) for tensor in self.tensors if tensor.numel() >= _LARGE]
        rows += [private.flatten_dense_tensors(small)] if small else []
        products: list[Any] = [row.dot(row).tolist() for row in rows]
        if (squares := sum(products)) == math.inf:
            return None
        norm = torch.scalar_tensor(math.sqrt(squares), dtype=torch.float64, device=self._device)
        return norm if self.divisor is None else norm / self.divisor

    def divide(self, divisor: Tensor) -> None:
        """Divide all gradients by a scalar lazily, by multiplying it into the pending `divisor`."""
        self.divisor = divisor if self.divisor is None else self.divisor * divisor
        self._norm = None

    def divide_each(self, divisors: Tensor) -> None:
        """Divide each gradient in place by its element of `divisors`."""
        if self.tensors:
            private.foreach_div_(self.tensors, divisors.unbind())
        self._norms = None if self._norms is None else self._norms / divisors
        self._norm = None

    def clamp(self, limit: float) -> None:
        """Apply the pending `divisor`, then clamp each element to `[-limit, limit]` in place."""
        self.apply_divisor()
        if self.tensors:
            private.foreach_clamp_min_(self.tensors, -limit)
            private.foreach_clamp_max_(self.tensors, limit)
        self._norms = self._norm = None

    def apply_divisor(self) -> None:
        """Divide by the pending `divisor` in place, so that each `.grad` is unscaled."""
        if self.divisor is not None and self.tensors:
            private.foreach_div_(self.tensors, self.divisor)
            self._norms = None if self._norms is None else self._norms / self.divisor
        self.divisor = None


def _flat(tensor: Tensor) -> Tensor:
    """Return the elements as a 1-D tensor in any order, without copying a channels-last tensor."""
    is_channels_last = tensor.ndim == 4 and not tensor.is_contiguous()
    return (tensor.permute(0, 2, 3, 1) if is_channels_last else tensor).reshape(-1)


def _values(parameter: Tensor) -> Tensor:
    """Return a dense, real, local view of the values of a parameter's gradient.

    `.grad` is first coalesced if it is sparse, or given the parameter's strides if it is dense.
    """
    gradient = parameter.grad
    assert gradient is not None
    if gradient.is_sparse:
        parameter.grad = gradient.coalesce()
        return private.sparse_values(parameter.grad)
    if gradient.stride() != parameter.stride():
        parameter.grad = gradient = with_strides_of(gradient, parameter)
    return torch.view_as_real(gradient) if gradient.is_complex() else local(gradient)
