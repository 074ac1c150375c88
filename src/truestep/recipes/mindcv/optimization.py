"""MindCV's optimizers, schedules and losses."""

import math
from functools import partial
from typing import Any

from timm.loss import JsdCrossEntropy
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer

import truestep as ts
from truestep.recipes.classify import optimization as classify_optimization
from truestep.recipes.mindcv.settings import MindCVSettings


def build_optimizer(groups: list[dict[str, Any]], s: MindCVSettings) -> Optimizer:
    """Build the optimizer as MindCV does: with default betas, and `eps` only for RMSProp."""
    if s.optimizer == "adam":
        return ts.optim.MindSporeAdam(groups, lr=s.lr)
    return classify_optimization.build_optimizer(groups, s, s.eps)


def build_schedule(s: MindCVSettings, steps_per_epoch: int) -> ts.schedules.Schedule:
    steps = s.epochs * steps_per_epoch
    if s.schedule == "one_cycle":
        return partial(_one_cycle, s.lr, s.min_lr, steps)
    if s.schedule == "cyclic":
        return partial(_triangles, s.lr, s.min_lr, max(steps // (2 * s.num_cycles), 1))
    return ts.schedules.mindcv(
        steps_per_epoch,
        s.schedule,
        lr=s.lr,
        num_epochs=s.epochs,
        min_lr=s.min_lr,
        warmup_epochs=s.warmup_epochs,
        warmup_factor=s.warmup_factor,
        decay_epochs=s.decay_epochs,
        decay_rate=s.decay_rate,
        milestones=s.milestones,
        num_cycles=s.num_cycles,
        cycle_decay=s.cycle_decay,
        lr_epoch_stair=s.lr_epoch_stair,
    )


def _one_cycle(lr: float, min_lr: float, steps: int, update: int) -> float:
    """Return the one-cycle learning rate at `update`.

    The rate rises along half a cosine from lr / 25 to `lr` over 30% of `steps`, and then falls
    along half a cosine to `min_lr`.
    """
    peak = 0.3 * steps - 1
    if update < peak:
        low, distance = lr / 25, 1 - update / peak
    else:
        low, distance = min_lr, min((update - peak) / (steps - 1 - peak), 1)
    return low + (lr - low) * (1 + math.cos(math.pi * distance)) / 2


def _triangles(lr: float, min_lr: float, rising_steps: int, update: int) -> float:
    """Return the cyclic learning rate at `update`: a triangle wave from `min_lr` up to `lr`."""
    return lr - (lr - min_lr) * abs(update / rising_steps % 2 - 1)


def build_loss(s: MindCVSettings) -> nn.Module:
    if s.loss == "ce" and s.reduction == "mean":
        return ts.CrossEntropy(
            s.label_smoothing, smooth_over=s.smooth_over, aux_factor=s.aux_factor
        )
    return _OtherLoss(s)


class _OtherLoss(nn.Module):
    """MindCV's other losses: summed cross-entropy, binary cross-entropy and Jensen-Shannon."""

    def __init__(self, s: MindCVSettings) -> None:
        super().__init__()
        self.kind, self.smoothing, self.reduction = s.loss, s.label_smoothing, s.reduction
        aux_factor = s.aux_factor if s.loss == "ce" else 0
        self.plain = ts.CrossEntropy(
            self.smoothing, smooth_over=s.smooth_over, aux_factor=aux_factor
        )
        self.consistency = JsdCrossEntropy(num_splits=3, alpha=12, smoothing=self.smoothing)

    def forward(self, output: Tensor | tuple[Tensor, ...], target: Tensor) -> Tensor:
        logits = output if isinstance(output, Tensor) else output[0]
        if self.kind == "bce":
            classes = logits.shape[1]
            soft = target if target.is_floating_point() else F.one_hot(target, classes).float()
            soft = soft * (1 - self.smoothing) + self.smoothing / classes
            return F.binary_cross_entropy_with_logits(logits, soft, reduction=self.reduction)
        has_views = len(logits) != len(target)  # in training, not in validation
        mean = self.consistency(logits, target) if has_views else self.plain(output, target)
        return mean * len(target) if self.reduction == "sum" else mean
