"""The `segment` recipe."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from torchvision.transforms import Compose, Normalize, ToTensor

import truestep as ts
from truestep.errors import InputError
from truestep.recipes.classify.models import build_model, check_fits, check_has_weights, model_input
from truestep.recipes.common.base import Recipe
from truestep.recipes.common.class_weights import check_class_weights, class_weights
from truestep.recipes.common.deployment import Deployed
from truestep.recipes.common.files import RunFiles
from truestep.recipes.common.findings import Finding, Gallery, Thumbnail
from truestep.recipes.common.holdout import Holdout
from truestep.recipes.common.inventory import Inventory
from truestep.recipes.common.mistakes import as_picture, spread_over
from truestep.recipes.common.predictions import Prediction
from truestep.recipes.common.pretrained import apply_pretrained
from truestep.recipes.common.reader import PictureReader
from truestep.recipes.common.text import read_lines
from truestep.recipes.common.warmup import warmed_up
from truestep.recipes.config.code import is_code
from truestep.recipes.config.given import Given
from truestep.recipes.config.settings import Settings
from truestep.recipes.segment.classes import Classes
from truestep.recipes.segment.coco import folder_of
from truestep.recipes.segment.data import Augmentation, LabelledPictures
from truestep.recipes.segment.findings import describe, label_pixels, painted
from truestep.recipes.segment.masks import IGNORED
from truestep.recipes.segment.overlay import class_colours, legend, overlay, palette_mask
from truestep.recipes.segment.pspnet import PSPNet
from truestep.recipes.segment.settings import PRESETS, SegmentSettings
from truestep.recipes.segment.source import SegmentSource
from truestep.recipes.segment.splits import read_segmentation_data

logger = logging.getLogger("truestep")

CLASSES, CLASS_PIXELS = "classes.txt", "class_pixels.txt"
MASK_VALUES, USUAL_SIZE = "mask_values.json", "usual_size.json"


class Segment(Recipe[SegmentSettings]):
    """Label every pixel, with PSPNet on a dilated ResNet, or with a network of your own."""

    settings_class = SegmentSettings
    presets = PRESETS
    changeable = frozenset({"score_on", "max_bad_pictures", "pixel_range"})
    data_keys = frozenset(
        {"ignore_files", "splits_from", "train_split", "val_split", "split_column"}
        | {"image_column", "mask_column"}
    )

    def __init__(
        self, settings: SegmentSettings, files: RunFiles, max_steps: int | None = None
    ) -> None:
        super().__init__(settings, files, max_steps)
        self.reader, self.holdout = PictureReader(settings, files), Holdout(files)

    @classmethod
    def resolve(cls, given: Given) -> Settings:
        if is_code(given.values.get("model")):
            given = Given({"pretrained": False, "shorter_side": None}) | given
        settings = super().resolve(given)
        assert isinstance(settings, SegmentSettings)
        try:
            model_input(settings.model)
            if settings.pretrained is True:
                check_has_weights(settings.model)
        except InputError as error:
            raise given.error("model", str(error)) from None
        return settings

    @cached_property
    def statistics(self) -> tuple[Sequence[float], Sequence[float]]:
        return model_input(self.settings.model)[1:3]

    @cached_property
    def normalise(self) -> Callable[[Image.Image], Tensor]:
        return Compose([ToTensor(), Normalize(*self.statistics)])

    @property
    def has_data(self) -> bool:
        return super().has_data and self.reader.can_open

    def read_data(self) -> None:
        settings, known = self.settings, self._kept_classes()
        root = Path(settings.hub_name) if settings.hub_name else self.data_path()
        training = not self.scores_other_data
        tree = Inventory(folder_of(root), settings.ignore_files, self.files)
        removed = self.reader.begin(tree.root, own_data=training)
        names = known.names if known else None
        source = SegmentSource(root, tree, settings, self.reader, training, removed, names)
        if (dataset := read_segmentation_data(source, self.holdout, known)) is None:
            return
        self.dataset = dataset
        classes, pictures = self.dataset.classes, len(self.dataset.splits["train"])
        if pictures < settings.batch_size and training:
            raise InputError(
                f"{root} has {pictures} training pictures, fewer than batch_size="
                f"{settings.batch_size}. Add pictures, or lower batch_size."
            )
        check_class_weights(settings.class_weights, len(classes))
        if known and known.names != classes:
            raise InputError(
                f"{root} has the classes {', '.join(classes)}, but the run has "
                f"{', '.join(known.names)}. Give the data the run's classes.txt."
            )
        total = max(sum(self.dataset.training_pixels), 1)
        shares = zip(classes, self.dataset.training_pixels, strict=True)
        listing = ", ".join(f"{name} {pixels / total:.1%}" for name, pixels in shares)
        logger.info("The classes' shares of the training pixels: %s.", listing)

    def _kept_classes(self) -> Classes | None:
        if not self.files.has(CLASSES):
            return None
        names, table = read_lines(self.files.path(CLASSES)), self.files.read_json(MASK_VALUES)
        return Classes(names, {int(value): n for value, n in table.items()}, "the run")

    def prepare(self) -> None:
        self.reader.keep()
        self.holdout.keep()
        self.files.keep_json(MASK_VALUES, self.dataset.table)
        self.files.keep_json(USUAL_SIZE, self.dataset.usual_size)
        self.files.keep_lines(CLASS_PIXELS, map(str, self.dataset.training_pixels))
        self.files.keep_lines(CLASSES, self.dataset.classes)  # Last, since it marks a started run.

    def restore(self) -> None:
        self.classes = read_lines(self.files.path(CLASSES))
        self.class_pixels = [int(line) for line in read_lines(self.files.path(CLASS_PIXELS))]

    def dry_run(self) -> Iterable[str]:
        if self.has_data:
            self.read_data()
        if not self.reader.can_open:
            yield "The pictures and masks were not checked, since a dry run doesn't unpack them."
        elif self.has_data:
            sizes = (f"{len(pairs)} {split}" for split, pairs in self.dataset.splits.items())
            yield f"{len(self.dataset.classes)} classes. Pictures: {', '.join(sizes)}."

    def stand_in(self) -> bool:
        if not super().stand_in():
            weights = self.settings.class_weights
            count = len(weights) if isinstance(weights, list) else self.settings.num_classes or 2
            self.classes, self.class_pixels = [str(label) for label in range(count)], [1] * count
        return True

    def build_network(self, *, pretrained: bool) -> nn.Module:
        settings, classes = self.settings, len(self.classes)
        if is_code(settings.model):
            network = build_model(settings.model, classes, arguments=settings.model_args)
            size = settings.image_size
            crop = (size, size) if isinstance(size, int) else size
            check_fits(network, settings.model, (3, *crop), (classes, *crop))
        else:
            network = self._pspnet(download=pretrained and settings.pretrained is True)
        if isinstance(settings.pretrained, Path):
            apply_pretrained(network, settings.pretrained, self.files, load=pretrained)
        return network

    def _pspnet(self, *, download: bool) -> PSPNet:
        settings = self.settings
        arguments = {
            "features_only": True,
            "output_stride": settings.output_stride,
            "out_indices": (settings.stages - 1, settings.stages),
        }
        return PSPNet(
            build_model(
                settings.model, 0, pretrained=download, arguments=arguments | settings.model_args
            ),
            len(self.classes),
            width=settings.head_width,
            dropout=settings.dropout,
            auxiliary=settings.aux_factor > 0,
            shorter_side=settings.shorter_side,
        )

    def build_loss(self) -> nn.Module:
        weights = class_weights(self.settings.class_weights, self.class_pixels)
        return ts.CrossEntropy(
            weight=weights, ignore_index=IGNORED, aux_factor=self.settings.aux_factor
        )

    def build_optimizer(self, network: nn.Module) -> Optimizer:
        settings = self.settings
        groups = ts.optim.parameter_groups(network, settings.weight_decay)
        if settings.optimizer == "sgd":
            return torch.optim.SGD(groups, settings.lr, momentum=settings.momentum)
        return torch.optim.AdamW(groups, settings.lr, betas=(settings.momentum, 0.999))

    def build_metrics(self) -> Any:
        return {"miou": ts.metrics.MeanIoU(ignore_index=IGNORED, class_names=self.classes)}

    def score_names(self) -> list[str] | None:
        return ["loss", "miou", *(f"iou/{name}" for name in self.classes)]

    def build_schedule(self, steps_per_epoch: int, total_steps: int) -> ts.schedules.Schedule:
        s = self.settings
        poly = partial(ts.schedules.polynomial, s.lr, power=s.poly_power)
        return warmed_up(poly, total_steps, s.warmup_steps, overlap=s.warmup_overlaps)

    def train_data(self) -> DataLoader[Any]:
        return DataLoader(
            self._pictures("train", Augmentation(self.settings)),
            self.settings.batch_size,
            shuffle=True,
            drop_last=True,  # a last batch of one would break the pyramid's BatchNorm
            num_workers=self.settings.workers,
        )

    def validation_data(self) -> DataLoader[Any]:
        return self._whole_pictures("val")

    def score(self, trainer: ts.Trainer) -> dict[str, Any]:
        split = self._scored_split()
        logger.info("Scoring the %d %s pictures.", len(self.dataset.splits[split]), split)
        known = trainer.scores if split == "val" else None
        return known or trainer.eval(self._whole_pictures(split))

    def findings(self, trainer: ts.Trainer) -> Iterator[Finding]:
        split, (mean, std) = self._scored_split(), self.statistics
        shown = partial(as_picture, mean=mean, std=std)
        scored = self._pictures(split)
        if self.max_steps is not None:  # A run cut by --max-steps should end quickly.
            scored.pairs = [scored.pairs[index] for index in spread_over(len(scored), 32)]
        yield from describe(trainer, scored, self.classes, split, shown)
        train = self._pictures("train", Augmentation(self.settings))
        crops = [train[index] for index in spread_over(len(train), 10)]
        batch = [Thumbnail.of(painted(shown(image), mask, self.classes)) for image, mask in crops]
        yield Gallery(title="An augmented batch", note="under its masks", pictures=batch)
        yield from self.reader.findings()

    def predict(
        self, trainer: ts.Trainer, inputs: Sequence[str], out: Path
    ) -> Iterator[Prediction]:
        colours = class_colours(self.classes)
        taken: set[str] = set()
        for path, picture in self.reader.each_input(inputs):
            labels = label_pixels(trainer, self.normalise(picture)).numpy()
            mask = palette_mask(labels, colours)

            name = path.stem
            while name.casefold() in taken:
                name = f"{path.parent.name}_{name}"
            taken.add(name.casefold())
            files = {kind: str(out / f"{name}_{kind}.png") for kind in ("mask", "overlay")}
            out.mkdir(parents=True, exist_ok=True)
            mask.save(files["mask"])
            overlay(picture, mask).save(files["overlay"])
            shares = np.bincount(labels.ravel(), minlength=len(self.classes)) / labels.size
            yield Prediction(
                f"{files['overlay']}: {legend(labels, self.classes, colours)}",
                {
                    "input": str(path),
                    **files,
                    "shares": dict(zip(self.classes, shares.tolist(), strict=True)),
                },
            )

    def metadata(self) -> dict[str, Any]:
        mean, std = self.statistics
        preprocessing = {
            "colour": "RGB",
            "mean": mean,
            "std": std,
            "pixel_range": self.reader.pixel_range,
        }
        return {"classes": self.classes, "activation": "softmax", "preprocessing": preprocessing}

    def deploy(self, network: nn.Module, size: tuple[int, int] | None) -> Deployed:
        if size is None and (usual := self.files.read_json(USUAL_SIZE)):
            size = usual[::-1]
        if size is None:
            raise InputError("this run has not kept its pictures' size. Add --size, as in 640x480.")
        height, width = size
        logger.info("The model takes pictures of %dx%d pixels (see --size).", width, height)
        return Deployed(network, (3, height, width), *self.statistics, classes=len(self.classes))

    def _scored_split(self) -> str:
        return self.settings.score_on if self.settings.score_on in self.dataset.splits else "val"

    def _pictures(self, split: str, augment: Augmentation | None = None) -> LabelledPictures:
        return LabelledPictures(self.dataset.splits[split], self.reader, self.normalise, augment)

    def _whole_pictures(self, split: str) -> DataLoader[Any]:
        """Return a loader of uncropped images, one per batch since their sizes may differ."""
        return DataLoader(self._pictures(split), batch_size=1, num_workers=self.settings.workers)
