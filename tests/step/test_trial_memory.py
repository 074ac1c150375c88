"""The extra passes that examine a loss hold no more activations than one pass needs."""

import weakref

import torch.nn.functional as F

from support import tiny


def test_a_trial_pass_frees_its_activations_before_the_next_begins():
    def note(module, args, hidden):
        alive.append(sum(storage() is not None for storage in storages))
        storages.append(weakref.ref(hidden.untyped_storage()))

    def loss(scores, labels):
        return F.cross_entropy(scores, labels) + scores.square().sum()

    alive, storages, network = [], [], tiny.mlp()
    network[2].register_forward_hook(note)
    tiny.trainer_for(network, loss=loss).step(*tiny.batches(2))
    assert alive == [0] * 4  # The batch, the batch doubled, and the step's two.
