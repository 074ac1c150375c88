"""`activation_checkpointing` keeps fewer activations, and changes no bit."""

import random

import numpy as np
import pytest
import torch
from torch import nn

import truestep as ts
from support import language_models, tiny
from support.tiny import assert_identical, assert_near
from truestep.model.blocks import repeated_blocks


class Block(nn.Module):
    """Changes buffers, reads one that it changes, and draws from all three generators."""

    def __init__(self):
        super().__init__()
        dense = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))
        self.layers = nn.Sequential(dense, nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.2))
        self.calls = 0

    def forward(self, features):
        self.calls += 1
        return (self.layers(sum(features)) * (np.random.rand() + random.random())).sin()


class Dense(nn.Module):
    """Appends to the list that it has given to the earlier blocks, as DenseNet does."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.head = nn.Linear(tiny.FEATURES, 8), nn.Linear(8, tiny.CLASSES)
        self.blocks = nn.ModuleList(Block() for _ in range(3))

    def forward(self, x):
        features = [self.first(x)]
        for block in self.blocks:
            features.append(block(features))
        return self.head(features[-1])


@pytest.mark.parametrize(
    ("option", "calls", "more"),
    [
        (True, [8, 8, 8], {}),
        (Block, [8, 8, 8], {"amp_level": "O2", "amp_dtype": "bfloat16"}),
        (["blocks.1"], [4, 8, 4], {"amp_level": "O1", "amp_casting": "native"}),
        ("blocks.*", [8, 8, 8], {}),
    ],
)
def test_the_run_is_the_same(option, calls, more):
    usual, network = Dense(), Dense()
    more = more | {"gradient_accumulation_steps": 2, "ema": True}
    plain = tiny.trainer_for(usual, **more)
    trainer = tiny.trainer_for(network, activation_checkpointing=option, **more)
    runs = [0, 0, 0]
    for number, block in enumerate(network.blocks):
        block.layers.register_forward_pre_hook(
            lambda *_, n=number: runs.__setitem__(n, runs[n] + 1)
        )
    plain.train(1, tiny.batches(4))
    trainer.train(1, tiny.batches(4))
    assert_identical(tiny.snapshot(trainer), tiny.snapshot(plain))
    assert (runs, [block.calls for block in network.blocks]) == (calls, [4, 4, 4])
    assert all("forward" not in vars(block) for block in network.blocks)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "prefix"])
def test_a_cache_of_keys_is_not_added_to_twice(kind):
    if kind == "prefix":
        network = language_models.adapted("PrefixTuningConfig", num_virtual_tokens=2)
        option = ["LlamaDecoderLayer"]
    else:
        quiet = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
        network, option = language_models.model(kind, num_hidden_layers=2, **quiet), True
    batch = language_models.tokens()
    weights, _ = language_models.by_trainer(network, [batch], activation_checkpointing=option)
    assert_near(weights, dict(language_models.by_hand(network, batch)[0]))


def test_the_repeated_blocks_are_those_inside_the_stages():
    from torchvision.models import resnet18

    with torch.device("meta"):
        network = resnet18()
    assert [type(block).__name__ for block in repeated_blocks(network)] == ["BasicBlock"] * 8


@pytest.mark.parametrize(
    ("network", "option", "error", "message"),
    [
        (tiny.mlp, True, ts.InputError, "no repeated blocks"),
        (Dense, ["blocks.0", "block"], ts.InputError, "'block' in .* matches no module"),
        (Dense, ["first", "blocks"], ts.InputError, r"write 'blocks\.\*'"),
        (Dense, 1.5, TypeError, "takes modules, module classes"),
    ],
)
def test_refusals(network, option, error, message):
    with pytest.raises(error, match=message):
        tiny.trainer_for(network(), activation_checkpointing=option)


def test_a_large_buffer_is_written_once():
    network = Dense()
    network.blocks[0].register_buffer("bank", torch.zeros(2**17))
    network.blocks[0].layers.register_forward_hook(
        lambda *_: network.blocks[0].bank.add_(1).new_zeros(1, 8) + _[2]
    )
    tiny.trainer_for(network, activation_checkpointing=True).train(1, tiny.batches(3))
    assert network.blocks[0].bank.eq(3).all()
