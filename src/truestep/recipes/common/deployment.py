"""What `truestep export` needs from a recipe: an image network to trace, or a folder writer."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn


class Deployed(nn.Module):
    """An image network as it is exported, with the normalisation inside.

    It takes float32 pixels of shape (batch, *shape), from 0 to 1, and returns the logits of the
    first `classes` outputs.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        network: nn.Module,
        shape: tuple[int, int, int],
        mean: Sequence[float],
        std: Sequence[float],
        classes: int,
    ) -> None:
        super().__init__()
        self.network, self.shape, self.classes = network, shape, classes
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1))

    def forward(self, pixels: Tensor) -> Tensor:
        return logits_of(self.network((pixels - self.mean) / self.std))[:, : self.classes]

    def metadata(self) -> dict[str, Any]:
        layout = {"shape": ["batch", *self.shape], "dtype": "float32", "range": [0, 1]}
        return {"input": layout | {"normalisation": "inside the model"}}


class SavesFolder(ABC):
    """A mixin for recipes whose network `truestep export` can write as a folder."""

    @abstractmethod
    def save_folder(self, network: nn.Module, folder: Path) -> None:
        """Write the network's files into `folder`, which exists and is empty."""


def logits_of(output: Tensor | Sequence[Tensor]) -> Tensor:
    """Return a network's main output, without any auxiliary outputs that follow it."""
    return output if isinstance(output, Tensor) else output[0]
