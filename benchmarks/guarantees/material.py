"""The small networks and data sets of the cases."""

import random

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from torch.utils.data import Dataset

FEATURES, CLASSES = 8, 4


class Samples(Dataset):
    """Random samples. The first feature is the sample's number, by which it is recognised."""

    def __init__(self, count: int, *, augment: bool = False) -> None:
        generator = torch.Generator().manual_seed(1)
        self.inputs = torch.randn(count, FEATURES, generator=generator)
        self.targets = torch.randint(CLASSES, (count,), generator=generator)
        self.inputs[:, 0] = torch.arange(count)
        self.augment = augment

    def spoil(self, places: int | slice, factor: float) -> "Samples":
        self.inputs[places, 1:] *= factor
        return self

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        inputs = self.inputs[index].clone()
        if self.augment:
            inputs[1:] += 0.1 * (torch.randn(FEATURES - 1) + np.random.rand() + random.random())
        return inputs, self.targets[index]


class _DropNumber(nn.Module):
    def forward(self, inputs: Tensor) -> Tensor:
        return inputs[:, 1:]


def classifier(*middle: nn.Module) -> nn.Module:
    first, last = nn.Linear(FEATURES - 1, 16), nn.Linear(16, CLASSES)
    return nn.Sequential(_DropNumber(), first, *middle, nn.ReLU(), last)


def with_batchnorm() -> nn.Module:
    return classifier(nn.BatchNorm1d(16))


def with_dropout() -> nn.Module:
    return classifier(nn.Dropout(0.3))


def with_ballast() -> nn.Module:
    """Carries 16 MB, so that saving is most of what a run does."""
    network = classifier()
    network.register_buffer("ballast", torch.ones(4_000_000))
    return network


def language_model() -> nn.Module:
    sizes = {"vocab_size": 20, "n_positions": 16, "n_embd": 16, "n_layer": 1, "n_head": 2}
    no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    tokens = {"bos_token_id": 0, "eos_token_id": 0}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **no_dropout, **tokens))


def padded_sentences(*lengths: int) -> list[dict[str, Tensor]]:
    tokens = torch.randint(20, (len(lengths), 16), generator=torch.Generator().manual_seed(1))
    labels = tokens.masked_fill(torch.arange(16) >= torch.tensor(lengths)[:, None], -100)
    return [{"input_ids": ids, "labels": own} for ids, own in zip(tokens, labels, strict=True)]
