"""What the sinks of all devices share."""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any

from torch import Tensor

from truestep._support.attempts import Applied
from truestep._support.stateful import Stateful
from truestep._support.traces import Untraceable
from truestep._support.tree import items_of
from truestep.counting.parts import Weight
from truestep.step.guard import StepOutput
from truestep.step.plan import StepItems, StepPlan
from truestep.step.step import Step

logger = logging.getLogger("truestep")

WARM_UP = 3
"""How many eager steps a batch shape gets before its graph is used."""

MOST_GRAPHS = 4
"""The most graphs of one step. Further batch shapes run eagerly."""

MOST_CHANGES = 24
"""The sink turns itself off after this many steps in a row that each found something changed."""

DRAWS_ON_HOST = "the network draws random numbers on the host"
ALWAYS_CHANGED = "something that a graph has fixed is changed between all steps"


class Sink(Stateful):
    """The base class of what runs a `Step` under `sink=True`. This class runs it eagerly."""

    def __init__(self, step: Step) -> None:
        self._step = step

    def __call__(self, plan: StepPlan) -> StepOutput:
        return self._step(plan)

    def remedy(self, error: Exception) -> Applied | None:
        """If recording or replaying the step has caused `error`, run a retry in another way."""
        return None


def say_why_not(reason: str) -> None:
    logger.warning("sink=True: steps run eagerly, because %s.", reason)


def changed_by_python(name: str) -> str:
    return f"{name} is changed by Python code, which a replay does not run"


def reads_unwatched(name: str) -> str:
    return f"the passes can read {name}, whose changes a replay would miss"


def with_counts(plan: StepPlan, convert: Callable[[Weight], Any]) -> StepPlan:
    """Return the plan with `convert` applied to its shares and counts.

    A graph must read those from tensors, since each step may have others.
    """
    passes = [
        each._replace(
            shares=[share if share is None else convert(share) for share in each.shares],
            counts=list(map(convert, each.counts)),
        )
        for each in plan.passes
    ]
    # The other fields are read only by several ranks, and by optimizers that watch the passes.
    items = [StepItems(convert(each.total), 1.0, 1.0, 1.0) for each in plan.items]
    return dataclasses.replace(plan, passes=passes, items=items)


def counts_in(plan: StepPlan) -> list[Weight]:
    """Return the plan's shares and counts, in the order in which `with_counts` converts them."""
    counts = [n for each in plan.passes for n in (*each.shares, *each.counts) if n is not None]
    return counts + [each.total for each in plan.items]


def outline(plan: StepPlan) -> list[Any]:
    """Return all that a graph has fixed of a step's batches. Raise `Untraceable` if none can."""
    return [
        (_outline(each.batch), [share is None for share in each.shares], each.samples)
        for each in plan.passes
    ]


def _outline(value: Any) -> Any:
    if isinstance(value, Tensor):
        return tuple(value.shape), value.stride(), value.dtype
    if isinstance(value, int | float | str | None):
        return value
    items, attributes = items_of(value), getattr(value, "__dict__", ())
    if items is None or (dataclasses.is_dataclass(value) and len(attributes) > len(items)):
        raise Untraceable("a batch holds an object other than tensors, numbers and text")
    return type(value).__name__, [(key, _outline(item)) for key, item in items]
