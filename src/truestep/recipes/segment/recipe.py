"""The `segment` recipe."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from torchvision.transforms import Compose, Normalize, ToTensor

import truestep as ts
from truestep.errors import InputError
from truestep.recipes.classify.models import build_model, model_input
from truestep.recipes.common.base import Recipe
from truestep.recipes.common.images import find_pictures, open_image
from truestep.recipes.common.pretrained import apply_pretrained
from truestep.recipes.common.text import read_lines
from truestep.recipes.segment.data import Augmentation, LabelledPictures
from truestep.recipes.segment.layouts import IGNORED, read_layout
from truestep.recipes.segment.overlay import class_colours, legend, overlay, palette_mask
from truestep.recipes.segment.pspnet import PSPNet
from truestep.recipes.segment.settings import PRESETS, SegmentSettings

logger = logging.getLogger("truestep")


class Segment(Recipe[SegmentSettings]):
    """Label every pixel, with PSPNet on a dilated ResNet."""

    settings_class = SegmentSettings
    presets = PRESETS
    changeable = frozenset({"score_on"})

    @cached_property
    def normalise(self) -> Callable[[Image.Image], Tensor]:
        _, mean, std = model_input(self.settings.model)
        return Compose([ToTensor(), Normalize(mean, std)])

    def read_data(self) -> None:
        settings, root = self.settings, self.data_path()
        model_input(settings.model)  # refuses an unknown name before the masks are read
        self.layout = read_layout(root, settings.num_classes, hold_out=not self.scores_other_data)
        classes, pictures = self.layout.classes, len(self.layout.splits["train"])
        if pictures < settings.batch_size and not self.scores_other_data:
            raise InputError(
                f"{root} has {pictures} training pictures, fewer than batch_size="
                f"{settings.batch_size}. Add pictures, or lower batch_size."
            )
        if isinstance(settings.class_weights, list) and len(settings.class_weights) != len(classes):
            raise InputError(
                f"class_weights has {len(settings.class_weights)} entries, but {root} has "
                f"{len(classes)} classes. Give one weight a class."
            )
        if self.files.has("classes.txt"):
            known = read_lines(self.files.path("classes.txt"))
            if known != classes:
                raise InputError(
                    f"{root} has the classes {', '.join(classes)}, but the run has "
                    f"{', '.join(known)}. Give the data the run's classes.txt, or start a new run."
                )

    def prepare(self) -> None:
        self.files.keep_lines("classes.txt", self.layout.classes)
        self.files.keep_lines("class_pixels.txt", map(str, self.layout.training_pixels))

    def restore(self) -> None:
        self.classes = read_lines(self.files.path("classes.txt"))
        self.class_pixels = [int(line) for line in read_lines(self.files.path("class_pixels.txt"))]

    def dry_run(self) -> Iterable[str]:
        if self.settings.data is not None:
            self.read_data()
            sizes = (f"{len(pairs)} {split}" for split, pairs in self.layout.splits.items())
            yield f"{len(self.layout.classes)} classes. Pictures: {', '.join(sizes)}."

    def build_network(self, *, pretrained: bool) -> nn.Module:
        settings = self.settings
        backbone = build_model(
            settings.model,
            num_classes=0,
            pretrained=pretrained and settings.pretrained is True,
            arguments={
                "features_only": True,
                "output_stride": settings.output_stride,
                "out_indices": (settings.stages - 1, settings.stages),
            },
        )
        network = PSPNet(
            backbone,
            len(self.classes),
            width=settings.head_width,
            dropout=settings.dropout,
            auxiliary=settings.aux_factor > 0,
            shorter_side=settings.shorter_side,
        )
        if isinstance(settings.pretrained, Path):
            apply_pretrained(network, settings.pretrained, self.files, load=pretrained)
        return network

    def build_loss(self) -> nn.Module:
        chosen = self.settings.class_weights
        weights = chosen if isinstance(chosen, list) else None
        if chosen == "inverse_log":  # from ENet (Paszke et al., 2016): between 1.4 and 50
            total = sum(self.class_pixels)
            weights = [1 / math.log(1.02 + pixels / total) for pixels in self.class_pixels]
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

    def build_schedule(self, steps_per_epoch: int, total_steps: int) -> ts.schedules.Schedule:
        settings = self.settings
        poly = ts.schedules.polynomial(settings.lr, total_steps, power=settings.poly_power)
        return ts.schedules.ramp(poly, settings.warmup_steps)

    def train_data(self) -> DataLoader[Any]:
        settings = self.settings
        return DataLoader(
            LabelledPictures(self.layout.splits["train"], self.normalise, Augmentation(settings)),
            settings.batch_size,
            shuffle=True,
            drop_last=True,  # a last batch of one would break the pyramid's BatchNorm
            num_workers=settings.workers,
        )

    def validation_data(self) -> DataLoader[Any]:
        return self._whole_pictures("val")

    def score(self, trainer: ts.Trainer) -> dict[str, Any]:
        split = self.settings.score_on if self.settings.score_on in self.layout.splits else "val"
        logger.info("Scoring the %d %s pictures.", len(self.layout.splits[split]), split)
        return trainer.eval(self._whole_pictures(split))

    def predict(self, trainer: ts.Trainer, inputs: Sequence[str], out: Path) -> Iterator[str]:
        colours = class_colours(self.classes)
        taken: set[str] = set()
        for path in find_pictures(inputs):
            picture = open_image(path)
            logits = trainer.predict(self.normalise(picture)[None])
            labels = logits[0].argmax(dim=0).cpu().numpy()
            mask = palette_mask(labels, colours)

            name = path.stem
            while name.casefold() in taken:
                name = f"{path.parent.name}_{name}"
            taken.add(name.casefold())
            out.mkdir(parents=True, exist_ok=True)
            mask.save(out / f"{name}_mask.png")
            overlay(picture, mask).save(out / f"{name}_overlay.png")
            yield f"{out / f'{name}_overlay.png'}: {legend(labels, self.classes, colours)}"

    def _whole_pictures(self, split: str) -> DataLoader[Any]:
        """One at a time, since their sizes may differ."""
        pictures = LabelledPictures(self.layout.splits[split], self.normalise)
        return DataLoader(pictures, batch_size=1, num_workers=self.settings.workers)
