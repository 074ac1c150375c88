"""Phases: several objectives in one step, each with a separate optimizer."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from truestep._support.checks import check_count
from truestep.errors import InputError
from truestep.model.objectives.base import BaseObjective
from truestep.model.objectives.choice import as_objective
from truestep.model.objectives.figures import check_name
from truestep.optim.rates import LearningRates, RateSource, StepCount, schedulers_in
from truestep.optim.update import held_parameters, resolve_optimizers


@dataclasses.dataclass(frozen=True)
class Phase:
    """One of several optimizer updates within each step, such as that of a GAN's discriminator.

    `create_trainer(network, {"d": Phase(...), "g": Phase(...)}, None)` runs the phases in that
    order on each step's batches. Each phase is clipped, scaled and skipped separately, and its
    schedule and EMA count only its updates.

    A step's `loss`, `lr` and `grad_norm` are those of the first phase; the loss and the norm are
    NaN in a step in which that phase is not due. `skipped` says whether any phase was skipped.
    `terms` has each phase's loss under the phase's name, and its terms as `"phase/term"`.

    Args:
        objective: Anything that `loss` may be other than phases, most often an `Objective`.
        optimizer: One optimizer or a list. The phase changes only their parameters, and computes no
            gradient for the other phases' parameters.
        every: With `k`, the phase runs only in steps `k`, `2k` and so on.
        lr_schedule: This phase's schedule, in any form that `create_trainer` accepts. With `None`
            the trainer's `lr_schedule` applies.
    """

    objective: Any
    optimizer: Optimizer | Sequence[Optimizer]
    _: dataclasses.KW_ONLY
    every: int = 1
    lr_schedule: RateSource | None = None

    def __post_init__(self) -> None:
        as_objective(self.objective, "A phase's objective")
        check_count("every", self.every)


@dataclasses.dataclass(frozen=True)
class CheckedPhase:
    """One objective with its optimizers (a `Phase`), after validation against the network.

    A trainer that was given one loss, and no dict of phases, has one of these, whose name is None.
    """

    name: str | None
    objective: BaseObjective
    optimizers: list[Optimizer]
    every: int
    lr_schedule: RateSource | None


def resolve_phases(
    network: nn.Module, loss: Any, optimizer: Any
) -> tuple[list[CheckedPhase], nn.Module | None]:
    """Validate `create_trainer`'s `loss` and `optimizer`, and pair each objective with optimizers.

    Returns a `CheckedPhase` for each entry if `loss` is a dict of `Phase`, and otherwise one. Also
    returns the losses' modules that are outside the network, as one module, or None if none are.
    """
    given = _named_phases(loss, optimizer)
    objectives = {name: as_objective(phase.objective) for name, phase in given.items()}
    inside = set(network.modules())
    modules = [m for o in objectives.values() for m in o.modules() if m not in inside]
    modules = list(dict.fromkeys(modules))
    phases = [
        CheckedPhase(
            name,
            objectives[name],
            resolve_optimizers(phase.optimizer, [network, *modules]),
            phase.every,
            phase.lr_schedule,
        )
        for name, phase in given.items()
    ]
    _refuse_shared_parameters(phases, [network, *modules])
    return phases, nn.ModuleList(modules) if modules[1:] else next(iter(modules), None)


def _named_phases(loss: Any, optimizer: Any) -> Mapping[str | None, Phase]:
    if not isinstance(loss, Mapping | Phase):
        return {None: Phase(as_objective(loss), optimizer)}
    if isinstance(loss, Phase) or not loss or not all(isinstance(p, Phase) for p in loss.values()):
        raise TypeError(f"Phases must be a dict of name to truestep.Phase, got {loss!r}.")
    if optimizer is not None:
        raise InputError("Each phase has its own optimizer. Pass None as the trainer's.")
    for name in loss:
        check_name(name, "A phase's")
    return loss


def _refuse_shared_parameters(phases: list[CheckedPhase], owners: list[nn.Module]) -> None:
    names: dict[Tensor, str] = {p: name for owner in owners for name, p in owner.named_parameters()}
    phase_of: dict[Tensor, str | None] = {}
    for phase in phases:
        for parameter in (p for o in phase.optimizers for p in held_parameters(o)):
            if phase_of.setdefault(parameter, phase.name) != phase.name:
                raise InputError(
                    f"The phases {phase_of[parameter]!r} and {phase.name!r} share the parameter "
                    f"{names[parameter]!r}. Give each parameter to one phase's optimizer."
                )


def set_schedules(
    phases: Sequence[CheckedPhase],
    rates: Sequence[LearningRates],
    schedule: RateSource | None,
    updates: Sequence[int],
    count: StepCount | None = None,
) -> str | None:
    """Set the learning-rate schedule of each objective (phase), in its entry of `rates`.

    The trainer's `schedule` applies to the phases that have none. A scheduler goes to the phase
    whose optimizer it was built on. Any other schedule gives the rate of the first group of the
    first such phase, and the other groups keep their ratios to that group. `updates` is the number
    of updates that each phase has made so far, and `count` is the latest answer of `count_steps`.

    Returns:
        The schedulers' class names or "function", joined by commas, or None without a schedule.
    """
    followers = [phase for phase in phases if phase.lr_schedule is None]
    if schedule is not None and not followers:
        raise InputError("lr_schedule has no effect, since each phase has its own. Leave it out.")
    schedulers = schedulers_in(schedule)
    optimizers = [optimizer for phase in followers for optimizer in phase.optimizers]
    if not all(scheduler.optimizer in optimizers for scheduler in schedulers):
        raise InputError("lr_schedule was built on another optimizer than the one given.")
    for phase, phase_rates, done in zip(phases, rates, updates, strict=True):
        if phase.lr_schedule is not None:
            if phase_rates.kind is None:
                phase_rates.follow(phase.lr_schedule, done)
        elif schedulers:
            own = [s for s in schedulers if s.optimizer in phase.optimizers]
            phase_rates.follow(own or None, done, count=count)
        else:
            first_group = None if phase is followers[0] else optimizers[0].param_groups[0]
            phase_rates.follow(schedule, done, first_group, count)
    return ", ".join(dict.fromkeys(filter(None, (each.kind for each in rates)))) or None
