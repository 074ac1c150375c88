"""Reading the earlier run or the adapter that the key `model` may name."""

import json
import logging
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from truestep.errors import InputError
from truestep.recipes.common.file_tree import is_run_folder
from truestep.recipes.language_model import models
from truestep.recipes.language_model.settings import LanguageModelSettings
from truestep.recipes.runner.trained import TrainedRun, open_started, read_plan

logger = logging.getLogger("truestep")

_ADAPTER_CONFIG = "adapter_config.json"


class Place(NamedTuple):
    """A model's absolute folder or its name on the Hub, and its revision there."""

    source: str
    revision: str | None


class EarlierRun:
    """A run of this recipe, as the start of another run."""

    def __init__(self, folder: Path) -> None:
        self._folder = open_started(folder)
        try:
            settings = read_plan(self._folder, (), None, trust_code=False).settings
        except InputError as error:
            cause = str(error).partition(" If you trust it")[0]
            raise InputError(f"{cause} Export that run, and give its export as model.") from None
        if not isinstance(settings, LanguageModelSettings):
            raise InputError(f"{folder} is no run of language-model. Choose another model.")

    def describe(self) -> models.Description:
        return models.describe(str(self._folder.files))

    def load(self) -> tuple[nn.Module, Place]:
        """Return the network that `truestep predict` would use, and the place of its base model."""
        if self._folder.read_summary() is None:
            logger.warning("%s has not finished. Its newest weights are taken.", self._folder.path)
        trained: Any = TrainedRun(self._folder.path)
        return trained.network, trained.recipe.source.base


class Adapter:
    """An adapter that peft has saved, in a folder or on the Hub, as the start of a run."""

    def __init__(self, place: Place, config_file: Path) -> None:
        self._place, self._folder = place, config_file.parent
        with models.loading(place.source):
            config = dict(json.loads(config_file.read_bytes()))
        if config.get("megatron_config"):  # With that key, peft imports a module that it names.
            raise InputError(f"the adapter {place.source} is for Megatron. Choose another model.")
        name = config.get("base_model_name_or_path")
        if not name or not isinstance(name, str):
            raise InputError(f"{config_file} names no base model. Set base_model_name_or_path.")
        is_local = Path(place.source).is_absolute()
        nearby = [Path(name), self._folder.parent / name] if is_local else []
        found = next((each for each in nearby if (each / models.CONFIG).is_file()), None)
        self._base = Place(str(found.resolve()) if found else name, config.get("revision"))

    def describe(self) -> models.Description:
        """Return the base model's description, with the adapter's tokenizer if it has one."""
        try:
            return models.describe(*self._base, adapter=self._place)
        except InputError as error:
            raise InputError(
                f"{error}\nThat is the base of the adapter {self._place.source}. If it is "
                f"elsewhere, set base_model_name_or_path in the adapter's {_ADAPTER_CONFIG}."
            ) from None

    def load(self) -> tuple[nn.Module, Place]:
        """Return the base model with the adapter, and the place of the base model."""
        import peft

        base = models.load(*self._base, self.describe().config, "float32")
        with models.loading(self._place.source), warnings.catch_warnings():
            warnings.filterwarnings("error", "Found missing adapter keys")
            network = peft.PeftModel.from_pretrained(
                base, self._place.source, revision=self._place.revision, torch_device="cpu"
            )
        if network.active_peft_config.is_prompt_learning:
            raise InputError(
                f"{self._place.source} is a tuned prompt, which can't become part of a model's "
                "weights. Choose another model."
            )
        return network, self._base


def earlier_training(place: Place) -> EarlierRun | Adapter | None:
    """Return the run or the adapter at `place`, or None if it has neither."""
    if Path(place.source).is_absolute() and is_run_folder(Path(place.source)):
        return EarlierRun(Path(place.source))
    models.require_packages()
    found = models.find_file(*place, _ADAPTER_CONFIG)
    return Adapter(place, found) if found else None
