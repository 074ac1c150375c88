"""The settings of `classify`, and the presets with published values."""

import os
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, Literal, Self, TypeVar, get_args

import torch
from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from truestep.recipes.classify.models import is_published, model_input
from truestep.recipes.common.class_weights import ClassWeights
from truestep.recipes.common.shards.settings import ShardSettings
from truestep.recipes.config.code import is_code
from truestep.recipes.config.settings import Probability, ScoreOn, Workers

Side = Annotated[int, Field(ge=4, le=4096)]
OptimizerName = Literal[
    "adamw",
    "adam",
    "sgd",
    "momentum",
    "nesterov",
    "lion",
    "rmsprop",
    "adagrad",
    "lamb",
    "nadam",
    "adan",
]
Interpolation = Literal["bilinear", "bicubic", "nearest", "lanczos"]
_SGD = ("sgd", "momentum", "nesterov")


def _default_workers() -> int:
    """Return the default number of dataloader workers: up to 8 for each accelerator.

    Without an accelerator it is 0, since workers would take CPU cores from the training.
    """
    devices = torch.accelerator.device_count()
    return min(8, (os.cpu_count() or 1) // devices) if devices else 0


class ClassifySettings(ShardSettings):
    """The settings of `classify`: the model, the data, augmentation, the loss and the optimizer."""

    workers: Workers = Field(default_factory=_default_workers)

    model: str = "resnet18"
    """The model: a timm or torchvision name, hf-hub:OWNER/NAME, cnn, or file.py:Class."""
    model_args: dict[str, Any] = Field(default_factory=dict)
    """Extra keyword arguments for the model's constructor."""
    pretrained: bool | Path = False
    """The initial weights: true for the published weights, or a weight file or run folder."""
    freeze_backbone: bool = False
    """Train only the last layer."""
    num_classes: Annotated[int, Field(ge=2, le=1_000_000)] | None = None
    """The number of the model's outputs, if it should exceed the data's number of classes."""

    dataset: str | None = None
    """A `file.py:Name` that is called with (data, split) for a dataset of (image, class index)."""
    labels: str | list[str] | None = None
    """The table or list in --data to read, or one for each split. It overrides class folders."""
    file_column: str | None = None
    """The heading of the table's column of pictures. Unset: the column whose cells name them."""
    label_column: str | PositiveInt | list[str] | None = None
    """The labels' column, by heading or number, or a list of 0/1 columns. Unset: by heading."""
    multi_label: bool | None = None
    """Whether an image can have several labels. Unset: decided from the table of labels."""
    label_separator: Annotated[str, Field(min_length=1)] | None = None
    """The separator between labels in one cell of the table. Unset: found from the cells."""
    train_split: str | None = None
    """The subfolder or the shards' split to train on. Unset: found by its name."""
    val_split: str | Literal[False] | None = None
    """The subfolder or the shards' split to validate on. Unset: by name. false: hold some out."""
    train_on_scored: bool = False
    """Also train on the pictures that the tables list both for training and for scoring."""
    score_on: ScoreOn = "val"
    """The split for the final scores: val, or test if the data has a labelled test split."""
    holdout: Annotated[float, Field(gt=0, lt=1)] = 0.1
    """The share of the images held out for validation, if the data has no validation split."""
    check_images: bool = True
    """Check every image file before training."""
    drop_last: bool = False
    """Leave out an epoch's last batch if it is not full."""

    image_size: Side | None = None
    """The height and width of the network's input, in pixels. Unset: the model's default."""
    mean: list[float] | None = None
    """Each channel's mean for normalisation, on a scale of 0 to 1. Unset: the model's default."""
    std: list[PositiveFloat] | None = None
    """Each channel's standard deviation for normalisation. Unset: the model's default."""
    channels: Literal[1, 3] = 3
    """The number of input channels: 3 for colour, 1 for greyscale."""
    interpolation: Interpolation = "bilinear"
    """The filter for resizing images: bilinear, bicubic, nearest or lanczos."""
    crop_pct: Annotated[float, Field(ge=0.1, le=10)] | None = None
    """Validation resizes to image_size / crop_pct. Unset: 0.875 for `crop=resized`, else 1."""
    squash: bool = False
    """Resize both sides for validation, instead of the shorter one."""

    crop: Literal["resized", "pad"] = "resized"
    """The training crop: resized is a random resized crop, and pad shifts the whole image."""
    scale: tuple[PositiveFloat, PositiveFloat] = (0.5, 1.0)
    """The smallest and largest share of an image's area that crop=resized takes."""
    ratio: tuple[PositiveFloat, PositiveFloat] = (3 / 4, 4 / 3)
    """The smallest and largest aspect ratio that crop=resized takes."""
    pad: Annotated[int, Field(ge=0, le=1024)] = 4
    """The most pixels that crop=pad shifts by."""
    crop_size: Side | None = None
    """The size at which `crop=pad` works, before it resizes to `image_size`."""
    hflip: Probability = 0.5
    """The probability of flipping a training image horizontally."""
    vflip: Probability = 0
    """The probability of flipping a training image vertically."""
    color_jitter: Probability = 0
    """The largest relative change of brightness, contrast and saturation in training."""
    auto_augment: str | None = None
    """A timm augmentation policy, such as rand-m9-mstd0.5."""
    erase: Probability = 0
    """The probability of random erasing for a training image."""
    mixup: NonNegativeFloat = 0
    """Mixup's alpha. 0 is off."""
    cutmix: NonNegativeFloat = 0
    """CutMix's alpha. 0 is off."""
    mix_prob: Probability = 1
    """The probability that mixup or cutmix is applied to a batch."""

    label_smoothing: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """The share of each target's probability that is spread over the classes."""
    smooth_over: Literal["all", "others"] = "all"
    """Where label smoothing goes: to all classes, or to the others, as in MindSpore's zoo."""
    aux_factor: NonNegativeFloat = 0
    """The weight of an auxiliary head's loss."""
    class_weights: ClassWeights = "equal"
    """Class weights in the loss: equal, balanced (inverse frequency), inverse_log, or a list."""

    optimizer: OptimizerName = "adamw"
    """adamw, adam, sgd, momentum, nesterov, lion, rmsprop, adagrad, lamb, nadam or adan."""
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """The momentum of the SGD optimizers, rmsprop and thor."""
    nesterov: bool = False
    """Use Nesterov momentum with sgd."""
    weight_decay: NonNegativeFloat = 1e-4
    """The weight decay of all parameters that no_decay does not exempt."""
    no_decay: list[str] = Field(default=["biases", "norms", "declared"])
    """What has no weight decay: biases, norms, declared (by the model), or name patterns."""
    layer_decay: Annotated[float, Field(gt=0, le=10)] | None = None
    """Layer-wise rate decay: each layer's learning rate is this times the next layer's."""

    schedule: Literal["cosine", "step", "poly", "wsd", "constant"] = "cosine"
    """The learning-rate schedule: cosine, step, poly, wsd (hold, then cool down) or constant."""
    cooldown: Annotated[float, Field(ge=0, le=1)] = 0.2
    """The last share of the run, in which schedule=wsd lowers the learning rate to 0."""
    warmup_epochs: Annotated[float, Field(ge=0, le=1_000_000)] = 0.5
    """The length of the learning rate's linear warm-up, in epochs."""
    warmup_overlaps: bool = False
    """Start the cosine at step 0, as the presets do, instead of after the warm-up."""
    min_lr: NonNegativeFloat = 0
    """The final learning rate of schedule=cosine."""
    lr_epoch_stair: bool = False
    """Lower the learning rate of schedule=cosine only once an epoch."""
    milestones: list[PositiveInt] = Field(default=[30, 60, 90, 120])
    """The epochs at which schedule=step lowers the learning rate."""
    decay_rate: Annotated[float, Field(gt=0, le=1000)] = 0.1
    """The factor by which schedule=step multiplies the learning rate at each milestone."""
    power: PositiveFloat = 2
    """The exponent of schedule=poly."""
    warmup_start_lr: NonNegativeFloat = 0
    """The learning rate at the start of the warm-up of schedule=poly."""

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        for name in ("mean", "std"):
            values = getattr(self, name)
            if values is not None and len(values) != self.channels:
                raise ValueError(
                    f"{name} is {values}, but needs one value for each of channels={self.channels}."
                )
        for name in ("scale", "ratio"):
            least, most = getattr(self, name)
            if least > most:
                raise ValueError(f"{name} is [{least}, {most}]. Put the smaller value first.")
        if (
            self.optimizer in _SGD
            and (self.nesterov or self.optimizer == "nesterov")
            and not self.momentum
        ):
            raise ValueError("nesterov=true needs a momentum above 0.")
        if self.dataset is not None and not is_code(self.dataset):
            raise ValueError(
                f"dataset is {self.dataset!r}, but names code: file.py:Name or module:Name. "
                "For a folder, use --data."
            )
        return self

    def idle_keys(self) -> dict[str, str]:
        needs = (
            (("scale", "ratio"), self.crop == "resized", "crop=resized"),
            (("pad", "crop_size"), self.crop == "pad", "crop=pad"),
            (("mix_prob",), bool(self.mixup or self.cutmix), "mixup or cutmix"),
            (("momentum",), self.optimizer in (*_SGD, "rmsprop", "thor"), "optimizer=sgd"),
            (("nesterov",), self.optimizer in _SGD, "optimizer=sgd"),
            (("min_lr", "lr_epoch_stair"), self.schedule == "cosine", "schedule=cosine"),
            (("milestones", "decay_rate"), self.schedule == "step", "schedule=step"),
            (("cooldown",), self.schedule == "wsd", "schedule=wsd"),
            (("power", "warmup_start_lr"), self.schedule == "poly", "schedule=poly"),
        )
        idle = {key: need for keys, met, need in needs if not met for key in keys}
        return super().idle_keys() | idle


S = TypeVar("S", bound=ClassifySettings)


def with_model_input(settings: S) -> S:
    """Return `settings` with an unset `image_size`, `mean` or `std` taken from the model."""
    unset = [name for name in ("image_size", "mean", "std") if getattr(settings, name) is None]
    if not unset:
        return settings
    size, mean, std, _ = model_input(settings.model)
    if settings.channels == 1:
        mean, std = (round(fmean(mean), 4),), (round(fmean(std), 4),)
    defaults = {"image_size": size, "mean": list(mean), "std": list(std)}
    return settings.model_copy(update={name: defaults[name] for name in unset})


def with_published_framing(settings: S) -> S:
    """Return `settings` with the crop and interpolation that the pretrained weights expect.

    Values that the user set are kept. Weights from a file count as the published weights if the
    model's name has a pretrained tag, as in `resnet18.a1_in1k`.
    """
    is_tagged = "." in settings.model or is_published(settings.model)
    if not (settings.pretrained is True or (settings.pretrained and is_tagged)):
        return settings
    wanted = {"interpolation", *(["crop_pct", "squash"] if settings.crop == "resized" else [])}
    published = model_input(settings.model).framing
    unset = wanted.intersection(published) - settings.model_fields_set
    if published.get("interpolation") not in get_args(Interpolation):
        unset.discard("interpolation")
    return settings.model_copy(update={key: published[key] for key in unset})


_IMAGENET: dict[str, Any] = {
    "image_size": 224,
    "mean": [0.485, 0.456, 0.406],
    "std": [0.229, 0.224, 0.225],
    "scale": [0.08, 1.0],
    "squash": True,
    "optimizer": "sgd",
    "weight_decay": 1e-4,
    "no_decay": ["biases", "norms"],
    "label_smoothing": 0.1,
    "smooth_over": "others",
    "amp_level": "auto",
    "loss_scale_type": "fixed",
    "loss_scale": 1024,
    "warmup_overlaps": True,
}
_POLY = {"schedule": "poly", "lr": 0.1, "warmup_start_lr": 0.01, "warmup_epochs": 5}

PRESETS: dict[str, dict[str, Any]] = {
    "resnext50": {
        **_IMAGENET,
        "model": "resnext50_32x4d",
        "epochs": 150,
        "batch_size": 128,
        "lr": 0.4,
        "warmup_epochs": 1,
        "lr_epoch_stair": True,
        "color_jitter": 0.4,
    },
    "vgg16": {
        **_IMAGENET,
        "model": "vgg16",
        "epochs": 90,
        "lr": 0.04,
        "warmup_epochs": 0,
        "lr_epoch_stair": True,
    },
    "vgg16-cifar10": {
        **_POLY,
        "model": "vgg16_bn",
        "epochs": 70,
        "image_size": 224,
        "crop": "pad",
        "crop_size": 32,
        "optimizer": "sgd",
        "weight_decay": 5e-4,
        "no_decay": ["biases", "norms"],
        "label_smoothing": 0,
    },
    "dpn92": {
        **_IMAGENET,
        **_POLY,
        "model": "dpn92",
        "epochs": 180,
        "batch_size": 32,
        "no_decay": [],
        "label_smoothing": 0,
        "color_jitter": 0.4,
    },
    "resnet50": {
        **_IMAGENET,
        "model": "resnet50",
        "epochs": 90,
        "batch_size": 256,
        "lr": 0.8,
        "warmup_epochs": 5,
        "squash": False,
    },
}
