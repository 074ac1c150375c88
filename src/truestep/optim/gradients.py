"""A step's gradients, and the factor by which they have yet to be divided."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from truestep._support import private
from truestep._support.floats import widest_float_dtype
from truestep._support.private import local
from truestep._support.tensors import all_dense_fp32, all_local, strides_of, with_strides_of

_LARGE = 2**15

SumOverParts = Callable[[Tensor, list[Tensor]], Tensor]
"""From this rank's squared norm of each parameter's gradient, those of the whole gradients."""


class Gradients:
    """The gradients of a step. The true ones are `tensors` over `divisor`.

    Unscaling and clipping by norm only change the divisor. A fused optimizer applies it as it
    reads the gradients, which saves two passes over them.

    Attributes:
        candidates: The optimizers' parameters.
        parameters: Those that have a gradient.
        tensors: This rank's part of each gradient, as real and dense values, in place.
        divisor: A scalar, or None for 1.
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
        """Take these parameters' gradients away."""
        for parameter in parameters:
            parameter.grad = None
        if parameters:
            self._collect()

    def local_norms(self) -> Tensor:
        """The norm of each of `tensors`, in float64 where the device has that."""
        widest = widest_float_dtype(self._device)
        if not self.tensors:
            return torch.zeros(0, dtype=widest, device=self._device)
        # Squares of finite float32 values overflow from 2e19 on. float64 costs a GPU nothing
        # here. It costs a CPU five times the time, but there the result is free to look at.
        if self._device.type == "cpu":
            norms = torch.stack(private.foreach_norm(self.tensors)).double()
            if torch.inf not in norms.tolist():
                return norms
        return torch.stack(private.foreach_norm(self.tensors, 2, dtype=widest))

    def assume_shards(self, norms: Mapping[Tensor, Tensor], sum_over_shards: SumOverParts) -> None:
        """Take each parameter's whole norm from a collective that carried it along."""
        self._collect()
        self._sum_over_shards = sum_over_shards
        if self.parameters:
            self._norms = torch.stack([norms[parameter] for parameter in self.parameters])

    def norms(self) -> Tensor:
        """The norm of each true gradient, over all shards."""
        if self._norms is None:
            self._norms = self.local_norms()
            if self._sum_over_shards is not None and self.parameters:
                self._norms = self._sum_over_shards(self._norms.square(), self.parameters).sqrt()
        return self._norms if self.divisor is None else self._norms / self.divisor

    def norm(self) -> Tensor:
        """The norm over all true gradients. The step and a clip both ask, so it is kept."""
        if self._norm is None:
            self._norm = self._quick_norm()
        if self._norm is None:
            self._norm = torch.linalg.vector_norm(self.norms())
        return self._norm

    def _quick_norm(self) -> Tensor | None:
        """On a CPU: a dot product for each large gradient, and one for all the small ones."""
        is_whole = self.dense_fp32 and self._sum_over_shards is None
        if not (is_whole and self.tensors and self._device.type == "cpu"):
            return None
        small = [tensor for tensor in self.tensors if tensor.numel() < _LARGE]
        rows = [_flat(tensor) for tensor in self.tensors if tensor.numel() >= _LARGE]
        rows += [private.flatten_dense_tensors(small)] if small else []
        norm = torch.stack([row.dot(row) for row in rows]).sum(dtype=torch.float64).sqrt_()
        if norm.tolist() == torch.inf:
            return None
        return norm if self.divisor is None else norm / self.divisor

    def divide(self, divisor: Tensor) -> None:
        self.divisor = divisor if self.divisor is None else self.divisor * divisor
        self._norm = None

    def divide_each(self, divisors: Tensor) -> None:
        if self.tensors:
            private.foreach_div_(self.tensors, divisors.unbind())
        self._norms = None if self._norms is None else self._norms / divisors
        self._norm = None

    def clamp(self, limit: float) -> None:
        self.apply_divisor()
        if self.tensors:
            private.foreach_clamp_min_(self.tensors, -limit)
            private.foreach_clamp_max_(self.tensors, limit)
        self._norms = self._norm = None

    def apply_divisor(self) -> None:
        """Make `tensors`, and so each parameter's `.grad`, the true gradients."""
        if self.divisor is not None and self.tensors:
            private.foreach_div_(self.tensors, self.divisor)
            self._norms = None if self._norms is None else self._norms / self.divisor
        self.divisor = None


def _flat(tensor: Tensor) -> Tensor:
    is_channels_last = tensor.ndim == 4 and not tensor.is_contiguous()
    return (tensor.permute(0, 2, 3, 1) if is_channels_last else tensor).reshape(-1)


def _values(parameter: Tensor) -> Tensor:
    gradient = parameter.grad
    assert gradient is not None
    if gradient.is_sparse:
        parameter.grad = gradient.coalesce()
        return private.sparse_values(parameter.grad)
    if gradient.stride() != parameter.stride():
        parameter.grad = gradient = with_strides_of(gradient, parameter)
    return torch.view_as_real(gradient) if gradient.is_complex() else local(gradient)
