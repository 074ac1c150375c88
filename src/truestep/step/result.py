"""What a step reports."""

from typing import Any, NamedTuple

from truestep.devices import Transfer
from truestep.model.memory_format import in_usual_format


class Figures(NamedTuple):
    """The values that a step leaves on the device, in the order in which it stacks them."""

    loss: Any
    local_loss: Any
    weight: Any
    applied: Any
    loss_scale: Any
    grad_norm: Any
    lr: Any


class StepResult:
    """One step's outcome. Making it never waits for the device; reading a value may.

    Attributes:
        step: The step's number, from 1. Skipped steps count.
        epoch: The epoch that it belongs to, from 1.
        samples: How many samples it covered, over all ranks.
        data_seconds: How long this rank waited for its data.
    """

    def __init__(
        self,
        figures: Transfer,
        outputs: Any,
        *,
        step: int,
        epoch: int,
        samples: int,
        data_seconds: float,
    ) -> None:
        self.step, self.epoch, self.samples = step, epoch, samples
        self.data_seconds, self._outputs = data_seconds, outputs
        self._values: Figures | None = None
        self._figures = figures

    @property
    def outputs(self) -> Any:
        """What the network returned for the last batch, detached; with `loss=None`, the rest."""
        return in_usual_format(self._outputs)

    @property
    def ready(self) -> bool:
        """Whether the values can be read without waiting for the device."""
        return self._values is not None or self._figures.ready

    def _read(self) -> Figures:
        if self._values is None:
            self._values = Figures(*self._figures.values())
        return self._values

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
        return not self._read().applied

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

    def as_dict(self) -> dict[str, Any]:
        names = ("step", "epoch", "loss", "skipped", "loss_scale", "grad_norm", "lr", "samples")
        return {name: getattr(self, name) for name in (*names, "data_seconds")}

    def __repr__(self) -> str:
        return f"StepResult({', '.join(f'{k}={v!r}' for k, v in self.as_dict().items())})"
