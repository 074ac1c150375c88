"""Writing a trained model as a folder for `from_pretrained`."""

import json
import shutil
from pathlib import Path
from typing import Any

from truestep.recipes.language_model.models import Description, quietly


def save_model(network: Any, model: Description, folder: Path) -> None:
    """Write the weights, the tokenizer and the generation config into `folder`."""
    with quietly():
        network.save_pretrained(folder)
        model.generation.to_json_file(folder / "generation_config.json")
        model.tokenizer.save_pretrained(folder)
    for path in folder.glob("*.safetensors"):  # safetensors makes its files owner-only.
        shutil.copymode(folder / "generation_config.json", path)


def name_base(folder: Path, name: str) -> None:
    """Replace the base model's local path by `name`, in the LoRA adapter that is saved in `folder`.

    PEFT writes that path into `adapter_config.json` and into a blank model card, which is deleted.
    """
    (folder / "README.md").unlink(missing_ok=True)
    file, base = folder / "adapter_config.json", {"base_model_name_or_path": name}
    file.write_text(json.dumps(json.loads(file.read_bytes()) | base, indent=2) + "\n")
