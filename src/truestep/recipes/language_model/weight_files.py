"""A model's safetensors files, from which a network on `meta` is loaded shard by shard."""

import zlib
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor, nn

from truestep.recipes.language_model.models import loading


class WeightFiles:
    """The safetensors files of a local model, or of a Hub model, which are then downloaded."""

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
        """Return whether the files' tensor names match `network`'s without any conversion."""
        needed = dict(network.named_parameters()).keys()
        return needed <= self._paths.keys() <= network.state_dict().keys()

    def read(self, name: str) -> Tensor:
        with safe_open(self._paths[name], "pt") as file:
            return file.get_tensor(name)


def checksum(network: nn.Module, files: WeightFiles | None) -> int:
    """Return a CRC-32 of the network's parameters, read from `files` if those are given.

    Values are cast to bfloat16 first, so the result is the same for either `dtype` setting.
    """
    total = 0
    for name, parameter in sorted(network.named_parameters()):
        values = (files.read(name) if files else parameter.detach()).to(torch.bfloat16)
        total = zlib.crc32(values.flatten().view(torch.uint8).numpy().data, total)
    return total
