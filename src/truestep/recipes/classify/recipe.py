"""The `classify` recipe. Each part is one method, for other recipes to override."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar, Generic, TypeVar

import torch
from PIL import Image
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, Sampler, TensorDataset
from torchvision.transforms import Compose

import truestep as ts
from truestep.errors import InputError
from truestep.recipes.classify import models, transforms
from truestep.recipes.classify.layouts import read_splits
from truestep.recipes.classify.pictures import PictureArray, Pictures, Splits, TransformedPictures
from truestep.recipes.classify.settings import PRESETS, ClassifySettings
from truestep.recipes.common.base import Recipe
from truestep.recipes.common.files import RunFiles
from truestep.recipes.common.images import find_pictures, open_image
from truestep.recipes.common.pretrained import apply_pretrained
from truestep.recipes.common.text import read_names
from truestep.recipes.config.given import Given
from truestep.recipes.config.settings import Settings

logger = logging.getLogger("truestep")

S = TypeVar("S", bound=ClassifySettings)
Transform = Callable[[Image.Image], Tensor]

MAX_BYTES_IN_MEMORY = 1 << 30


class Classify(Recipe[S], Generic[S]):
    """Any timm or torchvision model on class folders, CIFAR-10, IDX or MindRecord files."""

    settings_class: ClassVar[type[Settings]] = ClassifySettings
    presets = PRESETS
    changeable = frozenset(
        {"val_split", "check_images", "crop_pct", "squash"}
        | {"scale", "ratio", "pad", "hflip", "vflip", "color_jitter", "auto_augment", "erase"}
        | {"mixup", "cutmix", "mix_prob", "label_smoothing", "smooth_over", "aux_factor"}
        | {"schedule", "warmup_epochs", "min_lr", "lr_epoch_stair", "milestones", "decay_rate"}
        | {"power", "warmup_start_lr"}
    )

    splits: Splits
    classes: list[str]

    def __init__(self, settings: S, files: RunFiles, max_steps: int | None = None) -> None:
        super().__init__(_with_model_input(settings), files, max_steps)

    @classmethod
    def resolve(cls, given: Given) -> Settings:
        settings = super().resolve(given)
        assert isinstance(settings, ClassifySettings)
        try:
            models.model_input(settings.model)
        except InputError as error:
            raise given.error("model", str(error)) from None
        return _with_model_input(settings)

    @property
    def num_classes(self) -> int:
        return self.settings.num_classes or len(self.classes)

    @property
    def image_size(self) -> int:
        assert self.settings.image_size is not None
        return self.settings.image_size

    def read_splits(self) -> Splits:
        return read_splits(self.data_path(), self.settings, training=not self.scores_other_data)

    def read_data(self) -> None:
        self.splits = self.read_splits()
        self.classes = found = self.splits.classes
        if len(found) > self.num_classes:
            raise InputError(
                f"num_classes={self.num_classes}, but the data has {len(found)} classes. "
                "Leave num_classes out."
            )
        kept = (
            read_names(self.files.path("classes.txt")) if self.files.has("classes.txt") else found
        )
        if kept != found:
            differing = sorted(set(kept) ^ set(found))[:8] or "their order"
            raise InputError(
                f"the data's classes differ from the run's in {differing}. Use data with the same "
                "classes, or start a new run with another --out."
            )
        train, val = len(self.splits.train), len(self.splits.val)
        logger.info("%d classes, %d training and %d validation pictures.", len(found), train, val)

    def prepare(self) -> None:
        self.files.keep_lines("classes.txt", self.classes)

    def restore(self) -> None:
        self.classes = read_names(self.files.path("classes.txt"))

    def dry_run(self) -> Iterable[str]:
        self.classes = [str(label) for label in range(1000)]  # unless there is data to say
        yield from super().dry_run()
        self.train_transform()
        network = self.build_network(pretrained=False)
        self.build_optimizer(network)
        size = sum(parameter.numel() for parameter in network.parameters())
        yield f"{self.settings.model} has {size:,} parameters with {self.num_classes} classes."

    def build_model(self, *, download: bool) -> nn.Module:
        """The bare model, with its library's own weights if `download`."""
        return models.build_model(
            self.settings.model,
            self.num_classes,
            channels=self.settings.channels,
            image_size=self.image_size,
            pretrained=download,
            arguments=self.settings.model_args,
        )

    def build_network(self, *, pretrained: bool) -> nn.Module:
        source = self.settings.pretrained
        network = self.build_model(download=pretrained and source is True)
        if isinstance(source, Path):
            apply_pretrained(network, source, self.files, load=pretrained)
        models.check_fits(network, self.settings.model, self.settings.channels, self.image_size)
        return network

    def build_loss(self) -> nn.Module:
        settings = self.settings
        return ts.CrossEntropy(
            settings.label_smoothing,
            smooth_over=settings.smooth_over,
            aux_factor=settings.aux_factor,
        )

    def build_metrics(self) -> set[str]:
        return {"top_1_accuracy", *(["top_5_accuracy"] if len(self.classes) > 5 else [])}

    def parameter_groups(self, network: nn.Module) -> list[dict[str, Any]]:
        settings = self.settings
        return ts.optim.parameter_groups(
            network,
            settings.weight_decay,
            no_decay=settings.no_decay,
            lr=settings.lr,
            layer_decay=settings.layer_decay,
        )

    def build_optimizer(self, network: nn.Module) -> Optimizer:
        settings, groups = self.settings, self.parameter_groups(network)
        if settings.optimizer == "sgd":
            return torch.optim.SGD(
                groups, settings.lr, momentum=settings.momentum, nesterov=settings.nesterov
            )
        kind = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[settings.optimizer]
        return kind(groups, settings.lr)

    def build_schedule(self, steps_per_epoch: int, total_steps: int) -> ts.schedules.Schedule:
        settings, schedules = self.settings, ts.schedules
        lr, warmup_steps = settings.lr, round(settings.warmup_epochs * steps_per_epoch)
        match settings.schedule:
            case "poly":
                return schedules.warmup_poly(
                    lr,
                    total_steps,
                    warmup_steps=warmup_steps,
                    start_lr=settings.warmup_start_lr,
                    power=settings.power,
                )
            case "cosine":
                main = schedules.cosine(lr, total_steps, min_lr=settings.min_lr)
                if settings.lr_epoch_stair:
                    main = schedules.stair(main, steps_per_epoch)
            case "step":
                steps = [epoch * steps_per_epoch for epoch in settings.milestones]
                main = schedules.multi_step(lr, steps, decay_rate=settings.decay_rate)
            case "constant":
                main = schedules.constant(lr)
        return schedules.ramp(main, warmup_steps)

    def train_transform(self) -> Transform:
        parts = transforms.augmentation, transforms.to_pixels, transforms.normalisation
        return Compose(
            [step for part in (*parts, transforms.erasing) for step in part(self.settings)]
        )

    def eval_transform(self) -> Transform:
        parts = transforms.framing, transforms.to_pixels, transforms.normalisation
        return Compose([step for part in parts for step in part(self.settings)])

    def train_sampler(self, dataset: Dataset[Any]) -> Sampler[int] | None:
        """None shuffles."""
        return None

    def train_collate(self) -> Callable[[Any], Any] | None:
        mixes = self.settings.mixup or self.settings.cutmix
        return transforms.Mixing(self.settings, self.num_classes) if mixes else None

    def train_data(self) -> DataLoader[Any]:
        dataset = self._dataset(self.splits.train, training=True)
        sampler = self.train_sampler(dataset)
        return DataLoader(
            dataset,
            self.settings.batch_size,
            shuffle=sampler is None,
            sampler=sampler,
            collate_fn=self.train_collate(),
            drop_last=self.settings.drop_last,
            num_workers=self.settings.workers,
        )

    def validation_data(self) -> DataLoader[Any]:
        dataset = self._dataset(self.splits.val, training=False)
        return DataLoader(dataset, self.settings.batch_size, num_workers=self.settings.workers)

    def _dataset(self, pictures: Pictures, *, training: bool) -> Dataset[Any]:
        settings = self.settings
        if not self._works_on_whole_batches():
            transform = self.train_transform() if training else self.eval_transform()
            return TransformedPictures(pictures, transform)
        shape = (settings.channels, self.image_size, self.image_size)
        if not (isinstance(pictures, PictureArray) and pictures.pixels.shape[1:] == shape):
            decode = Compose([*transforms.framing(settings), *transforms.to_pixels(settings)])
            pixels = torch.empty(len(pictures), *shape, dtype=torch.uint8)
            labels = torch.empty(len(pictures), dtype=torch.int64)
            for index in range(len(pictures)):
                picture, labels[index] = pictures[index]
                pixels[index] = decode(picture)
            pictures = PictureArray(pixels, labels)
        assert settings.mean is not None and settings.std is not None
        pad, flip = (settings.pad, bool(settings.hflip)) if training else (0, False)
        return ts.data.Transformed(
            TensorDataset(pictures.pixels, pictures.labels),
            ts.data.ImageTransform(settings.mean, settings.std, pad, flip),
        )

    def _works_on_whole_batches(self) -> bool:
        """Whether the pictures fit in memory, and the device can augment them a batch at a time."""
        s = self.settings
        size = (len(self.splits.train) + len(self.splits.val)) * s.channels * self.image_size**2
        return (
            size <= MAX_BYTES_IN_MEMORY
            and s.crop == "pad"
            and s.crop_size in (None, s.image_size)
            and s.crop_pct in (None, 1)
            and s.hflip in (0, 0.5)
            and not (s.vflip or s.color_jitter or s.auto_augment or s.erase or s.mixup or s.cutmix)
        )

    def predict(self, trainer: ts.Trainer, inputs: Sequence[str], out: Path) -> Iterator[str]:
        """For each picture, or each in a folder: its path, its class and the probability."""
        paths = find_pictures(inputs)
        transform, batch_size = self.eval_transform(), self.settings.batch_size
        for start in range(0, len(paths), batch_size):
            batch = paths[start : start + batch_size]
            logits = trainer.predict(torch.stack([transform(open_image(path)) for path in batch]))
            chances, labels = logits[:, : len(self.classes)].softmax(1).max(1)
            for path, chance, label in zip(batch, chances.tolist(), labels.tolist(), strict=True):
                yield f"{path}\t{self.classes[label]}\t{chance:.3f}"


def _with_model_input(settings: S) -> S:
    """The settings, with the model's own picture size and statistics where none were given."""
    unset = [name for name in ("image_size", "mean", "std") if getattr(settings, name) is None]
    if not unset:
        return settings
    size, mean, std = models.model_input(settings.model)
    if settings.channels == 1:
        mean, std = (round(fmean(mean), 4),), (round(fmean(std), 4),)
    own = {"image_size": size, "mean": list(mean), "std": list(std)}
    return settings.model_copy(update={name: own[name] for name in unset})
