"""The stage before LEO when the data is images: train or load an embedder, and apply it."""

import logging
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

import truestep as ts
from truestep.errors import InputError
from truestep.recipes.common.files import RunFiles
from truestep.recipes.common.pretrained import apply_pretrained
from truestep.recipes.common.schedule import RunSchedule
from truestep.recipes.fewshot.embedder import CosineClassifier, Distortion, Embedder
from truestep.recipes.fewshot.settings import FewShotSettings
from truestep.recipes.fewshot.sources import Split

logger = logging.getLogger("truestep")

WEIGHTS = "embedder.safetensors"
_UNFINISHED = "embedder-step-{}.safetensors"

# The embedder's trainer gets only these options. The rest name LEO's layers or are tuned for LEO.
_SHARED_OPTIONS = {"amp_level", "amp_dtype", "strategy", "device", "seed", "deterministic"}
_SHARED_OPTIONS |= {"channels_last", "timeout_seconds", "reproducible", "reproducible_threads"}
_SHARED_OPTIONS |= {"keep_freed_memory"}


def keep_embedder(
    train: Split, settings: FewShotSettings, files: RunFiles, max_steps: int | None
) -> None:
    """Make sure that the run's files hold weights for the network that embeds the images.

    If they don't yet, the weights are loaded as `settings.pretrained` says, or else trained on
    `train`. If `max_steps` cuts that training short, they are saved under another name, so that the
    next start finishes the training.
    """
    if files.has(WEIGHTS):
        return
    source, name = settings.pretrained, WEIGHTS
    embedder = Embedder(settings.model, settings.image_size, download=source is True)
    if isinstance(source, Path):
        apply_pretrained(embedder.network, embedder_file(source), files, load=True)
    elif not source:
        trainer = _train(embedder, train, settings, files.checkpoints("embedder"), max_steps)
        if trainer.epoch < settings.embedder.epochs:
            name = _UNFINISHED.format(f"{trainer.global_step:09}")
    state = embedder.network.state_dict()
    weights = {key: tensor.cpu().contiguous() for key, tensor in state.items()}
    files.keep(name, lambda path: save_file(weights, path))


def embedder_file(source: Path) -> Path:
    """Return the embedder's weights in `source` if that is a `fewshot` run, or else `source`."""
    kept = source.expanduser() / "files"
    if (kept / WEIGHTS).exists():
        return kept / WEIGHTS
    if (kept / "embedder").exists():
        raise InputError(
            f"the embedder of {source} is unfinished: that run was interrupted, or cut by "
            "--max-steps. Finish it first, by running its command again without --max-steps."
        )
    return source


def _train(
    embedder: Embedder,
    train: Split,
    settings: FewShotSettings,
    folder: Path | str,
    max_steps: int | None,
) -> ts.Trainer:
    """Train `embedder` as a classifier of the training classes, with checkpoints in `folder`."""
    config, turns = settings.embedder, 4 if settings.rotations else 1
    counts = torch.tensor([len(images) for images in train.classes.values()])
    labelled = TensorDataset(
        torch.cat(list(train.classes.values())), torch.repeat_interleave(counts)
    )
    data = DataLoader(
        ts.data.Transformed(labelled, Distortion(turns, config.distortion)),
        min(config.batch_size, len(labelled)),
        shuffle=True,
        drop_last=True,  # a last batch of one would break BatchNorm
    )
    network = CosineClassifier(embedder, turns * len(counts))
    optimizer = torch.optim.AdamW(
        ts.optim.parameter_groups(network, config.weight_decay), config.lr
    )
    options = {k: v for k, v in settings.trainer_options().items() if k in _SHARED_OPTIONS}
    if options["strategy"] == "auto" or settings.strategy in ("sharded", "tensor_parallel"):
        options["strategy"] = "data_parallel"  # every rank needs the whole embedder afterwards
    if settings.reproducible:
        options["samples_per_step"] = data.batch_size
    trainer = ts.create_trainer(network, ts.CrossEntropy(), optimizer, **options)
    steps = trainer.count_steps(config.epochs, data)

    def curve(_: int, total_steps: int) -> ts.schedules.Schedule:
        return ts.schedules.ramp(ts.schedules.cosine(config.lr, total_steps), total_steps // 20)

    schedule = RunSchedule(curve, trainer, config.epochs, data)
    logger.info("Training the embedder on %d classes, for %d steps.", turns * len(counts), steps)
    callbacks = [schedule, ts.ProgressBar(), ts.Checkpoint(folder, keep=1)]
    trainer.train(config.epochs, data, callbacks=callbacks, max_steps=max_steps)
    return trainer


class Embedding:
    """A callable that embeds images in fp32 with the embedder that is saved in a run's files."""

    def __init__(self, settings: FewShotSettings, files: RunFiles) -> None:
        self._settings = settings
        self.embedder = Embedder(settings.model, settings.image_size)
        unfinished = sorted(files.folder.glob(_UNFINISHED.format("*")))
        path = unfinished[-1] if unfinished and not files.has(WEIGHTS) else files.path(WEIGHTS)
        apply_pretrained(self.embedder.network, path, files, load=True)

    def __call__(self, classes: Sequence[Tensor], turns: int = 1) -> list[Tensor]:
        """Embed each class's uint8 images, and return a list of (n, D) vectors, one per class.

        With `turns` above 1, the list goes on with all the classes again for each quarter turn.
        """
        batches = torch.cat(list(classes)).split(self._settings.embedder.batch_size)
        vectors = [
            self._trainer.predict(batch.rot90(turn, (2, 3)) / 255).cpu()
            for turn in range(turns)
            for batch in batches
        ]
        return list(torch.cat(vectors).split([len(images) for images in classes] * turns))

    @cached_property
    def _trainer(self) -> ts.Trainer:
        """A trainer that is used only for `predict`, to choose the device and memory format."""
        optimizer = torch.optim.SGD(ts.optim.parameter_groups(self.embedder, 0))
        options = self._settings.model_dump(include={"device", "deterministic", "timeout_seconds"})
        return ts.create_trainer(self.embedder, None, optimizer, **options)
