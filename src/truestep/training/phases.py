"""Several objectives in one step, each with its own optimizer."""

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
from truestep.optim.rates import LearningRates, RateSource, schedulers_in
from truestep.optim.update import held_parameters, resolve_optimizers


@dataclasses.dataclass(frozen=True)
class Phase:
    """One of several updates in each step, such as a GAN's discriminator's.

    `create_trainer(network, {"d": Phase(...), "g": Phase(...)}, None)` runs them in that order on
    each step's batches. Each is clipped, scaled and skipped on its own.

    Args:
        objective: Anything that `loss` may be, most often an `Objective`.
        optimizer: One or several. The phase changes only their parameters.
        every: With k, the phase runs in steps k, 2k and so on.
        lr_schedule: In this phase's own updates. Unset, the trainer's applies.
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
    """A phase whose parts fit the network. A trainer without phases has one, named None."""

    name: str | None
    objective: BaseObjective
    optimizers: list[Optimizer]
    every: int
    lr_schedule: RateSource | None


def resolve_phases(
    network: nn.Module, loss: Any, optimizer: Any
) -> tuple[list[CheckedPhase], nn.Module | None]:
    """The phases that `loss` and `optimizer` ask for, and the modules of their losses as one."""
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
) -> str | None:
    """Give the trainer's `schedule` to the phases that have none. Returns the kinds in use.

    A scheduler goes to the phase whose optimizer it was built on. Any other schedule gives the
    rate of the first such phase's first group, and the other groups keep their ratios to it.
    """
    followers = [phase for phase in phases if phase.lr_schedule is None]
    if schedule is not None and not followers:
        raise InputError("lr_schedule has no effect, since each phase has its own. Leave it out.")
    schedulers = schedulers_in(schedule)
    optimizers = [optimizer for phase in followers for optimizer in phase.optimizers]
    if not all(scheduler.optimizer in optimizers for scheduler in schedulers):
        raise InputError("lr_schedule was built on another optimizer than the one given.")
    for phase, own_rates, done in zip(phases, rates, updates, strict=True):
        if phase.lr_schedule is not None:
            if own_rates.kind is None:
                own_rates.follow(phase.lr_schedule, done)
        elif schedulers:
            own_rates.follow(
                [s for s in schedulers if s.optimizer in phase.optimizers] or None, done
            )
        else:
            first_group = None if phase is followers[0] else optimizers[0].param_groups[0]
            own_rates.follow(schedule, done, first_group)
    return ", ".join(dict.fromkeys(filter(None, (own.kind for own in rates)))) or None
