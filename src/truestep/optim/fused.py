"""Fused SGD, Adam and AdamW updates, and Muon's, which unscale and skip on the device.

The kernels are called directly, on `optimizer.state`. `Optimizer.step` would leave SGD's
momentum uninitialised after a skipped first step, fail on a parameter whose first gradient comes
late, and give wrong results on state whose strides differ from the parameter's.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Muon, Optimizer

from truestep._support import private
from truestep._support.stateful import Write
from truestep._support.tensors import all_local, strides_of, with_strides_of
from truestep.optim.muon import muon_step


def is_fusable(optimizer: Optimizer) -> bool:
    """Return whether the fused kernels would do all that `optimizer.step()` does."""
    return (
        (type(optimizer) in (SGD, Adam, AdamW) or _is_whole_muon(optimizer))
        and private.has_plain_step(optimizer)
        and all(map(_group_is_fusable, optimizer.param_groups))
    )


def _is_whole_muon(optimizer: Optimizer) -> bool:
    """Return whether this is PyTorch's Muon and no parameter is sharded.

    Muon orthogonalises whole matrices, so it can't work on each rank's shard separately.
    """
    parameters = (p for group in optimizer.param_groups for p in group["params"])
    return type(optimizer) is Muon and not any(map(private.is_sharded, parameters))


def _group_is_fusable(group: dict[str, Any]) -> bool:
    # With dampening, SGD's first update differs from the rest, and only the host could know
    # which one is the first.
    return not (
        group.get("dampening") or group.get("differentiable") or group.get("fused") is False
    )


def fused_writes(
    optimizer: Optimizer, rates: Sequence[Tensor], divisor: Tensor | None, skip: Tensor
) -> list[Write]:
    """Return the kernel calls that make the optimizer's update, without making them yet.

    They use `.grad / divisor` and one of `rates` for each group, and do nothing if `skip` is 1.
    """
    writes = []
    update = {SGD: _sgd, Muon: _muon}.get(type(optimizer), _adam)
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        if parameters := [p for p in group["params"] if p.grad is not None]:
            common = {"lr": rate, "grad_scale": divisor, "found_inf": skip}
            common |= {"weight_decay": group["weight_decay"], "maximize": group.get("maximize")}
            writes += update(group, _Operands(optimizer, parameters), common)
    private.mark_stepped(optimizer)
    return writes


class _Operands:
    """The tensor lists that a fused kernel takes for one group: weights, gradients and state."""

    def __init__(self, optimizer: Optimizer, parameters: list[Any]) -> None:
        self._parameters, self._strides = parameters, strides_of(parameters)
        self._states = list(map(optimizer.state.__getitem__, parameters))
        self.weights = all_local(parameters)
        self.gradients = all_local([p.grad for p in parameters])

    def moments(self, name: str) -> list[Tensor]:
        """Return each parameter's state tensor `name`, laid out like it and starting at zero."""
        moments: list[Any] = [state.get(name) for state in self._states]
        if type(None) in map(type, moments) or strides_of(moments) != self._strides:
            for parameter, state, moment in zip(
                self._parameters, self._states, moments, strict=True
            ):
                moment = torch.zeros_like(parameter) if moment is None else moment
                state[name] = with_strides_of(moment, parameter)
            moments = [state[name] for state in self._states]
        return all_local(moments)

    def steps(self, like: Tensor) -> list[Tensor]:
        """Return each parameter's Adam step counter, on the device of `like`, starting at zero."""
        for state in self._states:
            if "step" not in state:
                state["step"] = torch.zeros_like(like)
        if not like.is_cpu:  # `Optimizer.step` and `load_state_dict` leave them on the host.
            for state in self._states:
                if state["step"].is_cpu:
                    state["step"] = state["step"].to(like)
        return [state["step"] for state in self._states]


def _sgd(group: dict[str, Any], operands: _Operands, common: dict[str, Any]) -> list[Write]:
    update = partial(
        private.fused_sgd_,
        operands.weights,
        operands.gradients,
        operands.moments("momentum_buffer") if group["momentum"] else [],
        momentum=group["momentum"],
        dampening=0.0,
        nesterov=group["nesterov"],
        is_first_step=False,
        **common,
    )
    return [update]


def _adam(group: dict[str, Any], operands: _Operands, common: dict[str, Any]) -> list[Write]:
    steps = operands.steps(like=common["found_inf"])
    count = partial(private.foreach_add_, steps, [torch.rsub(common["found_inf"], 1)] * len(steps))
    update = partial(
        private.fused_adamw_ if group["decoupled_weight_decay"] else private.fused_adam_,
        operands.weights,
        operands.gradients,
        operands.moments("exp_avg"),
        operands.moments("exp_avg_sq"),
        operands.moments("max_exp_avg_sq") if group["amsgrad"] else [],
        steps,
        beta1=float(group["betas"][0]),
        beta2=float(group["betas"][1]),
        eps=group["eps"],
        amsgrad=group["amsgrad"],
        **common,
    )
    return [count, update]


def _muon(group: dict[str, Any], operands: _Operands, common: dict[str, Any]) -> list[Write]:
    if common["grad_scale"] is not None:
        private.foreach_div_(operands.gradients, common["grad_scale"])
    tensors = operands.weights, operands.gradients, operands.moments("momentum_buffer")
    return [partial(muon_step, group, *tensors, common["lr"], common["found_inf"])]


def fused_lerp(averages: list[Tensor], values: list[Tensor], weight: Tensor, skip: Tensor) -> Write:
    """Return a call that does `average += weight * (value - average)`, unless `skip` is 1.

    `_foreach_lerp_` takes neither a skip flag nor a weight on the device. Fused SGD takes both, and
    with `value` as the gradient, `maximize` and a weight decay of 1 it computes the same.
    """
    return partial(
        private.fused_sgd_,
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
