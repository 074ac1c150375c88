"""The `thor` recipe: `classify` with the THOR optimizer and its rate and damping schedules."""

from torch import nn
from torch.optim import Optimizer

import truestep as ts
from truestep.recipes.classify import Classify, ClassifySettings
from truestep.recipes.config.given import Given
from truestep.recipes.config.settings import Settings
from truestep.recipes.thor.settings import FIXED_DAMPING, PRESETS, THOR_RATE, ThorSettings


class Thor(Classify[ThorSettings]):
    """Image classification as in `classify`, with the second-order optimizer THOR."""

    settings_class = ThorSettings
    presets = PRESETS
    changeable = Classify.changeable | {"decay_epochs"}

    optimizer: ts.THOR | None = None

    @classmethod
    def resolve(cls, given: Given) -> Settings:
        """Validate the keys. Without an `lr`, another optimizer gets the rate of `classify`."""
        settings = super().resolve(given)
        assert isinstance(settings, ThorSettings)
        has_thors_rate = "lr" not in settings.model_fields_set and settings.lr == THOR_RATE
        if settings.optimizer == "thor" or not has_thors_rate:
            return settings
        return settings.model_copy(update={"lr": ClassifySettings.model_fields["lr"].default})

    def build_optimizer(self, network: nn.Module) -> Optimizer:
        settings = self.settings
        if settings.optimizer != "thor":
            return super().build_optimizer(network)
        self.optimizer = ts.THOR(
            network,
            settings.lr,
            settings.momentum,
            params=self.parameter_groups(network),
            **settings.thor.model_dump(exclude={"damping_decay"}),
        )
        return self.optimizer

    def build_schedule(self, steps_per_epoch: int, total_steps: int) -> ts.schedules.Schedule:
        """Return the learning-rate schedule, and set THOR's damping schedule.

        The damping is set here because it also depends on `steps_per_epoch`.
        """
        settings = self.settings
        damping, decay = settings.thor.damping, settings.thor.damping_decay
        if self.optimizer is not None and decay < 1:
            curve = ts.schedules.thor_damping(
                FIXED_DAMPING if damping == "auto" else damping, steps_per_epoch, decay_rate=decay
            )
            self.optimizer.damping = lambda update: curve(round(self.schedule_position(update)))
        if settings.schedule != "thor":
            return super().build_schedule(steps_per_epoch, total_steps)
        return ts.schedules.thor_rate(
            settings.lr,
            steps_per_epoch,
            decay_epochs=settings.decay_epochs,
            power=settings.power,
            halve_at_epochs=settings.milestones,
        )
