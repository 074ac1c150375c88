"""What a MindCV file becomes: the keys of `classify`, and those that only MindCV needs."""

from typing import Literal, Self

from pydantic import (
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    model_validator,
)

from truestep.recipes.classify.settings import ClassifySettings, Side
from truestep.recipes.config.settings import Probability, Size
from truestep.recipes.mindcv.keys import Jitter, Optimizer, Range, Scheduler


class MindCVSettings(ClassifySettings):
    """The defaults of the keys that MindCV has are in `MindCVKeys`."""

    global_batch_size: Size | None = None
    """Samples in a step over all ranks, reached by accumulation."""
    eval_every_epochs: PositiveInt | None
    """None scores only the finished run."""

    shuffle: bool
    num_samples: PositiveInt | None
    aug_repeats: NonNegativeInt
    aug_splits: Literal[0, 3] = 0

    image_size: Side
    mean: list[float]
    std: list[PositiveFloat]
    color_jitter: Jitter | None = None  # type: ignore[assignment]
    erase_scale: Range
    erase_ratio: Range
    erase_value: float | list[float] | Literal["random"]

    loss: Literal["ce", "bce", "jsd"]
    reduction: Literal["mean", "sum"]

    optimizer: Optimizer
    eps: NonNegativeFloat

    schedule: Scheduler  # type: ignore[assignment]
    warmup_epochs: NonNegativeInt
    warmup_factor: Probability
    decay_epochs: PositiveInt
    num_cycles: PositiveInt
    cycle_decay: PositiveFloat

    _verdicts: list[str] = PrivateAttr(default_factory=list)
    """What became of each key of the file. Not part of a run's config."""
    _assumption: str | None = PrivateAttr(default=None)

    @model_validator(mode="after")
    def _check_mindcv_parts(self) -> Self:
        if self.aug_splits and not self.auto_augment:
            raise ValueError("aug_splits=3 needs a policy. Set auto_augment=augmix, say.")
        if self.loss == "jsd" and (not self.aug_splits or self.mixup or self.cutmix):
            raise ValueError("loss=jsd needs aug_splits=3, and neither mixup nor cutmix.")
        if self.schedule in ("one_cycle", "cyclic") and (self.warmup_epochs or self.lr_epoch_stair):
            raise ValueError(f"{self.schedule} needs warmup_epochs=0 and lr_epoch_stair=false.")
        if self.color_jitter and max(self.color_jitter[3:], default=0) > 0.5:
            raise ValueError(f"color_jitter is {self.color_jitter}, but hue goes up to 0.5.")
        if self.erase_scale[1] > 1:
            raise ValueError(f"re_scale is {list(self.erase_scale)}, but areas go up to 1.")
        if isinstance(self.erase_value, list) and len(self.erase_value) != self.channels:
            raise ValueError(f"re_value is {self.erase_value}, but needs one value a channel.")
        return self

    def idle_keys(self) -> dict[str, str]:
        """Of our own keys. The verdicts cover MindCV's."""
        general = super(ClassifySettings, self).idle_keys()
        general.pop("ema_decay", None)
        unused = ("power", "warmup_start_lr", "warmup_overlaps")
        return general | dict.fromkeys(unused, "the recipe `classify`")
