"""The settings that a MindCV file is translated to."""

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
    """The settings of `classify`, plus the settings that only MindCV's files need.

    Fields without a default are always filled from `MindCVKeys`, which holds MindCV's defaults.
    """

    global_batch_size: Size | None = None
    """The number of samples in a step over all ranks, reached by gradient accumulation."""
    eval_every_epochs: PositiveInt | None
    """The number of epochs between validations. Unset: only the finished run is scored."""

    shuffle: bool
    """Whether the training images are shuffled in each epoch."""
    num_samples: PositiveInt | None
    """The number of training samples in an epoch, over all ranks. Unset: all of them."""
    aug_repeats: NonNegativeInt
    """How many times in a row each image is sampled, for repeated augmentation. 0 is off."""
    aug_splits: Literal[0, 3] = 0
    """3 trains on one clean and two augmented views of each image. 0 is off."""

    image_size: Side
    mean: list[float]
    std: list[PositiveFloat]
    color_jitter: Jitter | None = None  # type: ignore[assignment]
    erase_scale: Range
    """The smallest and largest share of an image's area that random erasing covers."""
    erase_ratio: Range
    """The smallest and largest aspect ratio of an erased box."""
    erase_value: float | list[float] | Literal["random"]
    """What fills an erased box: a number, a number for each channel, or random."""

    loss: Literal["ce", "bce", "jsd"]
    """The loss: ce (cross-entropy), bce (binary cross-entropy) or jsd (Jensen-Shannon)."""
    reduction: Literal["mean", "sum"]
    """Whether the loss is the mean or the sum over a batch."""

    optimizer: Optimizer
    """The optimizer: sgd, adam, adamw, lion, rmsprop, adagrad, lamb, nadam or adan."""
    eps: NonNegativeFloat
    """The epsilon of rmsprop."""

    schedule: Scheduler  # type: ignore[assignment]
    """The learning-rate schedule, by its name in MindCV, such as cosine_decay."""
    warmup_epochs: NonNegativeInt
    warmup_factor: Probability
    """The learning rate at the start of the warm-up, as a fraction of lr."""
    decay_epochs: PositiveInt
    """The epochs in a cycle of cosine_decay, or between the drops of step_decay."""
    num_cycles: PositiveInt
    """The number of cycles of cosine_decay or cyclic."""
    cycle_decay: PositiveFloat
    """The factor by which the peak rate of cosine_decay changes with each cycle."""

    _verdicts: list[str] = PrivateAttr(default_factory=list)
    """Lines that say what became of each key of the file. They are not saved with a run."""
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
        """Return truestep's settings that have no effect here, each with what it would need.

        MindCV's own keys are reported separately, in `_verdicts`.
        """
        general = super(ClassifySettings, self).idle_keys()
        general.pop("ema_decay", None)
        unused = ("power", "warmup_start_lr", "warmup_overlaps", "cooldown")
        return general | dict.fromkeys(unused, "the recipe `classify`")
