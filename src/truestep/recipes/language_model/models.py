"""Loading and building Hugging Face models, without ever running code that comes with them."""

import contextlib
import copy
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch

from truestep.errors import InputError
from truestep.recipes.common.optimizers import require_bitsandbytes
from truestep.recipes.common.text import some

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


def find_file(source: str, revision: str | None, name: str) -> Path | None:
    """Return the path of a model's file, which is downloaded if need be, or None without it."""
    if Path(source).is_absolute():
        return Path(source, name) if Path(source, name).is_file() else None
    from transformers.utils import cached_file

    with (
        contextlib.suppress(OSError, ValueError),
        quietly(),
    ):  # Loading the model says what is wrong.
        return Path(str(cached_file(source, name, revision=revision)))
    return None


def describe(
    source: str, revision: str | None = None, adapter: tuple[str, str | None] | None = None
) -> Description:
    """Load the configs and tokenizer of `source`, which is a folder or a name on the Hub.

    `adapter` is the source and revision of an adapter. Any tokenizer and generation config that it
    has replace those of the model.
    """
    require_packages()
    import transformers

    if Path(source).is_absolute() and not Path(source, CONFIG).is_file():
        raise InputError(
            f"{source} has no {CONFIG}. Give a run's folder, or one that `save_pretrained` wrote."
        )

    def place_of(name: str) -> tuple[str, Any]:
        return adapter if adapter and find_file(*adapter, name) else (source, revision)

    where: dict[str, Any] = {"revision": revision, "trust_remote_code": False}
    with loading(source):
        # A config can name kernels, which would be fetched and run.
        default_kernels = {"attn_implementation": None, "experts_implementation": None}
        config = transformers.AutoConfig.from_pretrained(source, **where, **default_kernels)
        _check_trainable(source, config)
        path, version = place_of("tokenizer_config.json")
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            path, config=config, **where | {"revision": version}
        )
        try:
            path, version = place_of("generation_config.json")
            generation = transformers.GenerationConfig.from_pretrained(path, revision=version)
        except OSError:
            generation = transformers.GenerationConfig.from_model_config(config)
    # Without its files, transformers makes a tokenizer that has only special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"{source} has no tokenizer. Save it there too, with `save_pretrained`.")
    ends = generation.eos_token_id
    ends = [*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id]
    generation.eos_token_id = [end for end in dict.fromkeys(ends) if end is not None] or None
    return Description(config, generation, tokenizer)


def load(
    source: str, revision: str | None, config: Any, dtype: str, *, in_four_bits: bool = False
) -> Any:
    """Load the pretrained model from `source`, and refuse it if any weight is missing.

    With `in_four_bits`, the linear layers other than the output layer are quantised. That is done
    on the CPU, so that a run has the same weights on any device.
    """
    import transformers

    options: dict[str, Any] = {}
    if in_four_bits:
        require_bitsandbytes("lora.bits=4")
        options["device_map"] = {"": "cpu"}
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=dtype,
        )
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
            **options,
        )
    network, found = loaded
    if missing := sorted(found["missing_keys"]):
        raise InputError(
            f"{source} has no weights for {some(missing, most=3)}, which would start at random. "
            "Is it a whole causal language model?"
        )
    for layer in network.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):  # In eval mode it would alter the weights.
            layer.support_avx512bf16_for_cpu = False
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
        raise InputError(
            f"{source} is quantized. Choose the model that it was made from, and for QLoRA add "
            "lora.bits=4."
        )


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
