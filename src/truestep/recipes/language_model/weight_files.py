"""A model's safetensors, for a network on `meta` that is filled from them a shard at a time."""

import zlib
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor, nn

from truestep.recipes.language_model.models import loading


class WeightFiles:
    """The files of a folder, or of a model on the Hub, which are fetched."""

    def __init__(self, source: str, revision: str | None) -> None:
        from huggingface_hub import snapshot_download

        self.folder = Path(source)
        with loading(source):
            if not self.folder.is_absolute():
                patterns = ["model*.safetensors", "model.safetensors.index.json"]
                fetched = snapshot_download(source, revision=revision, allow_patterns=patterns)
                self.folder = Path(fetched)
            self._paths = {
                name: path
                for path in self.folder.glob("model*.safetensors")
                for name in safe_open(path, "pt").keys()  # noqa: SIM118
            }

    def fit(self, network: nn.Module) -> bool:
        """Whether they have the network's own names. Others need transformers to convert them."""
        needed = dict(network.named_parameters()).keys()
        return needed <= self._paths.keys() <= network.state_dict().keys()

    def read(self, name: str) -> Tensor:
        with safe_open(self._paths[name], "pt") as file:
            return file.get_tensor(name)


def checksum(network: nn.Module, files: WeightFiles | None) -> int:
    """Of the network's weights, or of those that `files` will give it, in whichever type."""
    total = 0
    for name, parameter in sorted(network.named_parameters()):
        values = (files.read(name) if files else parameter.detach()).to(torch.bfloat16)
        total = zlib.crc32(values.flatten().view(torch.uint8).numpy().data, total)
    return total
