"""The floating-point operations (FLOPs) of PyTorch's matrix products, convolutions and attention.

A multiplication and an addition count as two. Elementwise operators and norms count as none.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_ATTENTION = ("flash", "efficient", "cudnn")


@functools.cache
def formulas() -> dict[Any, Callable[..., int]]:
    """Return, by operator, a function of its arguments and its result `out_val` that gives FLOPs.

    These are the formulas of `FlopCounterMode`, with those that it lacks, such as for a CPU's
    attention, and without its overcount of a grouped convolution's backward pass. Those of
    products are replaced too, since they take longer than a small layer does.
    """
    from torch.utils.flop_counter import flop_registry  # It imports Triton.

    aten = torch.ops.aten
    attention = [f"_scaled_dot_product_{kind}_attention" for kind in _ATTENTION]
    attention += ["_scaled_dot_product_flash_attention_for_cpu"]
    attention += ["_scaled_dot_product_fused_attention_overrideable"]
    by_name: dict[str, Callable[..., int]] = {
        **dict.fromkeys(("mm", "bmm", "_grouped_mm"), _product),
        **dict.fromkeys(("addmm", "addmm_", "baddbmm", "baddbmm_"), _added_product),
        "convolution_backward": _convolution_backward,
        "mkldnn_rnn_layer": _lstm_layer,
        "mkldnn_rnn_layer_backward": lambda *args, **_: 2 * _lstm_layer(*args),
        "_cudnn_rnn": _cudnn_rnn,
        "_cudnn_rnn_backward": lambda *args, **_: 2 * _cudnn_rnn(*args),
        **dict.fromkeys(attention, _attention),
        **dict.fromkeys((f"{name}_backward" for name in attention), _attention_backward),
    }
    return flop_registry | {getattr(aten, name): formula for name, formula in by_name.items()}


def flops_of(operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> int:
    """Return the FLOPs of one call of an operator's overload, or 0 if it has no formula."""
    formula = formulas().get(operator.overloadpacket)
    return formula(*args, **kwargs, out_val=result) if formula else 0


def _attention(query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> int:
    """Count the products with all keys and all values, as is usual even under a causal mask."""
    return 2 * math.prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1])


def _attention_backward(gradient: Tensor, *inputs: Any, **_: Any) -> int:
    """Count the four products of the gradients, but not the scores that a kernel computes again."""
    return 2 * _attention(*inputs)


def _convolution_backward(
    gradient: Tensor, input: Tensor, weight: Tensor, *rest: Any, **_: Any
) -> int:
    *_others, is_transposed, _padding, _groups, wanted = rest
    forward = 2 * (input if is_transposed else gradient).numel() * math.prod(weight.shape[1:])
    return forward * sum(wanted[:2])


def _product(left: Tensor, right: Tensor, *_: Any, **__: Any) -> int:
    """Count a product in which each row meets one matrix, as also in a mixture of experts."""
    rows = left[0] if left.ndim > right.ndim else left
    return 2 * rows.numel() * right.shape[-1]


def _added_product(summand: Tensor, *factors: Any, **_: Any) -> int:
    return _product(*factors)


def _lstm_layer(input: Tensor, of_input: Tensor, of_hidden: Tensor, *_: Any, **__: Any) -> int:
    return 2 * math.prod(input.shape[:-1]) * (of_input.numel() + of_hidden.numel())


def _cudnn_rnn(input: Tensor, weights: list[Tensor], *_: Any, **__: Any) -> int:
    return 2 * math.prod(input.shape[:-1]) * sum(w.numel() for w in weights if w.ndim == 2)
