"""The cross-entropy of a linear layer's scores, computed for a few rows at a time."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from truestep._support.traces import is_readable
from truestep.devices.base import Device

_LEAST_SCORES = 2**22
"""A chunk has about as many scores (logits) as the weight has elements, but at least this many."""


class ScaleAndCap(NamedTuple):
    """A transform of a logit `s`: `s * scale`, or with a cap, `cap * tanh(s * scale / cap)`."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, scores: Tensor) -> Tensor:
        scaled = scores * self.scale
        return scaled if self.cap is None else (scaled / self.cap).tanh() * self.cap

    @classmethod
    def between(cls, given: Tensor, seen: Any) -> "ScaleAndCap | None":
        """Return the transform that turns the logits `given` into `seen`, or None if none does.

        `given` must have a logit that is too small for any cap to change, and one far above a cap.
        """
        if not isinstance(seen, Tensor) or seen.shape != given.shape:
            return None
        given, seen = given.flatten(), seen.to(given).flatten()
        least, most = given.abs().argmin(), given.argmax()
        scale, top = float(seen[least] / given[least]), float(seen[most])
        for transform in (cls(scale), cls(scale, top)):
            if scale and top and torch.allclose(seen, transform(given), rtol=1e-6, atol=0):
                return transform
        return None


def rows_in_chunk(classes: int, hidden: int) -> int:
    """Return the number of rows whose scores are computed at once, for a layer of this shape."""
    return max(hidden, _LEAST_SCORES // classes)


def cross_entropies(
    rows: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    counted: Tensor,
    transform: ScaleAndCap,
    dtype: torch.dtype,
    *,
    summed: bool = False,
) -> Tensor:
    """Return `cross_entropy(transform(linear(row)), label)` for each counted row, and else 0.

    `rows` is (N, hidden), `weight` is (classes, hidden), and `labels` and the mask `counted` are
    (N,). The matrix products run in `dtype`, and everything else in at least fp32. With `summed`,
    the result is the sum, which saves a matrix product if the weight trains.
    """
    operands, mask = (rows, weight, bias), counted
    wanted = [torch.is_grad_enabled() and t is not None and t.requires_grad for t in operands]
    # On a GPU the host would have to wait to learn how many rows there are.
    if drops_rows := is_readable(rows):
        rows, labels, counted = rows[mask], labels[mask], counted[mask]
    settings = (*transform, dtype, wanted, summed)
    losses = _CrossEntropies.apply(rows, weight, bias, labels, counted, *settings)
    if drops_rows and not summed:
        return losses.new_zeros(mask.shape).masked_scatter(mask, losses)
    return losses


class _CrossEntropies(torch.autograd.Function):
    """The autograd function of the chunked loss, which computes gradients in its forward pass.

    It does so while it has each chunk's scores, so that no matrix product runs twice. In two cases
    the backward pass computes the scores again instead. In fp16, the gradients would underflow
    without the loss scale. And if each row's loss has a separate factor, the weight's gradient
    needs those factors before it is summed over the rows.
    """

    @staticmethod
    def forward(  # type: ignore[override]
        ctx: Any,
        rows: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        counted: Tensor,
        scale: float,
        cap: float | None,
        dtype: torch.dtype,
        wanted: list[bool],
        summed: bool,
    ) -> Tensor:
        tensors = (rows, weight, bias, labels, counted)
        recomputes = dtype == torch.float16 or (not summed and (wanted[1] or wanted[2]))
        now = [False] * 3 if recomputes else wanted
        losses, *gradients = _in_chunks(*tensors, None, scale, cap, dtype, now)
        ctx.save_for_backward(*(tensors if recomputes else gradients))
        ctx.recomputes, ctx.summed, ctx.settings = recomputes, summed, (scale, cap, dtype, wanted)
        return losses.sum() if summed else losses

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        if ctx.recomputes:
            _, *gradients = _in_chunks(*ctx.saved_tensors, factor, *ctx.settings)
        elif not ctx.summed:
            gradients = [ctx.saved_tensors[0] * factor[:, None], None, None]
        elif torch.compiler.is_compiling():
            gradients = [gradient * factor for gradient in ctx.saved_tensors]
        else:
            gradients = [gradient.mul_(factor) for gradient in ctx.saved_tensors]
        pairs = zip(gradients, ctx.settings[-1], strict=True)
        return *(gradient if wanted else None for gradient, wanted in pairs), *[None] * 7


# This is a custom operator so that the compiler neither unrolls the loop nor keeps its chunks.
@torch.library.custom_op("truestep::chunked_cross_entropy", mutates_args=())
def _in_chunks(
    rows: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    counted: Tensor,
    factor: Tensor | None,
    scale: float,
    cap: float | None,
    dtype: torch.dtype,
    wanted: list[bool],
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return each row's loss, and their sum's gradients for the rows, the weight and the bias.

    `wanted` says which of the three gradients to compute. For them, the losses are multiplied by
    `factor`, which is a scalar or has a value for each row.
    """
    loss, grad_rows, grad_weight, grad_bias = _zeros(rows, weight, wanted)
    size = rows_in_chunk(*weight.shape)
    factors = counted.to(loss.dtype) * (scale if factor is None else scale * factor)
    computed = _product_dtype(rows.device, dtype)

    def operand(tensor: Tensor) -> Tensor:
        return tensor.to(dtype).to(computed)

    weight, bias = operand(weight), None if bias is None else operand(bias)
    for start in range(0, len(rows), size):
        part = slice(start, start + size)
        inputs, counts = operand(rows[part]), counted[part, None]
        targets = labels[part, None].where(counts, 0)
        with torch.autocast(rows.device.type, enabled=False):
            scores = F.linear(inputs, weight, bias).to(dtype).to(loss.dtype)
        if cap is not None:
            scores.mul_(scale / cap).tanh_().mul_(cap)
        elif scale != 1:
            scores.mul_(scale)
        log_probs = scores.log_softmax(1)
        loss[part] -= log_probs.gather(1, targets).where(counts, 0)[:, 0]
        if not any(wanted):
            del scores, log_probs
            continue

        grad_scores = log_probs.exp_().scatter_(1, targets, -1.0, reduce="add")
        if cap is not None:
            grad_scores.mul_(scores.div_(cap).square_().neg_().add_(1))
        del scores, log_probs
        grad_scores.mul_(factors[part, None])
        if wanted[2]:
            grad_bias += grad_scores.sum(0)
        grad_scores = operand(grad_scores)
        with torch.autocast(rows.device.type, enabled=False):
            if wanted[0]:
                grad_rows[part] = (grad_scores @ weight).to(dtype)
            if wanted[1] and dtype == grad_weight.dtype:
                grad_weight.addmm_(grad_scores.T, inputs)
            elif wanted[1]:
                grad_weight += (grad_scores.T @ inputs).to(dtype)
        del grad_scores
    return loss, grad_rows, grad_weight, grad_bias


@_in_chunks.register_fake
def _shapes(rows: Tensor, weight: Tensor, *others: Any) -> tuple[Tensor, ...]:
    return _zeros(rows, weight, wanted=others[-1])


def _product_dtype(location: torch.device, dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which to multiply `dtype` values: fp32 on a CPU that emulates `dtype`.

    Such a CPU multiplies many times faster in fp32.
    """
    is_emulated = location.type == "cpu" and dtype.itemsize == 2
    return torch.float32 if is_emulated and not Device(location).has_half_units(dtype) else dtype


def _zeros(rows: Tensor, weight: Tensor, wanted: list[bool]) -> tuple[Tensor, ...]:
    """Return zeros for the losses and the three gradients. An unwanted gradient is empty."""
    shapes = (rows.shape, weight.shape, weight.shape[:1])
    dtype = torch.promote_types(weight.dtype, torch.float32)
    sizes = [shape if each else (0,) for shape, each in zip(shapes, wanted, strict=True)]
    return tuple(rows.new_zeros(size, dtype=dtype) for size in [rows.shape[:1], *sizes])
