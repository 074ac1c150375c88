"""Writing a trained model as a folder for `from_pretrained`."""

import shutil
from pathlib import Path
from typing import Any

import torch

from truestep.errors import InputError
from truestep.recipes.language_model.architecture import are_equal
from truestep.recipes.language_model.models import Description, quietly


def save_model(network: Any, model: Description, folder: Path) -> None:
    """The weights, with the tokenizer and the settings for generation."""
    with quietly():
        network.save_pretrained(folder)
        model.generation.to_json_file(folder / "generation_config.json")
        model.tokenizer.save_pretrained(folder)
    for path in folder.glob("*.safetensors"):  # safetensors lets only their owner read them.
        shutil.copymode(folder / "generation_config.json", path)


def merged(network: Any) -> Any:
    """The base model with LoRA's update added, in fp32: a half type would round much of it away."""
    network = network.float().eval()
    tokens = torch.arange(6)[None]
    with torch.no_grad():
        expected = network(input_ids=tokens).logits
        network = network.merge_and_unload()
        if not are_equal(network(input_ids=tokens).logits, expected):
            raise InputError(
                "adding LoRA's update to the weights changes the model's outputs, as it does where "
                "an adapted layer shares its weight. Add --set lora.merge=false."
            )
    return network
