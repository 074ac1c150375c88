"""The optimizers that the key `optimizer` names."""

from collections.abc import Callable
from functools import partial
from typing import Any

import timm.optim
import torch
from torch.optim import Optimizer

from truestep.recipes.classify.settings import ClassifySettings


def build_optimizer(
    groups: list[dict[str, Any]], s: ClassifySettings, eps: float = 1e-10
) -> Optimizer:
    """Betas and epsilons are those that MindCV's files train with. `eps` is RMSProp's."""
    sgd = partial(torch.optim.SGD, momentum=s.momentum, nesterov=s.nesterov)
    kinds: dict[str, Callable[..., Optimizer]] = {
        "sgd": sgd,
        "momentum": sgd,
        "nesterov": partial(sgd, nesterov=True),
        "adam": torch.optim.Adam,
        "adamw": torch.optim.AdamW,
        "lion": partial(timm.optim.Lion, betas=(0.9, 0.99)),
        "rmsprop": partial(timm.optim.RMSpropTF, alpha=0.9, eps=eps, momentum=s.momentum),
        # The sums never fall below their start, so they need no epsilon.
        "adagrad": partial(torch.optim.Adagrad, initial_accumulator_value=0.1, eps=0),
        "lamb": partial(timm.optim.Lamb, eps=1e-6, max_grad_norm=None),
        "nadam": torch.optim.NAdam,
        "adan": partial(timm.optim.Adan, betas=(0.98, 0.92, 0.99)),
    }
    return kinds[s.optimizer](groups, lr=s.lr)
