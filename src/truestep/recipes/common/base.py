"""What a recipe provides. The runner calls it and does the rest."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from torch import nn
from torch.optim import Optimizer

import truestep as ts
from truestep.errors import InputError, did_you_mean
from truestep.recipes.common.deployment import Deployed
from truestep.recipes.common.files import RunFiles
from truestep.recipes.common.findings import Finding
from truestep.recipes.common.predictions import Prediction
from truestep.recipes.config.given import Given
from truestep.recipes.config.settings import Settings

S = TypeVar("S", bound=Settings)


class Recipe(ABC, Generic[S]):
    """A task: its settings, data, network and score. `truestep recipes` lists this first line.

    Every method runs on every rank, in this order:

        train    read_data, prepare, restore, build_*, (training), score, findings
        eval     restore, read_data, build_*, score
        predict  restore, build_*, predict
        export   restore, build_network, metadata, deploy

    The global generators are seeded before `prepare` and before `build_network`. A mistake in the
    user's files is an `InputError`. Notices go to the "truestep" logger, which rank 0 shows.
    """

    settings_class: ClassVar[type[Settings]] = Settings

    presets: ClassVar[Mapping[str, dict[str, Any]]] = {}
    """Plain values by name, chosen with `preset=NAME`. What the user sets wins over them."""

    changeable: ClassVar[frozenset[str]] = frozenset()
    """The recipe's own keys (or whole sections) that may change after the run has started.

    A change to one of these, or to a key of `Settings`, is applied and logged. Any other is
    refused by name, in `train`, `eval` and `predict` alike.
    """

    scores_other_data = False
    """Set for `truestep eval RUN --data OTHER`. Nothing trained on it, so hold none of it out."""

    is_for_saved_weights = False
    """Set where the runner fills the next network itself, which so can't be built on `meta`."""

    ranks_classes: ClassVar[bool] = False
    """Whether `predict` follows `top_k`, which holds the command's `--top-k`."""
    top_k: int | None = None

    def __init__(self, settings: S, files: RunFiles, max_steps: int | None = None) -> None:
        """Reads nothing. `max_steps` is the command's `--max-steps`, which caps `prepare` too."""
        self.settings = settings
        self.files = files
        self.max_steps = max_steps

    @classmethod
    def resolve(cls, given: Given) -> Settings:
        """The settings that a YAML file and overrides ask for.

        A run's `config.yaml` holds their dump, and is read back without this method.
        """
        preset = given.values.get("preset")
        if preset is not None:
            if not isinstance(preset, str) or preset not in cls.presets:
                raise given.error(
                    "preset",
                    f"unknown preset {preset!r}.{did_you_mean(str(preset), cls.presets)} "
                    f"This recipe has: {', '.join(cls.presets) or 'none'}.",
                )
            given = Given(cls.presets[preset]) | given
        return given.without("preset").validate(cls.settings_class)

    @property
    def has_data(self) -> bool:
        """Whether the settings say where the data is. `--dry-run` works without."""
        return self.settings.data is not None

    def data_path(self) -> Path:
        """`--data`, for a recipe that can't do without it."""
        path = self.settings.data
        if path is None:
            raise InputError("this recipe needs data. Add --data PATH.")
        if not path.exists():
            raise InputError(f"{path} does not exist. Check --data.")
        return path

    def read_data(self) -> None:
        """Find and check the user's data. Writes nothing, and the run's files may not exist."""

    def prepare(self) -> None:
        """Make what the run keeps in `self.files`: class names, a vocabulary, an embedder.

        It is called at every start, and `files.keep` skips what exists. It may train a network
        of its own, with checkpoints in `files.checkpoints(name)`.
        """

    def restore(self) -> None:
        """Read back from `self.files` what `build_*` and `predict` need. There may be no data."""

    def dry_run(self) -> Iterable[str]:
        """Check what can be checked without writing or training. Yields lines to show."""
        if self.has_data:
            self.read_data()
            yield "The data can be read."

    def stand_in(self) -> bool:
        """After `dry_run`, get ready for `build_*`, and say whether that was possible.

        `self.files` is a scratch folder. Where there is no data, make up what it would tell.
        """
        if not self.has_data:
            return False
        self.prepare()
        self.restore()
        return True

    @abstractmethod
    def build_network(self, *, pretrained: bool) -> nn.Module:
        """`pretrained=False`: a checkpoint will fill it, so load no initial weights."""

    @abstractmethod
    def build_loss(self) -> Callable[..., Any] | None:
        """None for a network that returns its own loss."""

    @abstractmethod
    def build_optimizer(self, network: nn.Module) -> Optimizer | list[Optimizer]: ...

    def build_metrics(self) -> Any:
        """The `metrics` of `ts.create_trainer`."""
        return None

    def score_names(self) -> list[str] | None:
        """What a validation will report, if known. A misspelt name is then refused early."""
        return None

    def build_schedule(self, steps_per_epoch: int, total_steps: int) -> ts.schedules.Schedule:
        """The first parameter group's rate for each update. `--max-steps` changes neither count."""
        return ts.schedules.constant(self.settings.lr)

    def trainer_options(self) -> dict[str, Any]:
        """Keyword arguments for `ts.create_trainer`. Extend it to add a `loss_weight`, say."""
        return self.settings.trainer_options()

    @abstractmethod
    def train_data(self) -> Iterable[Any]:
        """The whole training data, usually a `DataLoader`. The trainer shards it."""

    def validation_data(self) -> Any:
        """The `eval_data` of `trainer.train`, or None."""
        return None

    def eval_every_steps(self, steps_per_epoch: int) -> int | None:
        """None evaluates after each epoch."""
        return self.settings.eval_every_steps

    def callbacks(self) -> list[ts.Callback]:
        """Callbacks to run before the runner's own (log, progress, early stopping, checkpoint)."""
        return []

    def score(self, trainer: ts.Trainer) -> dict[str, Any]:
        """The run's final scores, as plain values: the "eval" of `summary.json`.

        Override it to score a test split, or to decode. With `self.max_steps` set, keep it quick.
        """
        data = self.validation_data()
        return {} if data is None else trainer.eval(data)

    def findings(self, trainer: ts.Trainer) -> Iterable[Finding]:
        """Tables and pictures of the trained network's mistakes, which lead the report."""
        return ()

    def predict(
        self, trainer: ts.Trainer, inputs: Sequence[str], out: Path
    ) -> Iterator[str | Prediction]:
        """Lines to print for the command's INPUTs. Files go into `out`, which may not exist yet."""
        raise InputError(f"the recipe {type(self).__name__} defines no predict method.")

    def metadata(self) -> dict[str, Any]:
        """Plain values that travel with exported weights: class names, preprocessing."""
        return {}

    def deploy(self, network: nn.Module, size: tuple[int, int] | None) -> Deployed:
        """The network for an .onnx or .pt2 file. `size` is the command's `--size`."""
        raise InputError(
            "this recipe exports only its weights. Give a name that ends in .safetensors or .pt."
        )
