"""PyTorch's fused SGD, Adam and AdamW kernels, called with the divisor and the skip flag.

The kernels are called directly, on the optimizer's own state. `Optimizer.step` would leave SGD's
momentum uninitialised after a skipped first step, fail on a parameter whose first gradient comes
late, and miscompute in silence on state whose strides differ from the parameter's.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer
from torch.optim import optimizer as optimizer_module

from truestep.tensors import laid_out_like, local


def is_fusable(optimizer: Optimizer) -> bool:
    """Whether the kernels do all that `optimizer.step()` would."""
    step = vars(optimizer).get("step")
    return (
        type(optimizer) in (SGD, Adam, AdamW)
        and (step is None or hasattr(step, "_wrapped_by_lr_sched"))
        and not optimizer._optimizer_step_pre_hooks
        and not optimizer._optimizer_step_post_hooks
        and not optimizer_module._global_optimizer_pre_hooks
        and not optimizer_module._global_optimizer_post_hooks
        and all(map(_group_is_fusable, optimizer.param_groups))
    )


def _group_is_fusable(group: dict[str, Any]) -> bool:
    # With dampening, SGD's first update differs from the rest, and only the host could know
    # which one is the first.
    if group.get("dampening") or group.get("differentiable") or group.get("fused") is False:
        return False
    return all(
        p.grad is None or (p.dtype == torch.float32 and not p.grad.is_sparse)
        for p in group["params"]
    )


def fused_step(
    optimizer: Optimizer, rates: Sequence[Tensor], divisor: Tensor | None, skip: Tensor
) -> None:
    """Update with `.grad / divisor` at one rate for each group, unless `skip` is 1."""
    update = _sgd if isinstance(optimizer, SGD) else _adam
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        if parameters := [p for p in group["params"] if p.grad is not None]:
            states = [optimizer.state[p] for p in parameters]
            common = {"lr": rate, "grad_scale": divisor, "found_inf": skip}
            common |= {"weight_decay": group["weight_decay"], "maximize": group["maximize"]}
            update(group, parameters, states, common)
    optimizer._opt_called = True  # type: ignore[attr-defined]  # Or schedulers would warn.


def _moments(name: str, parameters: list[Tensor], states: list[dict[str, Any]]) -> list[Tensor]:
    moments = []
    for parameter, state in zip(parameters, states, strict=True):
        moment = state.get(name)
        if moment is None:
            moment = state[name] = torch.zeros_like(parameter)
        elif moment.stride() != parameter.stride():
            moment = state[name] = laid_out_like(moment, parameter)
        moments.append(local(moment))
    return moments


def _weights_and_gradients(parameters: list[Any]) -> tuple[list[Tensor], list[Tensor]]:
    return [local(p) for p in parameters], [local(p.grad) for p in parameters]


def _sgd(
    group: dict[str, Any], parameters: list[Tensor], states: list[Any], common: dict[str, Any]
) -> None:
    torch._fused_sgd_(
        *_weights_and_gradients(parameters),
        _moments("momentum_buffer", parameters, states) if group["momentum"] else [],
        momentum=group["momentum"],
        dampening=0.0,
        nesterov=group["nesterov"],
        is_first_step=False,
        **common,
    )


def _adam(
    group: dict[str, Any], parameters: list[Tensor], states: list[Any], common: dict[str, Any]
) -> None:
    skip = common["found_inf"]
    for state in states:
        if "step" not in state:
            state["step"] = torch.zeros_like(skip)
        elif state["step"].device != skip.device:
            state["step"] = state["step"].to(skip)
    steps = [state["step"] for state in states]
    torch._foreach_add_(steps, [1 - skip] * len(steps))
    kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
    kernel(
        *_weights_and_gradients(parameters),
        _moments("exp_avg", parameters, states),
        _moments("exp_avg_sq", parameters, states),
        _moments("max_exp_avg_sq", parameters, states) if group["amsgrad"] else [],
        steps,
        beta1=float(group["betas"][0]),
        beta2=float(group["betas"][1]),
        eps=group["eps"],
        amsgrad=group["amsgrad"],
        **common,
    )


def fused_lerp(averages: list[Tensor], values: list[Tensor], weight: Tensor, skip: Tensor) -> None:
    """`average += weight * (value - average)`, unless `skip` is 1.

    `_foreach_lerp_` takes neither a flag nor a weight that lives on the device. SGD does, and
    ascending along `value` with a weight decay of 1 is the same sum.
    """
    torch._fused_sgd_(
        averages,
        values,
        [],
        lr=weight,
        found_inf=skip,
        weight_decay=1.0,
        maximize=True,
        momentum=0.0,
        dampening=0.0,
        nesterov=False,
        is_first_step=False,
    )
