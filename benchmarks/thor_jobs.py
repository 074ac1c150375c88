"""The jobs on which `benchmarks.thor` compares optimizers."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import truestep as ts
from benchmarks import networks
from truestep.recipes.classify.packed import read_idx
from truestep.recipes.common.text import read_lines

WORDS, CONTEXT = 2048, 32


@dataclass(frozen=True)
class Job:
    """A network, its data, and how it is trained and scored.

    Attributes:
        epochs: Of a run of the full length.
        score: The key of the validation score. Higher is better, unless it is the loss.
        options: For `create_trainer`, the same for every optimizer.
    """

    network: Callable[[], nn.Module]
    loss: Callable[[Tensor, Tensor], Tensor]
    train: DataLoader[Any]
    val: DataLoader[Any]
    epochs: int
    score: str
    options: dict[str, Any]

    def merit(self, score: float) -> float:
        return -score if self.score == "loss" else score


def fashion_mnist(folder: Path, batch_size: int) -> Job:
    """All 60,000 training pictures, shifted and mirrored. The 10,000 others are for validation."""

    def split(name: str, **augmentation: Any) -> ts.data.Transformed:
        pixels = read_idx(folder / f"{name}-images-idx3-ubyte.gz", 3)[:, None]
        labels = read_idx(folder / f"{name}-labels-idx1-ubyte.gz", 1).long()
        transform = ts.data.ImageTransform(0.286, 0.353, **augmentation)
        return ts.data.Transformed(TensorDataset(pixels, labels), transform)

    train = DataLoader(split("train", pad=2, flip=True), batch_size, shuffle=True, drop_last=True)
    val, score = DataLoader(split("t10k"), 500), "top_1_accuracy"
    options = {"metrics": {score}}
    return Job(networks.strided_cnn, nn.CrossEntropyLoss(), train, val, 8, score, options)


def multi30k(folder: Path) -> Job:
    """The English sentences end to end, in pieces of `CONTEXT` words. Rare words share an id."""
    texts = [
        [word for line in read_lines(path) for word in (*line.split(), "</s>")]
        for path in (min(folder.glob(f"{name}.tok.en*")) for name in ("train", "val"))
    ]
    ids = {word: i for i, (word, _) in enumerate(Counter(texts[0]).most_common(WORDS - 1), 1)}
    pieces = [
        torch.tensor([ids.get(w, 0) for w in t]).unfold(0, CONTEXT + 1, CONTEXT) for t in texts
    ]
    train, val = (TensorDataset(each[:, :-1], each[:, 1:]) for each in pieces)
    return Job(
        lambda: networks.SmallLanguageModel(WORDS, CONTEXT),
        lambda logits, words: F.cross_entropy(logits.flatten(0, 1), words.flatten()),
        DataLoader(train, 32, shuffle=True, drop_last=True),
        DataLoader(val, 32),
        1,
        "loss",
        {"clip_grad": True, "clip_value": 1.0, "loss_weight": lambda batch: batch[1].numel()},
    )
