"""From the `loss` of `create_trainer` to an objective."""

import copy
from typing import Any

from truestep.model.objectives.base import BaseObjective
from truestep.model.objectives.plain import LossFunction, NetworkLoss


def as_objective(loss: Any, option: str = "loss") -> BaseObjective:
    if isinstance(loss, BaseObjective):
        return copy.copy(loss)
    if loss is None:
        return NetworkLoss()
    if isinstance(loss, type) or not callable(loss):
        raise TypeError(
            f"{option} must be a function or module of (output, target), a truestep.Objective, a "
            f"truestep.WholeStep, a truestep.CausalLM or None, got {loss!r}."
        )
    return LossFunction(loss)
