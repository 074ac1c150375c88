"""The `classify` recipe. Each of its parts is one method, which other recipes can override."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, Sampler
from torchvision.transforms import Compose, RandomErasing

import truestep as ts
from truestep.errors import InputError
from truestep.recipes.classify import models, optimization, pipelines, transforms
from truestep.recipes.classify.findings import augmented_batch, classify_all, describe
from truestep.recipes.classify.multi_label import SCORES, MultiLabelLoss, MultiLabelScores
from truestep.recipes.classify.pictures import Pictures, Splits, count_classes
from truestep.recipes.classify.pipelines import Pipeline, Transform, TransformedPictures
from truestep.recipes.classify.settings import (
    PRESETS,
    ClassifySettings,
    with_model_input,
    with_published_framing,
)
from truestep.recipes.classify.splits import SplitReader, show_counts
from truestep.recipes.common.base import Recipe
from truestep.recipes.common.class_weights import check_class_weights, class_weights
from truestep.recipes.common.deployment import Deployed, logits_of
from truestep.recipes.common.files import RunFiles
from truestep.recipes.common.findings import Finding
from truestep.recipes.common.holdout import Holdout
from truestep.recipes.common.mistakes import spread_over
from truestep.recipes.common.predictions import Prediction, ranked
from truestep.recipes.common.pretrained import apply_pretrained
from truestep.recipes.common.reader import PictureReader
from truestep.recipes.common.text import read_names
from truestep.recipes.config.given import Given
from truestep.recipes.config.settings import Settings

logger = logging.getLogger("truestep")

S = TypeVar("S", bound=ClassifySettings)

CLASSES, CLASS_COUNTS, MULTI_LABEL = "classes.txt", "class_counts.json", "multi_label.json"


class Classify(Recipe[S], Generic[S]):
    """A timm, torchvision or custom model on class folders, a CSV of labels, or packed files."""

    settings_class: ClassVar[type[Settings]] = ClassifySettings
    presets = PRESETS
    changeable = frozenset(
        {"val_split", "check_images", "crop_pct", "squash"}
        | {"scale", "ratio", "pad", "hflip", "vflip", "color_jitter", "auto_augment", "erase"}
        | {"mixup", "cutmix", "mix_prob", "label_smoothing", "smooth_over", "aux_factor"}
        | {"schedule", "warmup_epochs", "min_lr", "lr_epoch_stair", "milestones", "decay_rate"}
        | {"power", "warmup_start_lr", "warmup_overlaps", "cooldown"}
        | {"score_on", "labels", "file_column", "max_bad_pictures", "pixel_range"}
    )
    data_keys = frozenset(
        {"ignore_files", "train_split", "split_column", "image_column", "label_column"}
        | {"label_separator", "train_on_scored"}
    )
    ranks_classes = True

    splits: Splits
    classes: list[str]
    multi_label = False
    _frozen_norms: Sequence[str] = ()

    def __init__(self, settings: S, files: RunFiles, max_steps: int | None = None) -> None:
        super().__init__(with_model_input(settings), files, max_steps)
        self.reader = PictureReader(self.settings, files)
        self.holdout = Holdout(files)

    @classmethod
    def resolve(cls, given: Given) -> Settings:
        if models.is_published(str(given.values.get("model"))):
            given = Given({"pretrained": True}) | given
        settings = super().resolve(given)
        assert isinstance(settings, ClassifySettings)
        try:
            models.model_input(settings.model)
            if settings.pretrained is True:
                models.check_has_weights(settings.model)
        except InputError as error:
            raise given.error("model", str(error)) from None
        if settings.freeze_backbone and not settings.pretrained:
            logger.warning("freeze_backbone keeps random weights, since pretrained is false.")
        return with_published_framing(with_model_input(settings))

    @property
    def num_classes(self) -> int:
        return self.settings.num_classes or len(self.classes)

    @property
    def image_size(self) -> int:
        assert self.settings.image_size is not None
        return self.settings.image_size

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.settings.channels, self.image_size, self.image_size

    @property
    def has_data(self) -> bool:
        return bool(self.settings.data or self.settings.dataset)

    def read_splits(self) -> Splits:
        known = read_names(self.files.path(CLASSES)) if self.files.has(CLASSES) else None
        reader = SplitReader(
            self.settings,
            self.reader,
            self.holdout,
            self.files,
            training=not self.scores_other_data,
            known=known,
            multi_label=self.files.has(MULTI_LABEL),
        )
        if self.settings.hub_name and not self.settings.dataset:
            return reader.read(Path(self.settings.hub_name))
        needs_no_path = self.settings.dataset and self.settings.data is None
        return reader.read(None if needs_no_path else self.data_path())

    def read_data(self) -> None:
        self.splits = splits = self.read_splits()
        self.classes, self.multi_label = splits.classes, splits.multi_label
        found = self.classes
        if len(found) > self.num_classes or (self.multi_label and len(found) < self.num_classes):
            raise InputError(
                f"num_classes={self.num_classes}, but the data has {len(found)} classes. "
                "Leave num_classes out."
            )
        kept = read_names(self.files.path(CLASSES)) if self.files.has(CLASSES) else found
        if kept != found:
            differing = sorted(set(kept) ^ set(found))[:8] or "their order"
            raise InputError(
                f"the data's classes differ from the run's in {differing}. Use data with the same "
                "classes, or train a new run in another folder."
            )
        check_class_weights(self.settings.class_weights, len(found))
        show_counts(splits)

    def prepare(self) -> None:
        self.reader.keep()
        self.holdout.keep()
        if self.multi_label:
            self.files.keep_json(MULTI_LABEL, True)
        if self.settings.class_weights != "equal":
            self.files.keep_json(CLASS_COUNTS, count_classes(self.splits.train, len(self.classes)))
        self.files.keep_lines(CLASSES, self.classes)  # Last, since it marks the run as started.

    def restore(self) -> None:
        self.classes = read_names(self.files.path(CLASSES))
        self.multi_label = self.files.has(MULTI_LABEL)

    def dry_run(self) -> Iterable[str]:
        self.train_transform()
        if self.has_data:
            self.read_data()
            yield f"The data can be read, with {len(self.classes)} classes."
            if not self.reader.can_open:
                yield "The pictures were not checked, since a dry run doesn't unpack them."

    def stand_in(self) -> bool:
        settings = self.settings
        if self.has_data:
            self.prepare()
            return True
        weights = settings.class_weights
        count = len(weights) if isinstance(weights, list) else settings.num_classes or 1000
        self.classes = [str(label) for label in range(count)]
        self.multi_label = bool(settings.multi_label)
        self.files.keep_json(CLASS_COUNTS, [1] * count)
        return True

    def build_model(self, *, download: bool) -> nn.Module:
        """Build the bare model, with its library's pretrained weights if `download` is set."""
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
        models.check_fits(network, self.settings.model, self.shape, [self.num_classes])
        if self.settings.freeze_backbone:
            self._frozen_norms = models.freeze_backbone(
                network, self.settings.model, self.num_classes
            )
        return network

    def trainer_options(self) -> dict[str, Any]:
        """Return the trainer's options, with frozen norms in eval mode to keep their statistics."""
        keep_eval = [*self._frozen_norms, *(self.settings.keep_eval or ())]
        return super().trainer_options() | ({"keep_eval": keep_eval} if keep_eval else {})

    def build_loss(self) -> nn.Module:
        settings = self.settings
        weights = class_weights(settings.class_weights, self.files.read_json(CLASS_COUNTS) or ())
        if self.multi_label:
            return MultiLabelLoss(settings.label_smoothing, weights)
        return ts.CrossEntropy(
            settings.label_smoothing,
            smooth_over=settings.smooth_over,
            weight=weights and [*weights, *[0] * (self.num_classes - len(weights))],
            aux_factor=settings.aux_factor,
        )

    def build_metrics(self) -> Any:
        if self.multi_label:
            return {"scores": MultiLabelScores()}
        return {"top_1_accuracy", *(["top_5_accuracy"] if len(self.classes) > 5 else [])}

    def score_names(self) -> list[str] | None:
        if type(self).build_metrics is not Classify.build_metrics:
            return None
        return ["loss", *(SCORES if self.multi_label else sorted(self.build_metrics()))]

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
        return optimization.build_optimizer(self.parameter_groups(network), self.settings)

    def build_schedule(self, steps_per_epoch: int, total_steps: int) -> ts.schedules.Schedule:
        return optimization.build_schedule(self.settings, steps_per_epoch, total_steps)

    def colouring(self) -> list[transforms.Step]:
        """Return the transforms that follow the cropping and flipping of a training image."""
        return transforms.colouring(self.settings)

    def erasing(self) -> list[RandomErasing]:
        return transforms.erasing(self.settings)

    def train_transform(self) -> Transform:
        """Return the whole training transform, from a PIL image to a tensor, for the host."""
        settings = self.settings
        shaping = [*transforms.cropping(settings), *transforms.flipping(settings)]
        to_floats = [*transforms.to_pixels(settings), *transforms.normalisation(settings)]
        return Compose([*shaping, *self.colouring(), *to_floats, *self.erasing()])

    def eval_transform(self) -> Transform:
        """Return the whole evaluation transform, from a PIL image to a tensor, for the host."""
        parts = transforms.framing, transforms.to_pixels, transforms.normalisation
        return Compose([step for part in parts for step in part(self.settings)])

    def train_sampler(self, dataset: Dataset[Any]) -> Sampler[int] | None:
        """Return the sampler for the training data, or None to shuffle it."""
        return None

    def train_collate(self) -> Callable[[Any], Any] | None:
        return self._mixing()

    def _mixing(self) -> transforms.Mixing | None:
        mixes = self.settings.mixup or self.settings.cutmix
        return transforms.Mixing(self.settings, self.num_classes) if mixes else None

    def train_pipeline(self) -> Pipeline:
        if self._stays_on_host("train_transform", "train_collate"):
            return Pipeline(self.train_transform(), collate=self.train_collate())
        return pipelines.for_training(
            self.settings, self.colouring(), self.erasing(), self._mixing()
        )

    def eval_pipeline(self) -> Pipeline:
        if self._stays_on_host("eval_transform"):
            return Pipeline(self.eval_transform())
        return pipelines.for_evaluation(self.settings)

    def _stays_on_host(self, *methods: str) -> bool:
        """Whether a subclass overrides any of the transform-building `methods`.

        If so, its transforms run on each image on the CPU, and not on batches on the device.
        """
        return any(getattr(type(self), name) is not getattr(Classify, name) for name in methods)

    def train_data(self) -> DataLoader[Any]:
        dataset, collate = self._dataset(self.splits.train, training=True)
        sampler = self.train_sampler(dataset)
        return DataLoader(
            dataset,
            self.settings.batch_size,
            shuffle=sampler is None,
            sampler=sampler,
            collate_fn=collate,
            drop_last=self.settings.drop_last,
            num_workers=self.settings.workers,
        )

    def validation_data(self) -> DataLoader[Any]:
        return self._whole_split(self.splits.val)

    def score(self, trainer: ts.Trainer) -> dict[str, Any]:
        split, pictures = self._scored()
        if self.settings.score_on == "test":
            logger.info("Scoring the %d %s pictures.", len(pictures), split)
        known = trainer.scores if split == "validation" else None
        return known or trainer.eval(self._whole_split(pictures))

    def _scored(self) -> tuple[str, Pictures]:
        if self.settings.score_on == "test" and self.splits.test:
            return "test", self.splits.test
        return "validation", self.splits.val

    def _whole_split(self, pictures: Pictures) -> DataLoader[Any]:
        (dataset, collate), settings = self._dataset(pictures, training=False), self.settings
        return DataLoader(
            dataset, settings.batch_size, num_workers=settings.workers, collate_fn=collate
        )

    def _dataset(
        self, pictures: Pictures, *, training: bool
    ) -> tuple[Dataset[Any], Callable[[Any], Any] | None]:
        """Return a dataset of `pictures` and the collate function to load it with."""
        settings, reader = self.settings, self.reader
        count = len(self.splits.train) + len(self.splits.val)
        if transforms.work_on_whole_batches(settings, count) and reader.can_open:
            choose = self.eval_pipeline().choose
            held = pipelines.in_memory(pictures, settings, choose, reader, training=training)
            return held, self.train_collate() if training else None
        pipeline = self.train_pipeline() if training else self.eval_pipeline()
        dataset = TransformedPictures(pictures, pipeline, reader, training=training)
        return dataset.for_trainer(), dataset.collate

    def findings(self, trainer: ts.Trainer) -> Iterator[Finding]:
        split, pictures = self._scored()
        dataset = TransformedPictures(pictures, self.eval_pipeline(), self.reader, training=False)
        found = classify_all(trainer, dataset, len(self.classes), self.settings)
        yield from describe(found, pictures, self.classes, split)
        few = self.splits.train.take(spread_over(len(self.splits.train), 12))
        yield augmented_batch(*self._dataset(few, training=True), self.classes, self.settings)
        yield from self.reader.findings()

    def predict(
        self, trainer: ts.Trainer, inputs: Sequence[str], out: Path
    ) -> Iterator[Prediction]:
        """Yield the path, class and probability of each input image, or each image in a folder."""
        pipeline = self.eval_pipeline()
        pictures = self.reader.each_input(inputs, pipeline.choose)
        pixels = ((path, pipeline.on_host(picture)) for path, picture in pictures)
        while batch := list(islice(pixels, self.settings.batch_size)):
            (images,) = pipeline.finish([torch.stack([row for _, row in batch])], trainer.device)
            output = trainer.predict(images)
            logits = logits_of(output)[:, : len(self.classes)].float().cpu()
            chances = logits.sigmoid() if self.multi_label else logits.softmax(1)
            for (path, _), scores in zip(batch, chances, strict=True):
                yield ranked(
                    str(path), scores, self.classes, self.top_k, multi_label=self.multi_label
                )

    def metadata(self) -> dict[str, Any]:
        drafts = self.eval_pipeline().choose is not None
        return {
            "classes": self.classes,
            "activation": "sigmoid" if self.multi_label else "softmax",
            "preprocessing": transforms.describe(
                self.settings, self.reader.pixel_range, drafts=drafts
            ),
        }

    def deploy(self, network: nn.Module, size: tuple[int, int] | None) -> Deployed:
        if size not in (None, self.shape[1:]):
            raise InputError(f"this run takes image_size={self.image_size}. Leave --size out.")
        mean, std = transforms.statistics(self.settings)
        return Deployed(network, self.shape, mean, std, classes=len(self.classes))
