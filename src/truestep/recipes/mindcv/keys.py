"""The 86 keys of MindCV's `train.py`, with the defaults of its parser."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from truestep.recipes.classify.settings import Side
from truestep.recipes.config.settings import Epochs, Probability, Section

Range = tuple[PositiveFloat, PositiveFloat]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Jitter = Annotated[list[NonNegativeFloat], Field(min_length=3, max_length=4)]
Level = Literal["O0", "O1", "O2", "O3", "auto"]
Optimizer = Literal["sgd", "adam", "adamw", "lion", "rmsprop", "adagrad", "lamb", "nadam", "adan"]
Scheduler = Literal[
    "constant",
    "cosine_decay",
    "warmup_cosine_decay",
    "exponential_decay",
    "polynomial_decay",
    "step_decay",
    "multi_step_decay",
    "one_cycle",
    "cyclic",
]


class MindCVKeys(Section):
    """The contents of a MindCV YAML file, with MindCV's key names and defaults."""

    mode: Literal[0, 1] = 0
    distribute: bool = False
    device_target: str = "Ascend"
    dataset_sink_mode: bool = True
    val_while_train: bool = False
    val_interval: PositiveInt = 1
    log_interval: PositiveInt | None = 100
    seed: NonNegativeInt = 42

    dataset: Literal["imagenet", "", "cifar10", "cifar100", "mnist"] = "imagenet"
    data_dir: str = "./"
    train_split: str = "train"
    val_split: str = "val"
    dataset_download: bool = False
    num_parallel_workers: NonNegativeInt = 8
    shuffle: bool = True
    eval_shuffle: bool = False
    num_samples: PositiveInt | None = None
    batch_size: PositiveInt = 128
    drop_remainder: bool = True

    image_resize: Side = 224
    interpolation: Literal["bilinear", "bicubic", "nearest", "lanczos"] = "bilinear"
    scale: Range = (0.08, 1.0)
    ratio: Range = (0.75, 1.333)
    crop_pct: PositiveFloat = 0.875
    hflip: Probability = 0.5
    vflip: Probability = 0
    color_jitter: NonNegativeFloat | Jitter | None = 0.4
    auto_augment: str | None = None
    aug_repeats: NonNegativeInt = 0
    aug_splits: Literal[0, 3] = 0
    re_prob: Probability = 0
    re_scale: Range = (0.02, 0.33)
    re_ratio: Range = (0.3, 3.3)
    re_value: float | list[float] | Literal["random"] = 0.0
    re_max_attempts: PositiveInt = 10
    mean: list[float] = Field(default=[0.485 * 255, 0.456 * 255, 0.406 * 255])
    std: list[PositiveFloat] = Field(default=[0.229 * 255, 0.224 * 255, 0.225 * 255])
    mixup: NonNegativeFloat = 0
    cutmix: NonNegativeFloat = 0
    cutmix_prob: Probability = 1

    model: str = "mobilenet_v2_035_224"
    num_classes: PositiveInt | None = None
    in_channels: Literal[1, 3] = 3
    drop_rate: Fraction | None = None
    drop_path_rate: Fraction | None = None
    pretrained: bool | Path = False
    ckpt_path: str | None = ""
    resume_opt: bool = False
    ckpt_save_dir: str = "./ckpt"
    ckpt_save_interval: PositiveInt = 1
    ckpt_save_policy: Literal["latest_k", "top_k"] | None = "latest_k"
    keep_checkpoint_max: PositiveInt = 10

    epoch_size: Epochs = 90
    ema: bool = False
    ema_decay: Probability = 0.9999
    clip_grad: bool = False
    clip_value: PositiveFloat = 15
    gradient_accumulation_steps: PositiveInt = 1

    opt: Literal[Optimizer, "momentum", "nesterov"] = "adam"
    momentum: Fraction = 0.9
    use_nesterov: bool = False
    eps: NonNegativeFloat = 1e-10
    weight_decay: NonNegativeFloat = 1e-6
    weight_decay_filter: Literal["disable", "auto", "norm_and_bias"] = "disable"
    layer_decay: PositiveFloat | None = None

    scheduler: Scheduler = "cosine_decay"
    lr: PositiveFloat = 1e-3
    min_lr: NonNegativeFloat = 1e-6
    warmup_epochs: NonNegativeInt = 3
    warmup_factor: Probability = 0
    decay_epochs: PositiveInt = 100
    decay_rate: PositiveFloat = 0.9
    multi_step_decay_milestones: list[PositiveInt] = Field(default=[30, 60, 90])
    lr_epoch_stair: bool = False
    num_cycles: PositiveInt = 1
    cycle_decay: PositiveFloat = 1

    loss: Literal["ce", "bce", "jsd"] = "ce"
    label_smoothing: Fraction = 0
    aux_factor: NonNegativeFloat = 0
    reduction: Literal["mean", "sum"] = "mean"

    amp_level: Level = "O0"
    val_amp_level: Level = "O0"
    amp_cast_list: str | list[str] | None = None
    loss_scale_type: Literal["fixed", "dynamic", "auto"] = "fixed"
    loss_scale: Annotated[float, Field(ge=1)] = 1
    drop_overflow_update: bool = False

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.ckpt_save_policy == "top_k" and not self.val_while_train:
            raise ValueError("ckpt_save_policy=top_k needs scores. Set val_while_train=true.")
        if self.opt == "adam" and self.use_nesterov:
            raise ValueError("opt=adam has no Nesterov form here. Use opt=nadam.")
        return self
