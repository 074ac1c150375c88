"""The settings that `thor` adds to `classify`, and the published ResNet-50 preset."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

import truestep as ts
from truestep.recipes.classify import Classify, ClassifySettings
from truestep.recipes.classify.settings import OptimizerName
from truestep.recipes.config.settings import Section, Size, defaults_of

_THOR = defaults_of(ts.THOR)
FIXED_DAMPING, THOR_RATE = 0.003, 0.01


class CurvatureSettings(Section):
    """The arguments of `ts.THOR`, and the decay of its damping."""

    damping: PositiveFloat | Literal["auto"] = _THOR["damping"]
    """The damping added to the curvature. auto scales it with each factor's mean eigenvalue."""
    damping_decay: Annotated[float, Field(gt=0, le=1)] = 1
    """The damping is multiplied by this every ten epochs. Below 1, damping=auto starts at 0.003."""
    refresh_steps: PositiveInt = _THOR["refresh_steps"]
    """The number of updates between measurements of the Kronecker factors."""
    block_size: Annotated[int, Field(ge=1, le=8192)] | Literal["auto"] = _THOR["block_size"]
    """The largest diagonal block that is kept of each factor. auto is 128, or 32 to save time."""
    factor_decay: Annotated[float, Field(ge=0, lt=1)] | Literal["auto"] = _THOR["factor_decay"]
    """The share of a running factor that a refresh keeps. auto rises to 0.9."""
    kl_clip: PositiveFloat | Literal["auto"] | None = _THOR["kl_clip"]
    """The KL limit on an update. A number, or null for no limit, selects the published update."""
    invert_above: NonNegativeFloat = _THOR["invert_above"]
    """A layer's factors are inverted again once their trace has changed by this fraction."""
    freeze_below: NonNegativeFloat = _THOR["freeze_below"]
    """A layer is never measured again after its trace changes by less than this fraction."""

    @model_validator(mode="after")
    def _thresholds_are_in_order(self) -> Self:
        if self.freeze_below > self.invert_above:
            raise ValueError(
                f"freeze_below is {self.freeze_below}, but must not exceed "
                f"invert_above={self.invert_above}."
            )
        return self


class ThorSettings(ClassifySettings):
    """The keys of `classify`, with THOR as a further optimizer and schedule."""

    model: str = "cnn"
    crop: Literal["resized", "pad"] = "pad"
    batch_size: Size = 128
    lr: PositiveFloat = THOR_RATE
    """The peak learning rate. With another optimizer than thor, its default is that of classify."""

    optimizer: Literal["thor", OptimizerName] = "thor"  # type: ignore[assignment]
    """The optimizer: thor, or any optimizer of `classify`."""
    thor: CurvatureSettings = CurvatureSettings()
    """The arguments of `ts.THOR`, and damping_decay."""

    schedule: Literal["thor", "cosine", "step", "poly", "wsd", "constant"] = "cosine"  # type: ignore[assignment]
    """The learning-rate schedule: thor, cosine, step, poly, wsd or constant."""
    decay_epochs: PositiveInt = 70
    """The epoch at which schedule=thor reaches 0. It decays by `power`, halving at `milestones`."""

    def idle_keys(self) -> dict[str, str]:
        idle = super().idle_keys()
        if self.optimizer != "thor":
            idle["thor"] = "optimizer=thor"
        if self.schedule == "thor":
            del idle["power"], idle["milestones"]
            idle["warmup_epochs"] = "another schedule"
        else:
            idle["decay_epochs"] = "schedule=thor"
        return idle


_MOMENTUM_RESNET50 = Classify.presets["resnet50"]

PRESETS: dict[str, dict[str, Any]] = {
    # These values are for eight ranks. The original has no running factors, KL clip or trace rule.
    "resnet50": {key: value for key, value in _MOMENTUM_RESNET50.items() if key != "warmup_epochs"}
    | {
        "crop": "resized",
        "optimizer": "thor",
        "epochs": 50,
        "batch_size": 32,
        "lr": 0.045,
        "schedule": "thor",
        "power": 6,
        "decay_epochs": 70,
        "milestones": [39, 40],
        "weight_decay": 5e-4,
        "loss_scale": 128,
        "thor": {
            "damping": 0.03,
            "damping_decay": 0.87,
            "refresh_steps": 834,
            "factor_decay": 0,
            "kl_clip": None,
            "invert_above": 0,
        },
    }
}
