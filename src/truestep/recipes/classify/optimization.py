"""The optimizers and schedules that the keys `optimizer` and `schedule` name."""

from typing import Any

from torch.optim import Optimizer

import truestep as ts
from truestep.recipes.classify.settings import ClassifySettings
from truestep.recipes.common.optimizers import named_optimizer
from truestep.recipes.common.warmup import warmed_up, warmup_stable_decay


def build_optimizer(
    groups: list[dict[str, Any]], s: ClassifySettings, eps: float = 1e-10
) -> Optimizer:
    """Build the optimizer that `s.optimizer` names, with MindCV's betas and epsilons.

    `eps` applies only to RMSProp.
    """
    return named_optimizer(
        s.optimizer, groups, s.lr, momentum=s.momentum, nesterov=s.nesterov, rmsprop_eps=eps
    )


def build_schedule(
    settings: ClassifySettings, steps_per_epoch: int, total_steps: int
) -> ts.schedules.Schedule:
    schedules = ts.schedules
    lr, warmup_steps = settings.lr, round(settings.warmup_epochs * steps_per_epoch)
    match settings.schedule:
        case "poly":
            return schedules.warmup_poly(
                lr,
                total_steps,
                warmup_steps=warmup_steps,
                start_lr=settings.warmup_start_lr,
                power=settings.power,
            )
        case "cosine":
            stair_steps = steps_per_epoch if settings.lr_epoch_stair else 1
            return warmed_up(
                lambda steps: schedules.stair(
                    schedules.cosine(lr, steps, min_lr=settings.min_lr), stair_steps
                ),
                total_steps,
                warmup_steps,
                overlap=settings.warmup_overlaps,
            )
        case "wsd":
            return warmup_stable_decay(lr, total_steps, warmup_steps, settings.cooldown)
        case "step":
            steps = [epoch * steps_per_epoch for epoch in settings.milestones]
            main = schedules.multi_step(lr, steps, decay_rate=settings.decay_rate)
        case "constant":
            main = schedules.constant(lr)
    return schedules.ramp(main, warmup_steps)
