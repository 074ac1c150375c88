"""`Recipe`, the base class of the tasks that `truestep train` runs."""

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
    """A task for the command line: its settings, data, network and scores.

    A subclass must define `build_network`, `build_loss`, `build_optimizer` and `train_data`. The
    runner adds the run folder, checkpoints, logs and the report. `truestep recipes` lists the first
    line of the subclass's docstring.

    Each command calls the methods on every rank, in this order:

        train    read_data, prepare, restore, build_*, (training), score, findings
        eval     restore, build_network, read_data, the other build_*, score
        predict  restore, build_*, predict
        export   restore, build_network, metadata, deploy

    The global random generators are seeded before `prepare` and before `build_network`. Raise
    `ts.InputError` for a mistake in the user's files, and the command shows it without a traceback.
    Send notices to the "truestep" logger, which rank 0 prints.

    Attributes:
        settings: The validated settings, an instance of `settings_class`.
        files: The run's `files/` folder. `files.keep(name, write)` makes a file once, and
            `files.path(name)` finds it again.
        max_steps: The command's `--max-steps`, or None.
        schedule_position: A function from an update's number to its position among the steps of
            `build_schedule`. The two differ once a resume has changed the size of a step. Use it
            for a schedule of something other than the learning rate.
    """

    settings_class: ClassVar[type[Settings]] = Settings
    """The subclass of `ts.Settings` that declares this recipe's keys."""

    presets: ClassVar[Mapping[str, dict[str, Any]]] = {}
    """Named sets of values, chosen with `preset=NAME`. Keys that the user sets win."""

    changeable: ClassVar[frozenset[str]] = frozenset()
    """The keys or sections of this recipe that may change after a run has started.

    The keys of `ts.Settings` may always change. A permitted change is applied and logged. Any other
    is refused by name, in `train`, `eval` and `predict` alike.
    """

    data_keys: ClassVar[frozenset[str]] = frozenset()
    """The keys by which `read_data` picks the data's files, labels and splits.

    A command that gives a run other data may set them, even if they are not `changeable`. Name
    `ignore_files` here if the recipe applies that key, which is otherwise reported as unused.
    """

    scores_other_data = False
    """True under `truestep eval RUN --data OTHER`, where OTHER is not the path in the run's config.

    `read_data` should hold none of that data out, unless it is the run's data, moved or copied.
    """

    is_for_saved_weights = False
    """True if the runner will load a checkpoint's weights into the network itself.

    `build_network` must then allocate real parameters, and not use the `meta` device.
    """

    ranks_classes: ClassVar[bool] = False
    """Whether `predict` ranks classes. If not, the command refuses `--top-k`."""
    top_k: int | None = None
    """The `--top-k` of `truestep predict`, or None."""

    def __init__(self, settings: S, files: RunFiles, max_steps: int | None = None) -> None:
        """Store the arguments. No data is read yet.

        Args:
            settings: The validated settings.
            files: The run's `files/` folder, which may not exist yet.
            max_steps: The command's `--max-steps`. It should also limit any training in `prepare`.
        """
        self.settings = settings
        self.files = files
        self.max_steps = max_steps
        self.schedule_position: Callable[[int], float] = float

    @classmethod
    def resolve(cls, given: Given) -> Settings:
        """Merge the user's keys over the values of the `preset` they name, and validate the result.

        Override it for defaults that depend on other keys. A run's `config.yaml` stores the result,
        and is read back without this method.

        Args:
            given: The keys from the user's YAML file and command line, not yet validated.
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
        """Return the path that `--data` gave, or raise an `InputError` if it is unset or absent."""
        path = self.settings.data
        if path is None:
            raise InputError("this recipe needs data. Add --data PATH.")
        if not path.exists():
            raise InputError(f"{path.absolute()} does not exist. Check --data.")
        return path

    def read_data(self) -> None:
        """Find and check the user's data.

        It must write nothing, and the run's files may not exist yet.
        """

    def prepare(self) -> None:
        """Derive from the data what the run stores in `self.files`, such as a vocabulary.

        It is called at every start of training, after `read_data`, and `files.keep` skips a file
        that exists. It may train a helper network, with checkpoints in `files.checkpoints(name)`.
        """

    def restore(self) -> None:
        """Read from `self.files` what the `build_*` methods and `predict` need.

        The data may be absent, as it is under `predict` and `export`.
        """

    def dry_run(self) -> Iterable[str]:
        """Check what can be checked without writing or training, and yield lines to show."""
        if self.has_data:
            self.read_data()
            yield "The data can be read."

    def stand_in(self) -> bool:
        """Set the attributes that `build_*` need in a dry run, and return whether they are set.

        By default it calls `prepare` and `restore` if there is data, and otherwise returns False.
        The dry run then doesn't build the network or the trainer. Override it to use placeholders,
        such as a number of classes. It follows `dry_run`, and `self.files` is a temporary folder.
        """
        if not self.has_data:
            return False
        self.prepare()
        self.restore()
        return True

    @abstractmethod
    def build_network(self, *, pretrained: bool) -> nn.Module:
        """Return the network.

        Args:
            pretrained: Whether to load any pretrained weights that the settings name. It is False
                when a checkpoint is about to replace them.
        """

    @abstractmethod
    def build_loss(self) -> Callable[..., Any] | None:
        """Return the `loss` for `ts.create_trainer`, or None if the network returns its loss."""

    @abstractmethod
    def build_optimizer(self, network: nn.Module) -> Optimizer | list[Optimizer]:
        """Return the optimizer, or a list of optimizers.

        Args:
            network: The network that `build_network` returned.
        """

    def build_metrics(self) -> Any:
        """Return the `metrics` for `ts.create_trainer`. By default there are none."""
        return None

    def score_names(self) -> list[str] | None:
        """Return the names of the validation scores, or None if they are not known in advance.

        With the names, a misspelt `checkpoint.best` or `early_stopping.score` is refused before
        training.
        """
        return None

    def build_schedule(self, steps_per_epoch: int, total_steps: int) -> ts.schedules.Schedule:
        """Return a function from the update number to the first parameter group's learning rate.

        The default is the constant `settings.lr`. Steps are counted at the number of samples per
        step with which the run began. If a resume changes that number, the schedule is stretched,
        so that each rate still comes at the same point in the data.

        Args:
            steps_per_epoch: The number of steps in an epoch.
            total_steps: The number of steps in all epochs. `--max-steps` does not lower it.
        """
        return ts.schedules.constant(self.settings.lr)

    def trainer_options(self) -> dict[str, Any]:
        """Return keyword arguments for `ts.create_trainer`. Extend it to add further options."""
        return self.settings.trainer_options()

    @abstractmethod
    def train_data(self) -> Iterable[Any]:
        """Return the whole training data, usually a `DataLoader`. The trainer shards it by rank."""

    def budget(self) -> tuple[int, float] | None:
        """Return None for a run of `epochs`, or else the run's length in items, such as tokens.

        The result is a pair: the `max_items` of `trainer.train`, and the mean number of items in a
        sample, from which the steps of `build_schedule` are estimated. The whole run counts as one
        epoch there. `trainer_options` must then set `lr_schedule_interval="progress"`.
        """
        return None

    def validation_data(self) -> Any:
        """Return the `eval_data` for `trainer.train`, or None to train without validation."""
        return None

    def eval_every_steps(self, steps_per_epoch: int) -> int | None:
        """Return the number of steps between validations, or None to validate after each epoch.

        Args:
            steps_per_epoch: The number of steps in an epoch.
        """
        return self.settings.eval_every_steps

    def eval_every_epochs(self) -> int:
        """Return the number of epochs between validations. It must be 1 with `eval_every_steps`."""
        return 1

    def callbacks(self) -> list[ts.Callback]:
        """Return callbacks that run before the log, progress bar, early stopping and checkpoint."""
        return []

    def score(self, trainer: ts.Trainer) -> dict[str, Any]:
        """Return the run's final scores as plain values, for "eval" in `summary.json`.

        The default is the scores on `validation_data()`, which `trainer.scores` has if `train` has
        just computed them. Override it to score a test split, or to decode. If `self.max_steps` is
        set, the user is only trying the recipe out, so keep it quick.

        Args:
            trainer: A trainer that holds the trained network.
        """
        data = self.validation_data()
        return {} if data is None else trainer.scores or trainer.eval(data)

    def findings(self, trainer: ts.Trainer) -> Iterable[Finding]:
        """Return tables and pictures of the network's mistakes, for the top of the report.

        Args:
            trainer: A trainer that holds the trained network.
        """
        return ()

    def predict(
        self, trainer: ts.Trainer, inputs: Sequence[str], out: Path
    ) -> Iterator[str | Prediction]:
        """Yield a result for each input of `truestep predict`, usually a line of text to print.

        Args:
            trainer: A trainer that holds the trained network.
            inputs: The command's inputs, or the lines of standard input.
            out: The folder for any files that are written. It may not exist yet.
        """
        raise InputError(f"the recipe {type(self).__name__} defines no predict method.")

    def metadata(self) -> dict[str, Any]:
        """Return plain values to store with exported weights, such as the class names."""
        return {}

    def deploy(self, network: nn.Module, size: tuple[int, int] | None) -> Deployed:
        """Return the network with its preprocessing, for export to an .onnx or .pt2 file.

        By default a recipe refuses, and exports only its weights.

        Args:
            network: The trained network, in eval mode.
            size: The input's (height, width) from the command's `--size`, or None.
        """
        raise InputError(
            "this recipe exports only its weights. Give a name that ends in .safetensors or .pt."
        )
