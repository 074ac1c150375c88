"""The update of `torch.optim.Muon`, with the rate and the skip flag as tensors.

    momentum += (1 - beta) * (gradient - momentum)
    weight = (1 - rate * decay) * weight - rate * factor(shape) * orthogonalised(momentum)

The orthogonalisation and the factor come from PyTorch, so the result is that of `Muon.step`.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from truestep._support import private


def muon_step(
    group: dict[str, Any],
    weights: list[Tensor],
    gradients: list[Tensor],
    momenta: list[Tensor],
    rate: Tensor,
    skip: Tensor,
) -> None:
    """Apply Muon's update to one group's weights and momenta in place, unless `skip` is 1.

    `rate` and `skip` are scalars on the device, and the host reads neither.
    """
    beta, is_skipped = group["momentum"], skip.bool()
    # A skipped step's gradient may be NaN. Using the momentum in its place changes nothing.
    gradients = [torch.where(is_skipped, m, g) for m, g in zip(momenta, gradients, strict=True)]
    private.foreach_lerp_(momenta, gradients, 1 - beta)
    if group["nesterov"]:
        private.foreach_lerp_(gradients, momenta, beta)
    private.foreach_mul_(weights, (1 - rate * group["weight_decay"]).masked_fill(is_skipped, 1))

    by_factor: dict[float, list[tuple[Tensor, Tensor]]] = defaultdict(list)
    for weight, scratch, momentum in zip(weights, gradients, momenta, strict=True):
        direction = private.newton_schulz(
            scratch if group["nesterov"] else momentum,
            *(group[key] for key in ("ns_coefficients", "ns_steps", "eps")),
        )
        factor = private.muon_rate(1.0, group["adjust_lr_fn"], weight.shape)
        by_factor[factor].append((weight, scratch.copy_(direction)))
    for factor, pairs in by_factor.items():
        private.fused_sgd_(
            [weight for weight, _ in pairs],
            [direction for _, direction in pairs],
            [],
            lr=rate * factor,
            found_inf=skip,
            weight_decay=0.0,
            momentum=0.0,
            dampening=0.0,
            nesterov=False,
            maximize=False,
            is_first_step=False,
        )
