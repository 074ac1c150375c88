"""What a step reports."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from truestep._support.floats import to_fp32
from truestep.devices import Transfer
from truestep.model.memory_format import in_usual_format
from truestep.step.totals import TermNames


class Figures(NamedTuple):
    """The scalars that a step reports, in the order in which it stacks them into one tensor.

    `weight` is the number of items that the loss covers, and `applied` is 0 for a skipped step.
    `checksum` is that of the gradients, or 0 if none was taken.
    """

    loss: Any
    local_loss: Any
    weight: Any
    applied: Any
    spike: Any
    loss_scale: Any
    grad_norm: Any
    lr: Any
    checksum: Any


class PhaseFields(NamedTuple):
    """Says which values one phase (an objective with its own optimizers) adds to a step's result.

    A trainer without phases has one of these, whose `name` is None.
    """

    name: str | None
    ran: bool
    terms: TermNames


class PhaseOutcome(NamedTuple):
    """The values, read from the device, of one phase (an objective with its own optimizers).

    `losses` and `logged` are keyed by the names that they have in `StepResult.terms`.
    """

    fields: PhaseFields
    figures: Figures
    losses: dict[str, float]
    logged: dict[str, float]


class StepResult:
    """The outcome of one step, as `Trainer.step` returns it and `on_step_end` receives it.

    Creating it never waits for the device. Reading a value waits, unless the result is `ready`.

    With phases (several objectives, each with its own optimizers), the loss, rate, scale and norm
    are the first phase's. In a step in which that phase does not run, its loss and norm are NaN.

    Attributes:
        step: The step's number, from 1. Skipped steps count.
        epoch: The number of the epoch that the step belongs to, from 1.
        samples: How many samples the step covered, over all ranks.
        data_seconds: How long this rank waited for the step's data.
        fingerprint: In every `fingerprint_every`-th step, checksums of its "samples", and of the
            "weights", the "optimizer" state and any "ema" after it. Otherwise None.
    """

    def __init__(
        self,
        values: Transfer,
        fields: Sequence[PhaseFields],
        outputs: Any,
        *,
        step: int,
        epoch: int,
        samples: int,
        data_seconds: float,
        known_items: float | None,
    ) -> None:
        self._known_items = known_items
        """The step's items if the host has counted them, or None if only the device has."""
        self.step, self.epoch, self.samples = step, epoch, samples
        self.data_seconds, self._outputs = data_seconds, outputs
        self._values, self._fields_of_phases = values, fields
        self.fingerprint: dict[str, str] | None = None
        self._outcomes: list[PhaseOutcome] | None = None
        self._from_callbacks: dict[str, float] = {}
        self._queued_seconds: list[float] = []
        """The seconds that the host waited between steps for the device to finish this step."""

    @property
    def outputs(self) -> Any:
        """What the network returned for the last batch, detached, in fp32 and without its loss.

        The outputs stay in memory for as long as you keep this result. If none of your callbacks
        has an `on_step_end`, `train` frees them before the backward pass.
        """
        self._outputs = in_usual_format(to_fp32(self._outputs))
        return self._outputs

    def without_outputs(self) -> "StepResult":
        """Return this result without its `outputs`, to keep it without holding their memory.

        The returned result still gets the figures that later callbacks log.
        """
        if self._outputs is None:
            return self
        other = object.__new__(StepResult)  # `copy.copy` would show in a small network's step.
        vars(other).update(vars(self), _outputs=None)
        return other

    @property
    def queued_seconds(self) -> float:
        """The seconds that the host waited, between steps, for the device to finish this step."""
        return sum(self._queued_seconds)

    @property
    def ready(self) -> bool:
        """Whether the values can be read without waiting for the device."""
        return self._outcomes is not None or self._values.ready

    def _phases(self) -> list[PhaseOutcome]:
        if self._outcomes is None:
            values, self._outcomes = iter(self._values.values()), []
            for fields in self._fields_of_phases:
                figures = Figures(*itertools.islice(values, len(Figures._fields)))
                losses, logged = {}, {}
                for name in fields.terms.losses:
                    losses[name] = next(values)
                for figure in fields.terms.logged:
                    logged[figure.name] = next(values)
                if fields.name is not None and fields.ran:
                    taken = {name for earlier in self._outcomes for name in earlier.logged}
                    losses, logged = named_in_phase(
                        fields.name, figures.loss, losses, logged, taken
                    )
                self._outcomes.append(PhaseOutcome(fields, figures, losses, logged))
        return self._outcomes

    def _read(self) -> Figures:
        return self._phases()[0].figures

    @property
    def loss(self) -> float:
        """The loss of the whole step on all ranks, unscaled: a mean, or a sum for a summed loss."""
        return self._read().loss

    @property
    def local_loss(self) -> float:
        """The loss over this rank's batches alone."""
        return self._read().local_loss

    @property
    def items(self) -> float:
        """How many tokens, pixels or samples the loss's first term is the mean of, on all ranks.

        Ignored targets don't count, and under class weights a target counts by its weight. An
        elementwise loss, such as MSE, counts samples. A whole number is an `int`.
        """
        items = self._read().weight if self._known_items is None else self._known_items
        if not math.isfinite(items):
            return 0
        return int(items) if items == int(items) else items

    @property
    def skipped(self) -> bool:
        """Whether the step's update was skipped. With phases, whether any phase's was."""
        return not all(phase.figures.applied for phase in self._phases())

    @property
    def spike(self) -> bool:
        """Whether `skip_spikes` skipped the step's update, or that of any of its phases."""
        return any(phase.figures.spike for phase in self._phases())

    @property
    def loss_scale(self) -> float:
        """The loss scale that this step used."""
        return self._read().loss_scale

    @property
    def grad_norm(self) -> float:
        """The global norm of the unscaled gradient, before clipping."""
        return self._read().grad_norm

    @property
    def lr(self) -> float:
        """The learning rate of the first parameter group in this step."""
        return self._read().lr

    @property
    def terms(self) -> dict[str, float]:
        """The step's named loss terms, the loss of each phase, and the figures from `log`."""
        terms: dict[str, float] = {}
        for phase in self._phases():
            terms |= phase.losses | phase.logged
        return terms | self._from_callbacks

    def as_dict(self) -> dict[str, Any]:
        """Return the values by name, without `outputs`. "terms" and "spike" appear only if set.

        So does "fingerprint". Under `reproducible=True` an update also has "grad_checksum".
        """
        names = ("step", "epoch", "loss", "skipped", "loss_scale", "grad_norm", "lr", "samples")
        values = {name: getattr(self, name) for name in (*names, "data_seconds")}
        values |= {"spike": True} if self.spike else {}
        if checksum := sum(each.figures.checksum * each.figures.applied for each in self._phases()):
            values["grad_checksum"] = f"{int(checksum):06x}"
        values |= {"fingerprint": self.fingerprint} if self.fingerprint else {}
        return values | {"terms": terms} if (terms := self.terms) else values

    def __repr__(self) -> str:
        return f"StepResult({', '.join(f'{k}={v!r}' for k, v in self.as_dict().items())})"


def named_in_phase(
    phase: str, loss: float, losses: dict[str, float], logged: dict[str, float], taken: set[str]
) -> tuple[dict[str, float], dict[str, float]]:
    """Return the losses and logged figures of one of several objectives, under unique names.

    The objective's loss is named `phase`, and each of its terms "phase/term". A logged figure gets
    that prefix only if its name is `phase`, or is among those `taken` by earlier objectives.
    """
    return (
        {phase: loss} | {f"{phase}/{name}": value for name, value in losses.items()},
        {f"{phase}/{k}" if k in taken or k == phase else k: v for k, v in logged.items()},
    )
