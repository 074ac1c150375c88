"""What is trained, on what data, and for how many steps."""

import gzip
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from benchmarks import networks

DEBIAN_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


@dataclass(frozen=True)
class Workload:
    title: str
    build: Callable[[], nn.Module]
    batch_size: int
    warmup_steps: int
    steps: int
    convolutional: bool = False
    image_size: int = 28
    """Other sizes than 28 are enlarged from it, and have three channels."""
    mixed_precision: bool = False
    context: int = 0
    """The tokens in a sample of a language model, which gets text instead of images."""
    data_on_device: bool = False
    """For every contender. On a fast GPU, a loader of large images would set the pace."""
    loss_tolerance: float = 1e-4
    """How far apart equal work may leave the loss. Deep networks and Adam magnify rounding."""

    @property
    def loss(self) -> Callable[[Tensor, Tensor], Tensor]:
        return token_loss if self.context else nn.functional.cross_entropy


def token_loss(logits: Tensor, tokens: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())


def random_text(samples: int, context: int) -> TensorDataset:
    """Tokens, and those that follow them. A few are common, so that there is something to learn."""
    shares = torch.rand(samples, context + 1, generator=torch.Generator().manual_seed(0))
    tokens = (networks.GPT2.WORDS**shares).long() - 1
    return TensorDataset(tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous())


WORKLOADS = {
    "mlp": Workload("MLP", networks.mlp, 64, warmup_steps=20, steps=150),
    "cnn": Workload("CNN", networks.cnn, 128, warmup_steps=3, steps=20, convolutional=True),
    "deep": Workload(
        "30 narrow blocks", networks.deep, 32, warmup_steps=5, steps=45, loss_tolerance=5e-3
    ),
    "resnet18": Workload(
        "ResNet-18 at 32",
        networks.resnet18,
        batch_size=64,
        warmup_steps=1,
        steps=4,
        convolutional=True,
        image_size=32,
        loss_tolerance=2e-2,
    ),
    "transformer": Workload("Transformer", networks.Transformer, 32, warmup_steps=2, steps=14),
    "resnet50": Workload(
        "ResNet-50 at 224, bf16",
        networks.resnet50,
        batch_size=128,
        warmup_steps=1,
        steps=3,
        convolutional=True,
        image_size=224,
        mixed_precision=True,
        data_on_device=True,
        loss_tolerance=5e-2,
    ),
    "gpt2": Workload(
        "GPT-2 124M, bf16",
        networks.GPT2,
        batch_size=8,
        warmup_steps=1,
        steps=3,
        mixed_precision=True,
        context=1024,
        data_on_device=True,
        loss_tolerance=2e-2,
    ),
}


@dataclass(frozen=True)
class Images:
    source: str
    pixels: Tensor
    labels: Tensor

    @classmethod
    def load(cls, folder: Path | None = None) -> "Images":
        """Fashion-MNIST from `folder` or from Debian's package, or else noisy patterns."""
        if folder is None and not DEBIAN_FASHION_MNIST.is_dir():
            generator = torch.Generator().manual_seed(0)
            patterns = torch.randint(64, (10, 1, 28, 28), generator=generator)
            labels = torch.randint(10, (20_000,), generator=generator)
            noise = torch.randint(192, (len(labels), 1, 28, 28), generator=generator)
            return cls("synthetic images", (patterns[labels] + noise).byte(), labels)
        folder = folder or DEBIAN_FASHION_MNIST
        pixels = _read_idx(folder / "train-images-idx3-ubyte.gz", header_bytes=16)
        labels = _read_idx(folder / "train-labels-idx1-ubyte.gz", header_bytes=8)
        return cls("Fashion-MNIST", pixels.view(-1, 1, 28, 28), labels.long())

    def dataset(self, samples: int, image_size: int = 28) -> TensorDataset:
        places = torch.arange(samples) % len(self.labels)
        images = self.pixels[places].float().sub_(73).div_(90)
        if image_size != 28:
            images = nn.functional.interpolate(images, image_size).repeat(1, 3, 1, 1)
        return TensorDataset(images, self.labels[places])


def _read_idx(path: Path, header_bytes: int) -> Tensor:
    if not path.is_file():
        raise SystemExit(f"{path} does not exist. Give the folder of Fashion-MNIST's .gz files.")
    content = bytearray(gzip.decompress(path.read_bytes()))
    return torch.from_numpy(np.frombuffer(content, np.uint8, offset=header_bytes))
