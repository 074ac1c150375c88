"""The recipe behind `truestep train MINDCV.yaml`."""

import logging
from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, Sampler, default_collate
from torchvision.transforms import RandomErasing

import truestep as ts
from truestep.errors import InputError, did_you_mean
from truestep.recipes.classify.pipelines import Pipeline
from truestep.recipes.classify.recipe import Classify
from truestep.recipes.classify.transforms import Step
from truestep.recipes.config.given import Given, Key
from truestep.recipes.config.yaml_file import COMMAND_LINE
from truestep.recipes.mindcv import augmentation, models, optimization
from truestep.recipes.mindcv.keys import MindCVKeys
from truestep.recipes.mindcv.settings import MindCVSettings
from truestep.recipes.mindcv.translation import PUBLISHED_DEVICES, RENAMED, Translation

logger = logging.getLogger("truestep")

_TRUESTEP_KEYS = RENAMED | {"data_dir": "data", "num_parallel_workers": "workers"}


class MindCV(Classify[MindCVSettings]):
    """Image classification from one of MindCV's YAML files."""

    settings_class = MindCVSettings
    presets = {}  # noqa: RUF012
    changeable = Classify.changeable | {
        *("global_batch_size", "eval_every_epochs", "erase_scale", "erase_ratio", "erase_value"),
        *("warmup_factor", "decay_epochs", "num_cycles", "cycle_decay"),
    }

    @classmethod
    def resolve(cls, given: Given) -> MindCVSettings:
        """Translate MindCV's keys to truestep's settings.

        A key that MindCV has keeps MindCV's meaning. Any other key is a truestep setting, and
        overrides the translated value.
        """
        mindcv_fields, truestep_fields = MindCVKeys.model_fields, MindCVSettings.model_fields
        for key in given.values:
            if key not in mindcv_fields and key not in truestep_fields:
                hint = did_you_mean(key.lower(), [*mindcv_fields, *truestep_fields], most=1)
                raise given.error(key, f"unknown key {key!r}.{hint}")
        overrides = given.without(*mindcv_fields)
        keys = given.without(*overrides.values).validate(MindCVKeys)
        try:
            translation = Translation(keys)
        except InputError as error:
            raise given.error("model", str(error)) from None
        # A file's data_dir is often a placeholder, but a path on the command line must exist.
        if given.origins.get(("data_dir",)) == COMMAND_LINE:
            translation.values["data"] = keys.data_dir
        origins: dict[Key, str] = {}
        for key, name in _TRUESTEP_KEYS.items():
            if name in overrides.values:
                translation.replace(key, name)
            elif (key,) in given.origins:
                origins[(name,)] = given.origins[(key,)]
        if overrides.values.get("global_batch_size"):
            translation.replace("gradient_accumulation_steps", "global_batch_size")

        settings = (Given(translation.values, origins) | overrides).validate(MindCVSettings)
        if settings.auto_augment:
            try:
                augmentation.policy(settings)
            except InputError as error:
                raise given.error("auto_augment", str(error)) from None
        settings._verdicts = list(translation.verdicts())
        if keys.distribute:
            settings._assumption = _assumption(keys, given)
        return settings

    def dry_run(self) -> Iterable[str]:
        if self.settings._verdicts:
            yield from ["MindCV's keys:", *self.settings._verdicts, ""]
        yield self._describe_batch()
        yield from super().dry_run()

    def prepare(self) -> None:
        logger.info("%s", self._describe_batch())
        super().prepare()

    def _describe_batch(self) -> str:
        settings, batches = self.settings, self._accumulation_steps()
        size = _ranks() * settings.batch_size * batches
        text = (
            f"A step has {size} samples (ranks x batch_size x batches: "
            f"{_ranks()} x {settings.batch_size} x {batches})."
        )
        if batches > 1:
            text += " BatchNorm sees one batch at a time."
        return f"{text} {settings._assumption}" if settings._assumption else text

    def _accumulation_steps(self) -> int:
        """Return the batches per step on each rank, derived from `global_batch_size` if set."""
        wanted, size = self.settings.global_batch_size, self.settings.batch_size
        if wanted is None:
            return self.settings.gradient_accumulation_steps
        if wanted % (size * _ranks()):
            raise InputError(
                f"global_batch_size={wanted} is not a multiple of batch_size={size} on "
                f"{_ranks()} rank(s). Choose a batch_size that divides {wanted / _ranks():g}."
            )
        return wanted // (size * _ranks())

    def trainer_options(self) -> dict[str, Any]:
        return super().trainer_options() | {
            "gradient_accumulation_steps": self._accumulation_steps()
        }

    def build_model(self, *, download: bool) -> nn.Module:
        return models.build_model(
            self.settings.model,
            self.num_classes,
            channels=self.settings.channels,
            image_size=self.image_size,
            pretrained=download,
            arguments=self.settings.model_args,
        )

    def build_loss(self) -> nn.Module:
        settings = self.settings
        if self.multi_label or settings.class_weights != "equal":
            if (
                settings.loss == "jsd"
                or settings.reduction == "sum"
                or (settings.loss == "bce") != self.multi_label
            ):
                raise InputError(
                    "class_weights needs loss=ce, several labels a picture need loss=bce, and "
                    "both need reduction=mean."
                )
            return super().build_loss()
        return optimization.build_loss(settings)

    def build_optimizer(self, network: nn.Module) -> Optimizer:
        return optimization.build_optimizer(self.parameter_groups(network), self.settings)

    def build_schedule(self, steps_per_epoch: int, total_steps: int) -> ts.schedules.Schedule:
        return optimization.build_schedule(self.settings, steps_per_epoch)

    def colouring(self) -> list[Step]:
        return augmentation.colouring(self.settings)

    def erasing(self) -> list[RandomErasing]:
        return augmentation.erasing(self.settings)

    def train_sampler(self, dataset: Dataset[Any]) -> Sampler[int] | None:
        settings, size = self.settings, len(self.splits.train)
        length, repeats = min(settings.num_samples or size, size), max(settings.aug_repeats, 1)
        if settings.shuffle and length == size and repeats == 1:
            return None
        return augmentation.EpochSampler(size, length, repeats=repeats, shuffle=settings.shuffle)

    def train_pipeline(self) -> Pipeline:
        settings = self.settings
        if not settings.aug_splits:
            return super().train_pipeline()
        collate = augmentation.SplitCollate(
            self.train_collate() or default_collate, settings.loss == "jsd"
        )
        return Pipeline(augmentation.three_views(settings), collate=collate)

    def validation_data(self) -> DataLoader[Any] | None:  # type: ignore[override]
        return super().validation_data() if self.settings.eval_every_epochs else None

    def eval_every_epochs(self) -> int:
        return 1 if self.settings.eval_every_steps else self.settings.eval_every_epochs or 1

    def score_names(self) -> list[str] | None:
        return super().score_names() if self.settings.eval_every_epochs else []


def _ranks() -> int:
    return ts.placement().world_size


def _assumption(keys: MindCVKeys, given: Given) -> str:
    """Return a notice of the global batch size that the file's `lr` is assumed to be tuned for."""
    if given.origins.get(("batch_size",)) == COMMAND_LINE:
        published = f"{PUBLISHED_DEVICES} times the file's batch_size"
    else:
        published = str(PUBLISHED_DEVICES * keys.batch_size * keys.gradient_accumulation_steps)
    return (
        "The file does not say how many devices it is for. We assume the usual "
        f"{PUBLISHED_DEVICES}, so its lr belongs to a global_batch_size of {published}."
    )
