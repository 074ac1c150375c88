"""Learning-rate schedules: pure functions from the update number, counted from 0, to a rate.

A "step" in an argument's name is an applied update, so a skipped step doesn't move a schedule. A
schedule has no state to save. It gives the first parameter group's rate, and the other groups keep
their ratio to that group. `trainer.count_steps(epochs, data)` gives a run's length. Under
`lr_schedule_interval="progress"` lengths and milestones are shares of a run of length 1, as in
`wsd(lr, 1, 0.1, 0.2)` or `warmup(cosine(lr, 0.95), 0.05)`.

The basic shapes can be wrapped in `warmup`, `ramp` and `stair`:

    warmup(cosine(0.4, decay_steps=total - 500), warmup_steps=500)

`mindcv`, `warmup_step`, `warmup_cosine`, `warmup_poly`, `drop`, `gru`, `thor_rate` and
`thor_damping` are the schedules of published recipes.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from truestep._support.checks import check_count, check_number
from truestep.errors import InputError, did_you_mean

__all__ = [
    "Schedule",
    "constant",
    "cosine",
    "cosine_annealing",
    "drop",
    "exponential",
    "gru",
    "mindcv",
    "multi_step",
    "noam",
    "piecewise",
    "polynomial",
    "ramp",
    "stair",
    "step_decay",
    "thor_damping",
    "thor_rate",
    "warmup",
    "warmup_cosine",
    "warmup_poly",
    "warmup_step",
    "wsd",
]

Schedule: TypeAlias = Callable[[Any], float]
"""A function from the update number, counted from 0, or the share of the run, to the rate."""


def constant(lr: float) -> Schedule:
    """Return a schedule that gives the same rate at every update.

    Args:
        lr: The rate.
    """
    check_number("lr", lr, least=0)
    return lambda step: lr


def cosine_annealing(lr: float, decay_steps: float, *, min_lr: float = 0.0) -> Schedule:
    """Return a cosine that falls from `lr` to `min_lr` and then rises again, without end.

    It matches PyTorch's `CosineAnnealingLR` and Paddle's `CosineAnnealingDecay`. For a rate that
    stays at `min_lr`, use `cosine`.

    Args:
        lr: The first and highest rate.
        decay_steps: The number of updates from `lr` down to `min_lr`.
        min_lr: The lowest rate.
    """
    check_number("lr", lr, least=0)
    check_number("min_lr", min_lr, least=0)
    _check_length("decay_steps", decay_steps)
    return lambda step: min_lr + (lr - min_lr) * (1 + math.cos(math.pi * step / decay_steps)) / 2


def cosine(
    lr: float, decay_steps: float, *, min_lr: float = 0.0, cycles: int = 1, cycle_decay: float = 1.0
) -> Schedule:
    """Return a schedule that falls along half a cosine from `lr` to `min_lr`, and stays there.

    Args:
        lr: The first rate.
        decay_steps: The number of updates that one fall takes.
        min_lr: The rate at the end of each fall, and after the last.
        cycles: How many falls there are. Each further one restarts from a peak.
        cycle_decay: Each cycle's peak as a multiple of the previous peak.
    """
    check_number("lr", lr, least=0)
    check_number("min_lr", min_lr, least=0)
    check_number("cycle_decay", cycle_decay, least=0)
    check_count("cycles", cycles)
    shape = cosine_annealing(1.0, decay_steps)

    def schedule(step: int) -> float:
        cycle, step_in_cycle = divmod(step, decay_steps)
        if cycle >= cycles:
            return min_lr
        return min_lr + (lr * cycle_decay**cycle - min_lr) * shape(step_in_cycle)

    return schedule


def polynomial(
    lr: float, decay_steps: float, *, power: float = 1.0, min_lr: float = 0.0, cycle: bool = False
) -> Schedule:
    """Return the schedule `min_lr + (lr - min_lr) * (1 - step / decay_steps) ** power`.

    Args:
        lr: The first rate.
        decay_steps: The number of updates from `lr` down to `min_lr`.
        power: The exponent. 1 is linear, and segmentation's "poly" schedule has 0.9.
        min_lr: The rate from `decay_steps` on.
        cycle: As in Paddle: whenever the end is passed, move it to the next multiple of
            `decay_steps`, so that the rate jumps up and falls again.
    """
    check_number("lr", lr, least=0)
    check_number("power", power, least=0)
    check_number("min_lr", min_lr, least=0)
    _check_length("decay_steps", decay_steps)

    def schedule(step: int) -> float:
        end = decay_steps * max(math.ceil(step / decay_steps), 1) if cycle else decay_steps
        return min_lr + (lr - min_lr) * max(1 - step / end, 0) ** power

    return schedule


def exponential(lr: float, decay_steps: float, *, decay_rate: float) -> Schedule:
    """Return the smooth decay `lr * decay_rate ** (step / decay_steps)`.

    Args:
        lr: The first rate.
        decay_steps: The number of updates over which the rate changes by a factor of `decay_rate`.
        decay_rate: That factor.
    """
    check_number("lr", lr, least=0)
    check_number("decay_rate", decay_rate, least=0)
    _check_length("decay_steps", decay_steps)
    return lambda step: lr * decay_rate ** (step / decay_steps)


def step_decay(lr: float, decay_steps: float, *, decay_rate: float = 0.1) -> Schedule:
    """Return a schedule that multiplies the rate by `decay_rate` after every `decay_steps`.

    Args:
        lr: The first rate.
        decay_steps: The number of updates between two drops.
        decay_rate: The factor of each drop.
    """
    return stair(exponential(lr, decay_steps, decay_rate=decay_rate), decay_steps)


def piecewise(rates: Sequence[float], milestone_steps: Sequence[float]) -> Schedule:
    """Return a schedule that holds each of `rates` until the next milestone.

    Args:
        rates: One more rate than there are milestones. The last holds to the end of training.
        milestone_steps: The update numbers, in rising order, at which the next rate begins.
    """
    rates, milestones = list(rates), list(milestone_steps)
    for rate in rates:
        check_number("Each rate", rate, least=0)
    for milestone in milestones:
        _check_length("Each milestone's step", milestone, least=0)
    if len(rates) != len(milestones) + 1:
        raise InputError(
            f"piecewise needs one more rate than milestones, got {len(rates)} rates and "
            f"{len(milestones)} milestones. The last rate holds on, so leave out its end."
        )
    if any(earlier > later for earlier, later in itertools.pairwise(milestones)):
        raise InputError(f"Milestones must be in rising order, got steps {milestones}.")
    return lambda step: rates[bisect.bisect_right(milestones, step)]


def multi_step(lr: float, milestone_steps: Sequence[float], *, decay_rate: float = 0.1) -> Schedule:
    """Return a schedule that multiplies the rate by `decay_rate` at each milestone.

    Args:
        lr: The first rate.
        milestone_steps: The update numbers, in rising order, at which the rate drops.
        decay_rate: The factor of each drop.
    """
    check_number("lr", lr, least=0)
    check_number("decay_rate", decay_rate, least=0)
    return piecewise([lr * decay_rate**i for i in range(len(milestone_steps) + 1)], milestone_steps)


def wsd(lr: float, total_steps: float, warmup_steps: float, decay_steps: float) -> Schedule:
    """Return the warmup-stable-decay schedule: a line from 0 to `lr`, a hold, and a line to 0.

    The rates before the decay don't depend on `total_steps`. So a run can be extended, or cooled
    down from any checkpoint, as if that had been planned from the start. Under
    `lr_schedule_interval="progress"`, the lengths are shares of a `total_steps` of 1.

    Args:
        lr: The rate that is held.
        total_steps: The update number at which the rate reaches 0.
        warmup_steps: The number of updates that the rise takes.
        decay_steps: The number of updates that the fall takes.
    """
    check_number("lr", lr, least=0)
    check_number("total_steps", total_steps, above=0)
    check_number("warmup_steps", warmup_steps, least=0)
    check_number("decay_steps", decay_steps, least=0)
    if (both := warmup_steps + decay_steps) > total_steps and not math.isclose(both, total_steps):
        raise InputError(
            f"warmup_steps={warmup_steps} and decay_steps={decay_steps} together exceed "
            f"total_steps={total_steps}. Shorten one of them."
        )

    def schedule(step: float) -> float:
        if step < warmup_steps:
            return lr * step / warmup_steps
        left = max(total_steps - step, 0)
        return lr * left / decay_steps if left < decay_steps else lr

    return schedule


def noam(lr: float, warmup_steps: int, *, width: int, first_step: int = 1) -> Schedule:
    """Return the schedule of "Attention Is All You Need": a linear rise, then a 1 / sqrt decay.

    The rate is `lr / sqrt(width) * min(t ** -0.5, t * warmup_steps ** -1.5)`, where `t = step +
    first_step`.

    Args:
        lr: A factor on the whole schedule. The paper has 1.
        warmup_steps: The value of t at which the rate peaks.
        width: The model's hidden size, `d_model`.
        first_step: The value of t at the first update. Paddle's `NoamDecay` has 0.
    """
    check_number("lr", lr, least=0)
    check_count("warmup_steps", warmup_steps)
    check_count("width", width)
    check_count("first_step", first_step, least=0)

    def schedule(step: int) -> float:
        t = step + first_step
        return lr * width**-0.5 * (t * warmup_steps**-1.5 if t < warmup_steps else t**-0.5)

    return schedule


def warmup(schedule: Schedule, warmup_steps: float, *, start_factor: float = 0.0) -> Schedule:
    """Return a schedule that rises linearly to `schedule(0)`, and then runs `schedule`.

    Args:
        schedule: The schedule that follows, delayed by `warmup_steps`.
        warmup_steps: The number of updates that the rise takes.
        start_factor: The first rate, as a multiple of `schedule(0)`.
    """
    _check_schedule(schedule)
    _check_length("warmup_steps", warmup_steps, least=0)
    check_number("start_factor", start_factor, least=0)

    def warmed(step: int) -> float:
        if step >= warmup_steps:
            return schedule(step - warmup_steps)
        return schedule(0) * (start_factor + (1 - start_factor) * step / warmup_steps)

    return warmed


def ramp(schedule: Schedule, warmup_steps: float) -> Schedule:
    """Return `schedule` with its first rates replaced by a linear rise.

    During the rise, the rate is `schedule(0) * (step + 1) / warmup_steps`. Unlike `warmup`, it
    doesn't start at 0 and doesn't delay the schedule. If `warmup_steps` is a share of the run
    (below 1), the rise is `schedule(0) * step / warmup_steps`.

    Args:
        schedule: The schedule to modify.
        warmup_steps: The number of updates whose rates are replaced.
    """
    _check_schedule(schedule)
    _check_length("warmup_steps", warmup_steps, least=0)
    ahead = 1 if warmup_steps >= 1 else 0
    return lambda step: (
        schedule(0) * (step + ahead) / warmup_steps if step < warmup_steps else schedule(step)
    )


def stair(schedule: Schedule, every_steps: float) -> Schedule:
    """Return a schedule that samples `schedule` every `every_steps`, and holds the rate between.

    MindSpore's `nn.*_lr` decay and warm-up tables are a basic shape in a `stair` of one epoch.

    Args:
        schedule: The schedule to sample.
        every_steps: The number of updates for which each rate is held, such as one epoch's.
    """
    _check_schedule(schedule)
    _check_length("every_steps", every_steps)
    return lambda step: schedule(step - step % every_steps)


def mindcv(
    steps_per_epoch: int,
    scheduler: str = "constant",
    *,
    lr: float,
    num_epochs: int = 200,
    min_lr: float = 1e-6,
    warmup_epochs: int = 3,
    warmup_factor: float = 0.0,
    decay_epochs: int = 10,
    decay_rate: float = 0.9,
    milestones: Sequence[int] | None = None,
    num_cycles: int = 1,
    cycle_decay: float = 1.0,
    lr_epoch_stair: bool = False,
) -> Schedule:
    """Return the schedule of MindCV's `create_scheduler`, which has the same argument names.

    A linear warm-up comes first. The decay and the milestones count from the end of the warm-up.

    Args:
        steps_per_epoch: The number of updates in an epoch.
        scheduler: `"constant"`, `"cosine_decay"`, `"exponential_decay"`, `"step_decay"`,
            `"multi_step_decay"` or `"polynomial_decay"`.
        lr: The rate at the end of the warm-up.
        num_epochs: The length of the run, at whose end `polynomial_decay` reaches 0.
        min_lr: The lowest rate of `cosine_decay`. The other schedulers ignore it.
        warmup_epochs: The length of the warm-up.
        warmup_factor: The first rate, as a multiple of `lr`.
        decay_epochs: The length of a cycle of `cosine_decay`, or of a stair of `step_decay`.
        decay_rate: The factor per epoch of `exponential_decay`, the factor of each drop of
            `step_decay` and `multi_step_decay`, or the power of `polynomial_decay`.
        milestones: The epochs at which `multi_step_decay` drops.
        num_cycles: The number of cycles of `cosine_decay`.
        cycle_decay: Each cosine cycle's peak as a multiple of the previous peak.
        lr_epoch_stair: Whether to change the rate only at the start of each epoch.
    """
    check_count("steps_per_epoch", steps_per_epoch)
    check_count("num_epochs", num_epochs)
    check_count("decay_epochs", decay_epochs)
    check_count("warmup_epochs", warmup_epochs, least=0)
    decay_steps = decay_epochs * steps_per_epoch
    match scheduler:
        case "constant":
            main = constant(lr)
        case "cosine_decay" | "warmup_cosine_decay":
            main = cosine(
                lr, decay_steps, min_lr=min_lr, cycles=num_cycles, cycle_decay=cycle_decay
            )
        case "exponential_decay":
            main = exponential(lr, steps_per_epoch, decay_rate=decay_rate)
        case "step_decay":
            main = step_decay(lr, decay_steps, decay_rate=decay_rate)
        case "multi_step_decay":
            if milestones is None:
                raise InputError("multi_step_decay needs milestones, such as [30, 60, 90].")
            steps = [epoch * steps_per_epoch for epoch in milestones]
            main = multi_step(lr, steps, decay_rate=decay_rate)
        case "polynomial_decay":
            steps_left = max((num_epochs - warmup_epochs) * steps_per_epoch, 1)
            main = polynomial(lr, steps_left, power=decay_rate)
        case _:
            decays = ("cosine", "exponential", "step", "multi_step", "polynomial")
            known = ["constant", *(f"{name}_decay" for name in decays)]
            raise InputError(
                f"scheduler must be one of {', '.join(known)}, got {scheduler!r}."
                + did_you_mean(str(scheduler), known, most=1)
            )
    schedule = warmup(main, warmup_epochs * steps_per_epoch, start_factor=warmup_factor)
    return stair(schedule, steps_per_epoch) if lr_epoch_stair else schedule


def warmup_step(
    lr: float,
    steps_per_epoch: int,
    *,
    milestone_epochs: Sequence[int] = (30, 60, 90, 120),
    warmup_epochs: int = 0,
    decay_rate: float = 0.1,
) -> Schedule:
    """Return the MindSpore model zoo's `warmup_step_lr`: a `ramp`, then drops at given epochs.

    The zoo's recipes call this schedule "exponential".

    Args:
        lr: The rate at the end of the warm-up.
        steps_per_epoch: The number of updates in an epoch.
        milestone_epochs: The epochs, counted from the start of training, after which the rate
            drops.
        warmup_epochs: The length of the linear warm-up.
        decay_rate: The factor of each drop.
    """
    check_count("steps_per_epoch", steps_per_epoch)
    check_count("warmup_epochs", warmup_epochs, least=0)
    steps = [epoch * steps_per_epoch for epoch in milestone_epochs]
    return ramp(multi_step(lr, steps, decay_rate=decay_rate), warmup_epochs * steps_per_epoch)


def warmup_cosine(
    lr: float,
    steps_per_epoch: int,
    *,
    decay_epochs: int,
    warmup_epochs: int = 0,
    min_lr: float = 0.0,
) -> Schedule:
    """Return the MindSpore model zoo's `warmup_cosine_annealing_lr`: a `ramp`, then a cosine.

    After the warm-up, the rate changes once an epoch.

    Args:
        lr: The cosine's peak, which the warm-up rises to.
        steps_per_epoch: The number of updates in an epoch.
        decay_epochs: The epoch, counted from the start of training, at which the cosine reaches
            `min_lr`. It then rises again.
        warmup_epochs: The length of the linear warm-up.
        min_lr: The lowest rate.
    """
    check_count("steps_per_epoch", steps_per_epoch)
    check_count("decay_epochs", decay_epochs)
    check_count("warmup_epochs", warmup_epochs, least=0)
    main = cosine_annealing(lr, decay_epochs * steps_per_epoch, min_lr=min_lr)
    return ramp(stair(main, steps_per_epoch), warmup_epochs * steps_per_epoch)


def warmup_poly(
    lr: float, total_steps: int, *, warmup_steps: int, start_lr: float = 0.0, power: float = 2.0
) -> Schedule:
    """Return the MindSpore model zoo's `get_lr_warmup`: a linear rise, then a polynomial to 0.

    Args:
        lr: The rate at the end of the warm-up.
        total_steps: The update number at which the rate reaches 0.
        warmup_steps: The number of updates that the rise takes.
        start_lr: The first rate.
        power: The polynomial's exponent.
    """
    check_number("lr", lr, above=0)
    check_number("start_lr", start_lr, least=0)
    check_count("total_steps", total_steps)
    check_count("warmup_steps", warmup_steps, least=0)
    main = polynomial(lr, max(total_steps - warmup_steps, 1), power=power)
    return warmup(main, warmup_steps, start_factor=start_lr / lr)


def drop(lr: float, steps_per_epoch: int, *, decay_rate: float = 0.1) -> Schedule:
    """Return the MindSpore model zoo's `get_lr_drop`, which drops after 5 and after 15 epochs.

    Args:
        lr: The first rate.
        steps_per_epoch: The number of updates in an epoch.
        decay_rate: The factor of each drop.
    """
    return warmup_step(lr, steps_per_epoch, milestone_epochs=(5, 15), decay_rate=decay_rate)


def gru(lr: float, total_steps: int, *, warmup_steps: int = 300) -> Schedule:
    """Return `dynamic_lr`, the schedule of the GRU translator in the MindSpore model zoo.

    The rate rises linearly from `lr / 3`, and then follows a falling line times a cosine.

    Args:
        lr: The rate that the warm-up rises to.
        total_steps: The length of the run, at whose end the rate is `lr * 1e-5`.
        warmup_steps: The number of updates that the rise takes.
    """
    check_count("total_steps", total_steps)
    warm = warmup(constant(lr), warmup_steps, start_factor=1 / 3)
    decay_steps = max(total_steps - warmup_steps, 1)

    def schedule(step: int) -> float:
        if step < warmup_steps:
            return warm(step)
        line = max(total_steps - step, 0) / decay_steps
        return lr * (line * (1 + math.cos(0.94 * math.pi * step / decay_steps)) / 2 + 1e-5)

    return schedule


def thor_rate(
    lr: float,
    steps_per_epoch: int,
    *,
    decay_epochs: int = 70,
    power: float = 6.0,
    halve_at_epochs: Sequence[int] = (39, 40),
) -> Schedule:
    """Return `get_model_lr`, the learning-rate schedule of the published THOR recipe.

    The rate is `lr * (1 - e / decay_epochs) ** power`, where `e = (step + 1) / steps_per_epoch`.

    Args:
        lr: The rate at e = 0.
        steps_per_epoch: The number of updates in an epoch.
        decay_epochs: The value of e at which the rate reaches 0.
        power: The polynomial's exponent.
        halve_at_epochs: The values of e from which the rate is halved once more.
    """
    check_count("steps_per_epoch", steps_per_epoch)
    check_count("decay_epochs", decay_epochs)
    main = polynomial(lr, decay_epochs * steps_per_epoch, power=power)
    halving = warmup_step(1.0, steps_per_epoch, milestone_epochs=halve_at_epochs, decay_rate=0.5)
    return lambda step: main(step + 1) * halving(step + 1)


def thor_damping(
    damping: float, steps_per_epoch: int, *, decay_rate: float = 0.87, decay_epochs: int = 10
) -> Schedule:
    """Return `get_model_damping` of the published THOR recipe, to pass as `THOR(damping=...)`.

    The damping is `damping * decay_rate ** (e / decay_epochs)`, where `e = (step + 1) /
    steps_per_epoch`.

    Args:
        damping: The damping at e = 0.
        steps_per_epoch: The number of updates in an epoch.
        decay_rate: The factor by which the damping changes over `decay_epochs`.
        decay_epochs: The number of epochs over which that factor applies.
    """
    check_number("damping", damping, above=0)
    check_count("steps_per_epoch", steps_per_epoch)
    check_count("decay_epochs", decay_epochs)
    main = exponential(damping, decay_epochs * steps_per_epoch, decay_rate=decay_rate)
    return lambda step: main(step + 1)


def _check_length(name: str, length: float, least: int = 1) -> None:
    """Raise unless `length` is a share of the run, or a count of at least `least` updates."""
    if not (isinstance(length, float) and (0 < length <= 1 or length == least)):
        check_count(name, length, least)


def _check_schedule(schedule: object) -> None:
    if not callable(schedule):
        raise InputError(
            f"schedule must be a function of the update number, got {schedule!r}. "
            "For a fixed rate, pass constant(lr)."
        )
