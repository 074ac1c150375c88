"""What a step reports."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from truestep._support.floats import to_fp32
from truestep.devices import Transfer
from truestep.model.memory_format import in_usual_format
from truestep.step.totals import TermNames


class Figures(NamedTuple):
    """The values that a step leaves on the device, in the order in which it stacks them."""

    loss: Any
    local_loss: Any
    weight: Any
    applied: Any
    spike: Any
    loss_scale: Any
    grad_norm: Any
    lr: Any


class PhaseLayout(NamedTuple):
    """Says what one phase's stretch of a step's values holds. Without phases, `name` is None."""

    name: str | None
    ran: bool
    terms: TermNames


class PhaseOutcome(NamedTuple):
    """One phase's values on the host, with its terms under their names in `StepResult.terms`."""

    layout: PhaseLayout
    figures: Figures
    losses: dict[str, float]
    logged: dict[str, float]


class StepResult:
    """One step's outcome. Making it never waits for the device; reading a value may.

    With phases, the loss, rate, scale and norm are the first phase's. In a step that it is not
    due in, its loss and norm are NaN.

    Attributes:
        step: The step's number, from 1. Skipped steps count.
        epoch: The epoch that it belongs to, from 1.
        samples: How many samples it covered, over all ranks.
        data_seconds: How long this rank waited for its data.
    """

    def __init__(
        self,
        values: Transfer,
        layouts: Sequence[PhaseLayout],
        outputs: Any,
        *,
        step: int,
        epoch: int,
        samples: int,
        data_seconds: float,
    ) -> None:
        self.step, self.epoch, self.samples = step, epoch, samples
        self.data_seconds, self._outputs = data_seconds, outputs
        self._values, self._layouts = values, layouts
        self._outcomes: list[PhaseOutcome] | None = None
        self._from_callbacks: dict[str, float] = {}
        self._queued_seconds: list[float] = []
        """How long the host has waited, outside any step, for the device to get this far."""

    @property
    def outputs(self) -> Any:
        """What the network returned for the last batch, detached and in fp32, less its own loss."""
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
            for layout in self._layouts:
                figures = Figures(*itertools.islice(values, len(Figures._fields)))
                losses, logged = ({name: next(values) for name in kind} for kind in layout.terms)
                if layout.name is not None and layout.ran:
                    taken = {name for earlier in self._outcomes for name in earlier.logged}
                    losses, logged = named_in_phase(
                        layout.name, figures.loss, losses, logged, taken
                    )
                self._outcomes.append(PhaseOutcome(layout, figures, losses, logged))
        return self._outcomes

    def _read(self) -> Figures:
        return self._phases()[0].figures

    @property
    def loss(self) -> float:
        """The unscaled mean over the whole step, or the sum for a summed loss."""
        return self._read().loss

    @property
    def local_loss(self) -> float:
        """The same over this rank's batches alone."""
        return self._read().local_loss

    @property
    def skipped(self) -> bool:
        """Whether the step was, or any of its phases."""
        return not all(phase.figures.applied for phase in self._phases())

    @property
    def spike(self) -> bool:
        """Whether it was skipped by `skip_spikes`, or any of its phases."""
        return any(phase.figures.spike for phase in self._phases())

    @property
    def loss_scale(self) -> float:
        """The scale that this step used."""
        return self._read().loss_scale

    @property
    def grad_norm(self) -> float:
        """The global norm of the unscaled gradient, before clipping."""
        return self._read().grad_norm

    @property
    def lr(self) -> float:
        """The first parameter group's rate in this step."""
        return self._read().lr

    @property
    def terms(self) -> dict[str, float]:
        """The step's named losses, phases and logged figures."""
        terms: dict[str, float] = {}
        for phase in self._phases():
            terms |= phase.losses | phase.logged
        return terms | self._from_callbacks

    def as_dict(self) -> dict[str, Any]:
        """The values by name. "terms" and "spike" are left out where there is none."""
        names = ("step", "epoch", "loss", "skipped", "loss_scale", "grad_norm", "lr", "samples")
        values = {name: getattr(self, name) for name in (*names, "data_seconds")}
        values |= {"spike": True} if self.spike else {}
        return values | {"terms": terms} if (terms := self.terms) else values

    def __repr__(self) -> str:
        return f"StepResult({', '.join(f'{k}={v!r}' for k, v in self.as_dict().items())})"


def named_in_phase(
    phase: str, loss: float, losses: dict[str, float], logged: dict[str, float], taken: set[str]
) -> tuple[dict[str, float], dict[str, float]]:
    """A phase's loss has its name, and a term "phase/term". So has a figure whose name is taken."""
    return (
        {phase: loss} | {f"{phase}/{name}": value for name, value in losses.items()},
        {f"{phase}/{k}" if k in taken or k == phase else k: v for k, v in logged.items()},
    )
