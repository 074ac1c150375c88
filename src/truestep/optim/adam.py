"""MindSpore's `Adam` and `AdamWeightDecay`, whose updates differ from PyTorch's Adam and AdamW."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from truestep._support import private, shards
from truestep._support.checks import check_number
from truestep.errors import InputError


class _RawMomentAdam(Optimizer):
    """The base of Adam variants that add `eps` before any bias correction.

    The update is `p -= lr * correction * m / (sqrt(v) + eps)`, with the uncorrected moments m and
    v. The class doesn't derive from `torch.optim.Adam`, so that it is never given to a fused
    kernel.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        check_number("lr", lr, least=0)
        check_number("eps", eps, least=0)
        check_number("weight_decay", weight_decay, least=0)
        if len(betas) != 2:
            raise InputError(f"betas must be a pair, such as (0.9, 0.999), got {betas!r}.")
        for index, beta in enumerate(betas):
            check_number(f"betas[{index}]", beta, least=0, below=1)
        defaults = {"lr": lr, "betas": tuple(betas), "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"amsgrad": amsgrad, "maximize": maximize})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient, and return the closure's loss, if any.

        Args:
            closure: An optional function that computes the loss and its gradients again.
        """
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            for params in shards.by_mesh(p for p in group["params"] if p.grad is not None):
                self._update(params, group)
        return loss

    def _update(self, params: list[Any], group: dict[str, Any]) -> None:
        grads = [p.grad.to_dense() if p.grad.is_sparse else p.grad for p in params]
        if group["maximize"]:
            grads = list(private.foreach_neg(grads))
        if group["weight_decay"]:
            grads = self._decay(params, grads, group)

        beta1, beta2 = group["betas"]
        means, squares = self._moments(params, "exp_avg"), self._moments(params, "exp_avg_sq")
        private.foreach_lerp_(means, grads, 1 - beta1)
        private.foreach_mul_(squares, beta2)
        private.foreach_addcmul_(squares, grads, grads, 1 - beta2)
        if group["amsgrad"]:
            latest, squares = squares, self._moments(params, "max_exp_avg_sq")
            private.foreach_maximum_(squares, latest)

        sizes = []
        for p in params:
            updates = self.state[p]["step"] = self.state[p].get("step", 0) + 1
            sizes.append(-float(group["lr"]) * self._correction(updates, beta1, beta2))
        roots = private.foreach_sqrt(squares)
        private.foreach_add_(roots, group["eps"])
        private.foreach_addcdiv_(params, means, roots, sizes)

    def _moments(self, params: list[Tensor], name: str) -> list[Tensor]:
        """Return each parameter's state tensor `name`, starting a missing one at zero."""
        for p in params:
            if name not in self.state[p]:
                self.state[p][name] = torch.zeros_like(p)
        return [self.state[p][name] for p in params]

    def _decay(
        self, params: list[Tensor], grads: list[Tensor], group: dict[str, Any]
    ) -> list[Tensor]:
        """Apply weight decay to the parameters or the gradients, and return the gradients."""
        raise NotImplementedError

    def _correction(self, updates: int, beta1: float, beta2: float) -> float:
        """Return the bias correction of the rate at a parameter's update number, counted from 1."""
        raise NotImplementedError


class MindSporeAdam(_RawMomentAdam):
    """Adam as in `mindspore.nn.Adam`, which adds `eps` before the bias correction.

    The update is `p -= lr * sqrt(1 - beta2^t) / (1 - beta1^t) * m / (sqrt(v) + eps)`, where m and v
    are the uncorrected moments and t counts updates from 1. PyTorch's Adam adds `eps` after it has
    corrected v. There is no `loss_scale` argument, because the trainer unscales the gradients.

    Args:
        params: The parameters, or parameter groups.
        lr: The learning rate.
        betas: The decay rates of m and v.
        eps: The term that is added to the denominator.
        weight_decay: The L2 penalty, which is added to the gradient as in PyTorch's Adam.
        amsgrad: Whether to use the largest v so far.
        maximize: Whether to maximize the loss instead of minimizing it.
    """

    def _decay(
        self, params: list[Tensor], grads: list[Tensor], group: dict[str, Any]
    ) -> list[Tensor]:
        return list(private.foreach_add(grads, params, alpha=group["weight_decay"]))

    def _correction(self, updates: int, beta1: float, beta2: float) -> float:
        return math.sqrt(1 - beta2**updates) / (1 - beta1**updates)


class AdamWeightDecay(_RawMomentAdam):
    """AdamW without bias correction, as in `mindspore.nn.AdamWeightDecay` and in BERT.

    The update is `p -= lr * (m / (sqrt(v) + eps) + weight_decay * p)`, where m and v are the
    uncorrected moments. The defaults are those of `torch.optim.Adam`.

    Args:
        params: The parameters, or parameter groups.
        lr: The learning rate.
        betas: The decay rates of m and v.
        eps: The term that is added to the denominator. Pass 1e-6 for MindSpore's default.
        weight_decay: The decoupled weight decay.
        amsgrad: Whether to use the largest v so far.
        maximize: Whether to maximize the loss instead of minimizing it.
    """

    def _decay(
        self, params: list[Tensor], grads: list[Tensor], group: dict[str, Any]
    ) -> list[Tensor]:
        private.foreach_mul_(params, 1 - float(group["lr"]) * group["weight_decay"])
        return grads

    def _correction(self, updates: int, beta1: float, beta2: float) -> float:
        return 1.0
