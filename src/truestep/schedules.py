"""Learning-rate schedules: pure functions from the update number, counted from 0, to a rate.

A "step" in an argument's name is an update. Shapes compose with `warmup`, `ramp` and `stair`:

    warmup(cosine(0.4, decay_steps=total - 500), warmup_steps=500)

The functions at the end assemble the schedules of published recipes from those parts.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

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
]

Schedule: TypeAlias = Callable[[int], float]


def constant(lr: float) -> Schedule:
    """`lr` at every update."""
    check_number("lr", lr, least=0)
    return lambda step: lr


def cosine_annealing(lr: float, decay_steps: int, *, min_lr: float = 0.0) -> Schedule:
    """A cosine from `lr` to `min_lr` that then rises again, as PyTorch's and Paddle's do."""
    check_number("lr", lr, least=0)
    check_number("min_lr", min_lr, least=0)
    check_count("decay_steps", decay_steps)
    return lambda step: min_lr + (lr - min_lr) * (1 + math.cos(math.pi * step / decay_steps)) / 2


def cosine(
    lr: float, decay_steps: int, *, min_lr: float = 0.0, cycles: int = 1, cycle_decay: float = 1.0
) -> Schedule:
    """Half a cosine from `lr` to `min_lr`, `cycles` times, and `min_lr` from then on.

    Each cycle takes `decay_steps`, and starts at `cycle_decay` times the previous peak.
    """
    check_number("lr", lr, least=0)
    check_number("min_lr", min_lr, least=0)
    check_number("cycle_decay", cycle_decay, least=0)
    check_count("cycles", cycles)
    shape = cosine_annealing(1.0, decay_steps)

    def schedule(step: int) -> float:
        cycle, place = divmod(step, decay_steps)
        if cycle >= cycles:
            return min_lr
        return min_lr + (lr * cycle_decay**cycle - min_lr) * shape(place)

    return schedule


def polynomial(
    lr: float, decay_steps: int, *, power: float = 1.0, min_lr: float = 0.0, cycle: bool = False
) -> Schedule:
    """`min_lr + (lr - min_lr) * (1 - step / decay_steps) ** power`, and `min_lr` from then on.

    Segmentation's "poly" has `power=0.9`. With Paddle's `cycle`, the end moves to the next
    multiple of `decay_steps` whenever it is passed.
    """
    check_number("lr", lr, least=0)
    check_number("power", power, least=0)
    check_number("min_lr", min_lr, least=0)
    check_count("decay_steps", decay_steps)

    def schedule(step: int) -> float:
        end = decay_steps * max(math.ceil(step / decay_steps), 1) if cycle else decay_steps
        return min_lr + (lr - min_lr) * max(1 - step / end, 0) ** power

    return schedule


def exponential(lr: float, decay_steps: int, *, decay_rate: float) -> Schedule:
    """`lr * decay_rate ** (step / decay_steps)`."""
    check_number("lr", lr, least=0)
    check_number("decay_rate", decay_rate, least=0)
    check_count("decay_steps", decay_steps)
    return lambda step: lr * decay_rate ** (step / decay_steps)


def step_decay(lr: float, decay_steps: int, *, decay_rate: float = 0.1) -> Schedule:
    """`lr`, multiplied by `decay_rate` after every `decay_steps`."""
    return stair(exponential(lr, decay_steps, decay_rate=decay_rate), decay_steps)


def piecewise(rates: Sequence[float], milestone_steps: Sequence[int]) -> Schedule:
    """`rates[0]` until the first milestone, `rates[1]` from there to the second, and so on."""
    rates, milestones = list(rates), list(milestone_steps)
    for rate in rates:
        check_number("Each rate", rate, least=0)
    for milestone in milestones:
        check_count("Each milestone's step", milestone, least=0)
    if len(rates) != len(milestones) + 1:
        raise InputError(
            f"piecewise needs one more rate than milestones, got {len(rates)} rates and "
            f"{len(milestones)} milestones. The last rate holds on, so leave out its end."
        )
    if any(earlier > later for earlier, later in itertools.pairwise(milestones)):
        raise InputError(f"Milestones must be in rising order, got steps {milestones}.")
    return lambda step: rates[bisect.bisect_right(milestones, step)]


def multi_step(lr: float, milestone_steps: Sequence[int], *, decay_rate: float = 0.1) -> Schedule:
    """`lr`, multiplied by `decay_rate` at each milestone."""
    check_number("lr", lr, least=0)
    check_number("decay_rate", decay_rate, least=0)
    return piecewise([lr * decay_rate**i for i in range(len(milestone_steps) + 1)], milestone_steps)


def noam(lr: float, warmup_steps: int, *, width: int, first_step: int = 1) -> Schedule:
    """`lr / sqrt(width) * min(t ** -0.5, t * warmup_steps ** -1.5)`, t = step + `first_step`.

    From "Attention Is All You Need". Paddle's `NoamDecay` counts from `first_step=0`.
    """
    check_number("lr", lr, least=0)
    check_count("warmup_steps", warmup_steps)
    check_count("width", width)
    check_count("first_step", first_step, least=0)

    def schedule(step: int) -> float:
        t = step + first_step
        return lr * width**-0.5 * (t * warmup_steps**-1.5 if t < warmup_steps else t**-0.5)

    return schedule


def warmup(schedule: Schedule, warmup_steps: int, *, start_factor: float = 0.0) -> Schedule:
    """Rise in a line from `start_factor` times the schedule's first rate, and then start it."""
    _check_schedule(schedule)
    check_count("warmup_steps", warmup_steps, least=0)
    check_number("start_factor", start_factor, least=0)

    def warmed(step: int) -> float:
        if step >= warmup_steps:
            return schedule(step - warmup_steps)
        return schedule(0) * (start_factor + (1 - start_factor) * step / warmup_steps)

    return warmed


def ramp(schedule: Schedule, warmup_steps: int) -> Schedule:
    """Replace the first rates by `schedule(0) * (step + 1) / warmup_steps`.

    Unlike `warmup`, this never gives 0 and doesn't delay the schedule.
    """
    _check_schedule(schedule)
    check_count("warmup_steps", warmup_steps, least=0)
    return lambda step: (
        schedule(0) * (step + 1) / warmup_steps if step < warmup_steps else schedule(step)
    )


def stair(schedule: Schedule, every_steps: int) -> Schedule:
    """Change the rate only every `every_steps`: once an epoch, say."""
    _check_schedule(schedule)
    check_count("every_steps", every_steps)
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
    """MindCV's `create_scheduler`, under its argument names.

    Decay and `milestones` (in epochs) count from the end of the warm-up. `polynomial_decay`
    takes its power from `decay_rate`, and only `cosine_decay` has a `min_lr`.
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
    """The MindSpore model zoo's `warmup_step_lr`, which its recipes call "exponential"."""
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
    """The zoo's `warmup_cosine_annealing_lr`: after the warm-up it changes once an epoch."""
    check_count("steps_per_epoch", steps_per_epoch)
    check_count("decay_epochs", decay_epochs)
    check_count("warmup_epochs", warmup_epochs, least=0)
    main = cosine_annealing(lr, decay_epochs * steps_per_epoch, min_lr=min_lr)
    return ramp(stair(main, steps_per_epoch), warmup_epochs * steps_per_epoch)


def warmup_poly(
    lr: float, total_steps: int, *, warmup_steps: int, start_lr: float = 0.0, power: float = 2.0
) -> Schedule:
    """The zoo's `get_lr_warmup`: a line from `start_lr` to `lr`, then a polynomial to 0."""
    check_number("lr", lr, above=0)
    check_number("start_lr", start_lr, least=0)
    check_count("total_steps", total_steps)
    check_count("warmup_steps", warmup_steps, least=0)
    main = polynomial(lr, max(total_steps - warmup_steps, 1), power=power)
    return warmup(main, warmup_steps, start_factor=start_lr / lr)


def drop(lr: float, steps_per_epoch: int, *, decay_rate: float = 0.1) -> Schedule:
    """The zoo's `get_lr_drop`: `lr`, multiplied by `decay_rate` after 5 and after 15 epochs."""
    return warmup_step(lr, steps_per_epoch, milestone_epochs=(5, 15), decay_rate=decay_rate)


def gru(lr: float, total_steps: int, *, warmup_steps: int = 300) -> Schedule:
    """The zoo GRU's `dynamic_lr`: a line up from `lr / 3`, then a falling line times a cosine."""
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
    """THOR's `get_model_lr`: `lr * (1 - e / decay_epochs) ** power`, halved at the given epochs.

    `e = (step + 1) / steps_per_epoch`.
    """
    check_count("steps_per_epoch", steps_per_epoch)
    check_count("decay_epochs", decay_epochs)
    main = polynomial(lr, decay_epochs * steps_per_epoch, power=power)
    halving = warmup_step(1.0, steps_per_epoch, milestone_epochs=halve_at_epochs, decay_rate=0.5)
    return lambda step: main(step + 1) * halving(step + 1)


def thor_damping(
    damping: float, steps_per_epoch: int, *, decay_rate: float = 0.87, decay_epochs: int = 10
) -> Schedule:
    """THOR's `get_model_damping`: `damping * decay_rate ** (e / decay_epochs)`, e as above."""
    check_number("damping", damping, above=0)
    check_count("steps_per_epoch", steps_per_epoch)
    check_count("decay_epochs", decay_epochs)
    main = exponential(damping, decay_epochs * steps_per_epoch, decay_rate=decay_rate)
    return lambda step: main(step + 1)


def _check_schedule(schedule: object) -> None:
    if not callable(schedule):
        raise InputError(
            f"schedule must be a function of the update number, got {schedule!r}. "
            "For a fixed rate, pass constant(lr)."
        )
