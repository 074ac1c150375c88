"""The model from which a run starts, which the key `model` names."""

import copy
import json
import logging
import shutil
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import nn

import truestep as ts
from truestep.errors import InputError
from truestep.recipes.common.files import RunFiles, is_main_process
from truestep.recipes.language_model import adapters, models
from truestep.recipes.language_model.earlier import Place, earlier_training
from truestep.recipes.language_model.settings import LanguageModelSettings
from truestep.recipes.language_model.weight_files import WeightFiles, checksum

logger = logging.getLogger("truestep")

BASE_CHECKSUM, ORIGIN = "base.json", "origin.json"
FIRST_WEIGHTS, FIRST_ADAPTER = "model.safetensors", "first_adapter.safetensors"


class ModelSource:
    """Builds a run's network with the weights that the run starts from.

    If `model` names an earlier run or an adapter, the first start copies what was trained into the
    run's files. So the run is not affected if the earlier one is moved, deleted or trained further.

    Attributes:
        weight_files: The files from which the trainer must fill the network that was last built, if
            that is on `meta`.
    """

    def __init__(self, settings: LanguageModelSettings, files: RunFiles) -> None:
        self._settings, self._files = settings, files
        self.weight_files: WeightFiles | None = None

    @property
    def given(self) -> Place:
        """The settings `model`, which is required, and `revision`."""
        if self._settings.model is None:
            raise InputError(
                "this recipe needs a model. Add a folder or a name on the Hugging Face Hub, as in "
                "model=HuggingFaceTB/SmolLM2-135M-Instruct."
            )
        return Place(self._settings.model, self._settings.revision)

    @property
    def base(self) -> Place:
        """The place of the first weights, apart from any adapter."""
        given, origin = self.given, self._files.read_json(ORIGIN)
        is_moved_base = origin and given.source != origin["model"]
        if not origin or (is_moved_base and Path(given.source, models.CONFIG).is_file()):
            return given
        if self._files.has(FIRST_WEIGHTS):
            return Place(str(self._files.folder.resolve()), None)
        is_bases_revision = given.revision and Path(given.source).is_absolute()
        return Place(origin["base"], given.revision if is_bases_revision else origin["revision"])

    def describe(self) -> models.Description:
        """Load the configs and the tokenizer, for the run's first start."""
        earlier = earlier_training(self.given)
        return earlier.describe() if earlier else models.describe(*self.given)

    def network(self, config: Any, *, pretrained: bool, on_meta: bool, is_reference: bool) -> Any:
        """Return the network, with its adapter if the settings have LoRA.

        Args:
            config: The model's config.
            pretrained: Whether to load the first weights.
            on_meta: Whether each of several ranks may leave the loading to the trainer.
            is_reference: Whether later commands load the first weights again, as DPO's reference.
        """
        lora, files = self._settings.adapter, self._files
        has_begun = files.has(BASE_CHECKSUM)
        if pretrained and not (has_begun or files.has(ORIGIN)) and earlier_training(self.given):
            files.keep(ORIGIN, partial(self._take_over, config))
        # Only loading makes 4-bit layers, so they are loaded even if a checkpoint replaces them.
        pretrained |= bool(lora and lora.bits and has_begun)
        network = self._without_adapter(config, pretrained, on_meta)
        if pretrained and (lora or is_reference) and is_main_process():
            self._check_same_base(network)
        if lora:
            network = adapters.with_lora(network, lora)
            self._start_adapter(network)
        return network

    def reference(self, config: Any, trained: nn.Module) -> nn.Module:
        """Return the network as the run began. It shares the frozen weights of `trained`."""
        if not self._settings.adapter:
            return self.network(config, pretrained=True, on_meta=False, is_reference=True)
        frozen = {id(p): p for p in trained.parameters() if not p.requires_grad}
        self._start_adapter(first := copy.deepcopy(trained, frozen))
        return first

    def name_base(self) -> str:
        """Return the base model's name on the Hub or, for a local model, its folder's name."""
        is_copied = self._files.has(FIRST_WEIGHTS)
        source = self.given.source if is_copied else self.base.source
        if is_copied:
            logger.warning(
                "This adapter fits only the whole model that the run started from, which is in %s.",
                self.base.source,
            )
        elif Path(source).is_absolute():
            logger.info("Load the adapter with peft.PeftModel.from_pretrained(base_model, FOLDER).")
        return Path(source).name if is_copied or Path(source).is_absolute() else source

    def _start_adapter(self, network: nn.Module) -> None:
        adapters.initialise(network, self._settings.seed)
        if self._files.has(FIRST_ADAPTER):
            with models.loading(str(self._files.path(FIRST_ADAPTER).resolve())):
                values = load_file(self._files.path(FIRST_ADAPTER))
                for name, weight in adapters.weights_of(network).items():
                    weight.copy_(values[name])

    def _without_adapter(self, config: Any, pretrained: bool, on_meta: bool) -> nn.Module:
        """Return the model without LoRA, and set `weight_files`.

        On several ranks the model is built on `meta` if the files' names allow it, so that each
        rank reads only its shard.
        """
        dtype, lora = self._settings.dtype, self._settings.adapter
        in_four_bits, self.weight_files = bool(lora and lora.bits), None
        if on_meta and ts.placement().world_size > 1 and not in_four_bits:
            network = models.build_on_meta(config, dtype)
            if (files := WeightFiles(*self.base)).fit(network):
                self.weight_files = files
                return network
            logger.info(
                "Each rank loads the whole model, since transformers must convert its files."
            )
        if pretrained:
            return models.load(*self.base, config, dtype, in_four_bits=in_four_bits)
        return models.build(config, dtype)

    def _check_same_base(self, network: nn.Module) -> None:
        """Record the base weights' checksum at the first start, and raise if it later differs."""
        found = {"crc32": checksum(network, self.weight_files)}
        self._files.keep_json(BASE_CHECKSUM, found)
        if self._files.read_json(BASE_CHECKSUM) != found:
            trained = "this run's LoRA" if self._settings.adapter else "this run"
            raise InputError(
                f"the weights of {self.base.source} are not those that {trained} was trained on. "
                "Set model to their folder or, for a model on the Hub, revision to their commit."
            )

    def _take_over(self, config: Any, record: Path) -> None:
        """Copy the earlier run's or the adapter's weights into the run's files, and write `record`.

        An adapter that is just like this run's is copied alone, and is trained further. Any other
        is added to its base model's weights.
        """
        earlier, files, given = earlier_training(self.given), self._files, self.given.source
        assert earlier is not None
        (network, base), lora = earlier.load(), self._settings.adapter
        for name in (FIRST_ADAPTER, FIRST_WEIGHTS):  # A start that was killed may have left them.
            (files.folder / name).unlink(missing_ok=True)
        plain = models.build_on_meta(config, "float32")
        names = dict(plain.named_parameters()).keys()
        if lora and adapters.can_go_on(network, adapters.with_lora(plain, lora), lora):
            logger.info("Training goes on with the adapter of %s.", given)
            files.keep(FIRST_ADAPTER, partial(_save_tensors, adapters.weights_of(network)))
            if Path(base.source, ORIGIN).is_file():  # The base is in the files of a run.
                files.keep(
                    FIRST_WEIGHTS, partial(shutil.copyfile, Path(base.source, FIRST_WEIGHTS))
                )
        else:
            logger.info("Copying the weights of %s into the run.", given)
            if adapters.has_adapter(network):
                network = adapters.merged(network, "Give this run the lora keys of that adapter.")
            if dict(network.named_parameters()).keys() != names:
                raise InputError(
                    f"{given} changes which layers its base model has or shares. Merge it with "
                    "peft, and give the result as model."
                )
            network = network.to(getattr(torch, self._settings.dtype))
            files.keep(FIRST_WEIGHTS, partial(_save_weights, network))
        origin = {"model": given, "base": base.source, "revision": base.revision}
        record.write_text(json.dumps(origin) + "\n", encoding="utf-8")


def _save_tensors(tensors: dict[str, torch.Tensor], path: Path) -> None:
    save_file(tensors, path)
    shutil.copymode(path.with_name(models.CONFIG), path)  # safetensors makes it owner-only.


def _save_weights(network: Any, path: Path) -> None:
    with tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as folder, models.quietly():
        network.save_pretrained(folder, max_shard_size=2**60)
        Path(folder, FIRST_WEIGHTS).replace(path)
    shutil.copymode(path.with_name(models.CONFIG), path)
