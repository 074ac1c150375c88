"""The `fewshot` recipe."""

import logging
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

import truestep as ts
from truestep.errors import InputError
from truestep.recipes.common.base import Recipe
from truestep.recipes.common.file_tree import FileTree
from truestep.recipes.common.files import RunFiles
from truestep.recipes.common.findings import Finding
from truestep.recipes.common.folders import class_folders
from truestep.recipes.common.holdout import Holdout
from truestep.recipes.common.inventory import Inventory
from truestep.recipes.common.predictions import Prediction, ranked
from truestep.recipes.common.reader import PictureReader
from truestep.recipes.common.text import read_lines, tidy
from truestep.recipes.common.warmup import warmup_stable_decay
from truestep.recipes.fewshot.embedder import Embedder
from truestep.recipes.fewshot.embedding import Embedding, embedder_file, keep_embedder
from truestep.recipes.fewshot.leo import LEO, Penalties, outer_loss
from truestep.recipes.fewshot.settings import PRESETS, FewShotSettings
from truestep.recipes.fewshot.sources import as_pixels, read_pictures, read_splits, read_vectors
from truestep.recipes.fewshot.tasks import TaskAccuracy, Tasks, check_enough

logger = logging.getLogger("truestep")

INPUTS = "inputs.txt"
"""The run's file that records its kind of input: "images", or for example "vectors of 640"."""


class FewShot(Recipe[FewShotSettings]):
    """Learn new classes from a few examples, with LEO on embeddings or images."""

    settings_class = FewShotSettings
    presets = PRESETS
    data_keys = frozenset({"ignore_files", "train_on_scored"})
    changeable = frozenset(
        {"ways", "shots", "queries", "latent_steps", "finetune_steps"}
        | {"val_tasks", "test_tasks", "score_on", "max_bad_pictures", "schedule", "cooldown"}
    )
    ranks_classes = True

    def __init__(
        self, settings: FewShotSettings, files: RunFiles, max_steps: int | None = None
    ) -> None:
        super().__init__(settings, files, max_steps)
        self.reader, self.holdout = PictureReader(settings, files), Holdout(files)

    def read_data(self) -> None:
        settings = self.settings
        self.splits = read_splits(
            Inventory(self.data_path(), settings.ignore_files, self.files),
            settings.image_size,
            self.reader,
            self.holdout,
            training=not self.scores_other_data,
            train_on_scored=settings.train_on_scored,
        )
        for split in self.splits.values():
            check_enough(split, settings.ways, settings.shots, settings.queries)
        sizes = (f"{len(split.classes)} {name}" for name, split in self.splits.items())
        logger.info("Classes: %s.", ", ".join(sizes))
        features = self.splits["train"].features
        self.inputs = f"vectors of {features}" if features else "images"
        kept = read_lines(self.files.path(INPUTS))[0] if self.files.has(INPUTS) else self.inputs
        if kept != self.inputs:
            raise InputError(
                f"the run was trained on {kept}, but {settings.data} holds {self.inputs}. "
                "Use data of the same kind, or train a new run in another folder."
            )

    def prepare(self) -> None:
        train = self.splits["train"]
        self.reader.keep()
        self.holdout.keep()
        self.files.keep_lines(INPUTS, [self.inputs])
        if train.features is None:
            keep_embedder(train, self.settings, self.files, self.max_steps)
        else:
            defaults = FewShotSettings()
            for key in ("model", "pretrained", "image_size", "rotations", "embedder"):
                if getattr(self.settings, key) != getattr(defaults, key):
                    warnings.warn(f"{key} has no effect: the data are embeddings.", stacklevel=2)

    def restore(self) -> None:
        kept = read_lines(self.files.path(INPUTS))[0]
        self.embed = Embedding(self.settings, self.files) if kept == "images" else None
        self.features = self.embed.embedder.features if self.embed else int(kept.split()[-1])

    def dry_run(self) -> Iterable[str]:
        if isinstance(self.settings.pretrained, Path):
            embedder_file(self.settings.pretrained)
        if self.has_data:
            self.read_data()
            sizes = (f"{len(split.classes)} {name}" for name, split in self.splits.items())
            yield f"Classes: {', '.join(sizes)}."

    def stand_in(self) -> bool:
        """Set the embedding size, so that a dry run can build LEO without training an embedder.

        Always returns True, which lets the dry run go on to build the network.
        """
        features = self.splits["train"].features if self.has_data else None
        self.embed = None
        self.features = features or Embedder(self.settings.model, self.settings.image_size).features
        return True

    def build_network(self, *, pretrained: bool) -> nn.Module:
        s = self.settings
        return LEO(
            self.features,
            Penalties(s.kl_weight, s.encoder_weight, s.l2_weight, s.orthogonality_weight),
            latents=s.latents,
            latent_steps=s.latent_steps,
            finetune_steps=s.finetune_steps,
            latent_lr=s.latent_lr,
            finetune_lr=s.finetune_lr,
            dropout=s.dropout,
        )

    def build_loss(self) -> Callable[..., Tensor]:
        return outer_loss

    def build_optimizer(self, network: nn.Module) -> Optimizer:
        """Return Adam without weight decay, since the loss already has an L2 penalty."""
        return torch.optim.Adam(network.parameters(), self.settings.lr)

    def build_metrics(self) -> Any:
        return {"accuracy": TaskAccuracy()}

    def score_names(self) -> list[str] | None:
        return ["loss", *(name + end for name in TaskAccuracy.NAMES for end in ("", "_ci95"))]

    def build_schedule(self, steps_per_epoch: int, total_steps: int) -> ts.schedules.Schedule:
        if self.settings.schedule == "cosine":
            return ts.schedules.cosine(self.settings.lr, total_steps)
        if self.settings.schedule == "wsd":
            return warmup_stable_decay(self.settings.lr, total_steps, 0, self.settings.cooldown)
        return ts.schedules.constant(self.settings.lr)

    def trainer_options(self) -> dict[str, Any]:
        return super().trainer_options() | {"loss_weight": lambda batch: len(batch[0])}

    def train_data(self) -> DataLoader[Any]:
        turns = 4 if self.settings.rotations else 1
        return self._tasks("train", self.settings.tasks_per_epoch, turns)

    def validation_data(self) -> DataLoader[Any]:
        return self._tasks("val", self.settings.val_tasks)

    def score(self, trainer: ts.Trainer) -> dict[str, Any]:
        s = self.settings
        logger.info(
            "Scoring %d %d-way %d-shot tasks from %s.",
            *(s.test_tasks, s.ways, s.shots, self.splits[s.score_on].origin),
        )
        return trainer.eval(self._tasks(s.score_on, s.test_tasks))

    def findings(self, trainer: ts.Trainer) -> Iterator[Finding]:
        return self.reader.findings()

    def predict(
        self, trainer: ts.Trainer, inputs: Sequence[str], out: Path
    ) -> Iterator[Prediction]:
        """Classify `inputs[1:]` into new classes, from the examples in the folder `inputs[0]`."""
        if len(inputs) < 2 or not Path(inputs[0]).is_dir():
            raise InputError(
                "give a folder with examples of each new class first, then what to classify: "
                "truestep predict RUN EXAMPLES INPUT..."
            )
        examples = self._examples(Path(inputs[0]))
        if len(examples) < 2:
            raise InputError(
                f"{inputs[0]} must hold at least two classes, but has {len(examples)}."
            )
        counts = sorted(len(vectors) for vectors in examples.values())
        if counts[0] != counts[-1]:
            logger.warning("The classes differ in size, so the first %d of each count.", counts[0])
        support = torch.stack([vectors[: counts[0]] for vectors in examples.values()])

        names, queries = self._queries(inputs[1:])
        output = trainer.predict(support[None], queries[None])
        for name, chances in zip(
            names, output.adapted_logits[0].softmax(dim=-1).cpu(), strict=True
        ):
            yield ranked(name, chances, list(examples), self.top_k)

    def _tasks(self, split: str, count: int, turns: int = 1) -> DataLoader[Any]:
        """Return a loader of `count` few-shot tasks from `split`, whose images are embedded first.

        With `turns=4`, each class rotated by 90, 180 and 270 degrees gives three further classes.
        """
        s, classes = self.settings, list(self.splits[split].classes.values())
        if self.embed is not None:
            classes = self.embed(classes, turns)
        tasks = Tasks(classes, count, s.ways, s.shots, s.queries)
        return DataLoader(tasks, s.batch_size, num_workers=s.workers)

    def _examples(self, folder: Path) -> dict[str, Tensor]:
        """Return each class's (n, D) vectors, from its subfolder of images or its .npy file."""
        if self.embed is None:
            tree = FileTree(folder)
            files = [*tree.files(folder), *tree.folders(folder)]
            return {tidy(path.stem): read_vectors(path, self.features) for path in files}
        classes = class_folders(folder)
        pixels = [
            read_pictures(paths, self.settings.image_size, self.reader)
            for paths in classes.values()
        ]
        return dict(zip(classes, self.embed(pixels), strict=True))

    def _queries(self, inputs: Sequence[str]) -> tuple[list[str], Tensor]:
        """Return a name for each query in `inputs`, and all the queries' (n, D) vectors."""
        if self.embed is None:
            files = {path: read_vectors(Path(path), self.features) for path in inputs}
            names = [f"{path}:{row}" for path in files for row in range(len(files[path]))]
            return names, torch.cat(list(files.values()))
        size = self.settings.image_size
        read = [
            (str(path), as_pixels([image], size)) for path, image in self.reader.each_input(inputs)
        ]
        (vectors,) = self.embed([torch.cat([pixels for _, pixels in read])])
        return [name for name, _ in read], vectors
