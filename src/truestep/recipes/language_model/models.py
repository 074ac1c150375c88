"""Loading and building Hugging Face models, without ever running code that comes with them."""

import contextlib
import copy
import warnings
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from truestep.errors import InputError, did_you_mean
from truestep.recipes.common.text import some
from truestep.recipes.language_model.settings import LoRASettings

CONFIG = "config.json"


class Description(NamedTuple):
    """A model without its weights: its transformers config, generation config and tokenizer."""

    config: Any
    generation: Any
    tokenizer: Any

    @property
    def text_config(self) -> Any:
        return self.config.get_text_config(decoder=True)

    @property
    def most_positions(self) -> int | None:
        """The longest sequence that the model takes, in tokens, or None if it states no limit."""
        most = getattr(self.text_config, "max_position_embeddings", None)
        return most if most and most > 0 else None

    def save(self, folder: Path) -> None:
        """Write the configs and the tokenizer as files directly in `folder`, with no subfolders."""
        self.tokenizer.save_pretrained(folder, save_jinja_files=False)
        # `save_pretrained` would refuse some generation settings that published models have.
        self.generation.to_json_file(folder / "generation_config.json")
        self.config.save_pretrained(folder)


def require_packages() -> None:
    if not all(map(find_spec, ("transformers", "peft", "accelerate"))):
        raise InputError(
            "this recipe needs transformers and peft: "
            'pip install "path/to/truestep[language-model]"'
        )


def describe(source: str, revision: str | None = None) -> Description:
    """Load the configs and tokenizer of `source`, which is a folder or a name on the Hub."""
    require_packages()
    import transformers

    if Path(source).is_absolute() and not Path(source, CONFIG).is_file():
        raise InputError(f"{source} has no {CONFIG}. Give a folder that `save_pretrained` wrote.")
    where: dict[str, Any] = {"revision": revision, "trust_remote_code": False}
    with loading(source):
        # A config can name kernels, which would be fetched and run.
        default_kernels = {"attn_implementation": None, "experts_implementation": None}
        config = transformers.AutoConfig.from_pretrained(source, **where, **default_kernels)
        _check_trainable(source, config)
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, **where)
        try:
            generation = transformers.GenerationConfig.from_pretrained(source, **where)
        except OSError:
            generation = transformers.GenerationConfig.from_model_config(config)
    # Without its files, transformers makes a tokenizer that has only special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"{source} has no tokenizer. Save it there too, with `save_pretrained`.")
    ends = generation.eos_token_id
    ends = [*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id]
    generation.eos_token_id = [end for end in dict.fromkeys(ends) if end is not None] or None
    return Description(config, generation, tokenizer)


def load(source: str, revision: str | None, config: Any, dtype: str) -> Any:
    """Load the pretrained model from `source`, and refuse it if any weight is missing."""
    import transformers

    if Path(source).is_absolute() and not Path(source).exists():
        raise InputError(f"the model {source} does not exist. If it has moved, set model=FOLDER.")
    with loading(source):
        loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
            source,
            revision=revision,
            config=copy.deepcopy(config),
            dtype=getattr(torch, dtype),
            trust_remote_code=False,
            use_kernels=False,  # On a GPU they would be fetched from the Hub and run.
            output_loading_info=True,
        )
    network, found = loaded
    if missing := sorted(found["missing_keys"]):
        raise InputError(
            f"{source} has no weights for {some(missing, most=3)}, which would start at random. "
            "Is it a whole causal language model?"
        )
    return network


def build(config: Any, dtype: str) -> Any:
    """Build the model that `config` describes, with random weights."""
    import transformers

    with quietly():
        return transformers.AutoModelForCausalLM.from_config(
            copy.deepcopy(config), dtype=getattr(torch, dtype), trust_remote_code=False
        )


def build_on_meta(config: Any, dtype: str) -> Any:
    """Build the model with its parameters on `meta`.

    Buffers get real values, since the weight files do not hold all of them.
    """
    from accelerate import init_empty_weights

    with init_empty_weights(include_buffers=False):
        network = build(config, dtype)
    network.tie_weights()
    return network


def with_lora(network: nn.Module, lora: LoRASettings, seed: int) -> Any:
    """Freeze `network` and wrap it with LoRA adapters that are initialised from `seed`.

    The adapters get the same real values on the CPU whether or not the network is on `meta`.
    """
    import peft

    names = [name for name, _ in network.named_modules()]
    for target in lora.targets or ():
        if not any(f".{name}".endswith(f".{target}") for name in names):
            ends = {name.rpartition(".")[2] for name in names}
            raise InputError(
                f"lora.targets has {target!r}, which is no layer of this model."
                f"{did_you_mean(target, ends)}"
            )
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha,  # type: ignore[arg-type]
        lora_dropout=lora.dropout,
        target_modules=lora.targets or "all-linear",
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets that itself.
        try:
            adapted = peft.get_peft_model(network, config)  # type: ignore[arg-type]
        except ValueError as error:
            cause = " ".join(str(error).split())[:300]
            raise InputError(f"LoRA can't adapt this model: {cause} Set lora.targets.") from None
    torch.manual_seed(seed)
    for layer in adapted.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            for name in layer.adapter_layer_names:
                getattr(layer, name).to_empty(device="cpu")
            layer.reset_lora_parameters("default", init_lora_weights=True)
    return adapted


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Silence transformers' warnings and progress bars inside the block."""
    from transformers import logging

    verbosity, earlier = logging.get_verbosity(), logging.set_tqdm_hook(_hidden_bar)
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(earlier)


def _hidden_bar(bar: Any, args: Any, options: dict[str, Any]) -> Any:
    return bar(*args, **options | {"disable": True})


def _check_trainable(source: str, config: Any) -> None:
    import transformers

    if config.is_encoder_decoder or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise InputError(f"{source} is a {config.model_type}, which is no causal language model.")
    if getattr(config, "quantization_config", None):
        raise InputError(f"{source} is quantized. Choose the model that it was made from.")


@contextlib.contextmanager
def loading(source: str) -> Iterator[None]:
    """Silence transformers, and turn any failure to load `source` into an `InputError`."""
    try:
        with quietly():
            yield
    except InputError:
        raise
    except Exception as error:  # The Hub's client and the file readers raise many types.
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{source} comes with Python code of its own, which truestep never runs. Choose a "
                "model whose architecture transformers has."
            ) from None
        cause = str(error).strip().partition("\n")[0][:400]
        where = "" if Path(source).is_absolute() else " from the Hub, and is no folder"
        raise InputError(f"the model {source} can't be loaded{where}: {cause}") from error
