"""The optimizers that a recipe's key `optimizer` names."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch.optim import Optimizer

from truestep.errors import InputError


def named_optimizer(
    name: str,
    groups: list[dict[str, Any]],
    lr: float,
    *,
    momentum: float,
    nesterov: bool = False,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    rmsprop_eps: float = 1e-10,
) -> Optimizer:
    """Build the optimizer `name`. What has no argument here has MindCV's value.

    `momentum` applies to the SGD optimizers and to RMSProp. `betas` and `eps` apply to adam, adamw
    and adamw8bit.
    """
    if name == "adamw8bit":
        require_bitsandbytes("optimizer=adamw8bit")
    sgd = partial(torch.optim.SGD, momentum=momentum, nesterov=nesterov)
    kinds: dict[str, Callable[..., Optimizer]] = {
        "sgd": sgd,
        "momentum": sgd,
        "nesterov": partial(sgd, nesterov=True),
        "adam": partial(torch.optim.Adam, betas=betas, eps=eps),
        "adamw": partial(torch.optim.AdamW, betas=betas, eps=eps),
        "adamw8bit": partial(_imported, "bitsandbytes", "AdamW8bit", betas=betas, eps=eps),
        "adafactor": torch.optim.Adafactor,
        "lion": partial(_imported, "timm", "Lion", betas=(0.9, 0.99)),
        "rmsprop": partial(
            _imported, "timm", "RMSpropTF", alpha=0.9, eps=rmsprop_eps, momentum=momentum
        ),
        # The accumulators never fall below their initial 0.1, so no epsilon is needed.
        "adagrad": partial(torch.optim.Adagrad, initial_accumulator_value=0.1, eps=0),
        "lamb": partial(_imported, "timm", "Lamb", eps=1e-6, max_grad_norm=None),
        "nadam": torch.optim.NAdam,
        "adan": partial(_imported, "timm", "Adan", betas=(0.98, 0.92, 0.99)),
    }
    return kinds[name](groups, lr=lr)


def require_bitsandbytes(setting: str) -> None:
    """Raise an `InputError` that names `setting` if bitsandbytes is not installed."""
    if not find_spec("bitsandbytes"):
        raise InputError(
            f'{setting} needs bitsandbytes: pip install "path/to/truestep[bitsandbytes]"'
        )


def _imported(package: str, kind: str, /, *args: Any, **options: Any) -> Optimizer:
    """Build an optimizer of another package, which is imported only now because that is slow."""
    return getattr(import_module(f"{package}.optim"), kind)(*args, **options)
