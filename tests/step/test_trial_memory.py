"""The extra passes that examine a loss hold no more activations than one pass needs."""

import weakref

import torch.nn.functional as F

import truestep as ts
from support import tiny


def test_a_trial_pass_frees_its_activations_before_the_next_begins():
    def compute(network, batch):
        alive.append(sum(storage() is not None for storage in storages))
        hidden = network[:3](batch[0])
        storages.append(weakref.ref(hidden.untyped_storage()))
        return F.cross_entropy(network[3:](hidden), batch[1], reduction="sum") / 8

    alive, storages = [], []
    tiny.trainer_for(tiny.mlp(), loss=ts.Objective(compute)).step(*tiny.batches(2))
    assert alive == [0] * 4  # The batch, the batch doubled, and the step's two.
