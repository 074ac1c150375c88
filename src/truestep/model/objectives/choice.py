"""Turns the `loss` argument of `create_trainer` into an objective and its `Counting`."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from truestep.counting.counting import Counting
from truestep.counting.parts import Weight
from truestep.counting.rules import Rule, declared_rule, known_rule
from truestep.errors import InputError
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
            f"truestep.WholeStep, a truestep.CausalLM, a truestep.DPO or None, got {loss!r}."
        )
    return LossFunction(loss)


def counting_of(
    objective: BaseObjective, loss_weight: Callable[[Any], Weight] | None, said: set[str]
) -> Counting:
    """Return the `Counting` that gives the number of items in each of the objective's batches.

    It uses the count that the user declared or that is known for the loss, and otherwise reads the
    count from the passes. `said` holds the notices already given, so that none is repeated.
    """
    count, is_function = objective.count, isinstance(objective, LossFunction)
    summed = is_function and objective.reduction == "sum"  # type: ignore[attr-defined]
    rules: dict[str | None, Rule] = {}
    if loss_weight is not None:
        if count != "auto":
            raise InputError(
                f"loss_weight contradicts {type(objective).__name__}, which has its own count. "
                "Leave one of them out."
            )
        rules[None] = Rule("loss_weight", loss_weight, summed)
    elif isinstance(objective, LossFunction):
        if known := known_rule(objective.loss, summed, objective.target_of):
            rules[None] = known
    elif isinstance(count, Mapping):
        named = {name: each for name, each in count.items() if each != "auto"}
        rules = {name: declared_rule(f"count[{name!r}]", each) for name, each in named.items()}
    elif count != "auto":
        rules[None] = declared_rule("count", count)
    reads = not rules or (isinstance(count, Mapping) and "auto" in count.values())
    return Counting(rules, reads=reads, said=said)
