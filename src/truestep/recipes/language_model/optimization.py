"""The optimizer and the schedule that the keys `optimizer` and `schedule` name."""

from functools import partial
from typing import Any

from torch import nn
from torch.optim import Optimizer

import truestep as ts
from truestep.recipes.common.optimizers import named_optimizer
from truestep.recipes.common.warmup import warmed_up, warmup_stable_decay
from truestep.recipes.language_model.settings import LanguageModelSettings


def build_optimizer(network: nn.Module, s: LanguageModelSettings, lr: float) -> Optimizer:
    """Build the optimizer of the network's trainable weights, which decays only the matrices."""
    trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
    groups: list[dict[str, Any]] = [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": s.weight_decay},
        {"params": [p for p in trained if p.ndim <= 1], "weight_decay": 0.0},
    ]
    groups = [group for group in groups if group["params"]]
    return named_optimizer(s.optimizer, groups, lr, momentum=s.momentum, betas=s.betas, eps=s.eps)


def build_schedule(s: LanguageModelSettings, lr: float, total_steps: int) -> ts.schedules.Schedule:
    """Build the schedule that warms up to `lr`, for a run of `total_steps`."""
    warmup_steps = total_steps * 3 // 100 if s.warmup_steps is None else s.warmup_steps
    if s.schedule == "wsd":
        return warmup_stable_decay(lr, total_steps, warmup_steps, s.cooldown)
    if s.schedule == "constant":
        return ts.schedules.ramp(ts.schedules.constant(lr), warmup_steps)
    falling = ts.schedules.cosine if s.schedule == "cosine" else ts.schedules.polynomial
    return warmed_up(
        partial(falling, lr, min_lr=s.min_lr), total_steps, warmup_steps, overlap=False
    )
