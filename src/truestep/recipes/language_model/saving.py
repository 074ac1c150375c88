"""Writing a trained model as a folder for `from_pretrained`."""

import json
import logging
import shutil
from pathlib import Path
from typing import Any

import torch

from truestep.errors import InputError
from truestep.recipes.language_model.architecture import are_equal
from truestep.recipes.language_model.models import Description, quietly

logger = logging.getLogger("truestep")


def save_model(network: Any, model: Description, folder: Path) -> None:
    """Write the weights, the tokenizer and the generation config into `folder`."""
    with quietly():
        network.save_pretrained(folder)
        model.generation.to_json_file(folder / "generation_config.json")
        model.tokenizer.save_pretrained(folder)
    for path in folder.glob("*.safetensors"):  # safetensors makes its files owner-only.
        shutil.copymode(folder / "generation_config.json", path)


def name_base(folder: Path, source: str) -> None:
    """Remove the base model's local path from the LoRA adapter that is saved in `folder`.

    PEFT writes that path into `adapter_config.json` and into a blank model card. The card is
    deleted, and the config gets the model's name on the Hub, or the name of its local folder.
    """
    (folder / "README.md").unlink(missing_ok=True)
    file, is_local = folder / "adapter_config.json", Path(source).is_absolute()
    base = {"base_model_name_or_path": Path(source).name if is_local else source}
    file.write_text(json.dumps(json.loads(file.read_bytes()) | base, indent=2) + "\n")
    if is_local:
        logger.info("Load the adapter with peft.PeftModel.from_pretrained(base_model, FOLDER).")


def merged(network: Any) -> Any:
    """Return the base model with LoRA's update added to its weights. `network` is consumed.

    The result is in fp32, since half precision would round much of the update away.
    """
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
