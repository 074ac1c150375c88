"""A job of eight samples, and one step on it by hand and by the trainer."""

import copy
import dataclasses
import os
import warnings
from collections.abc import Callable

import torch
from torch import nn
from torch.utils.data import DataLoader, default_collate

import truestep as ts
from support.jobs import whole

LENGTHS = (2, 3, 9, 9, 5, 8, 4, 7)
SPLITS = {"one batch": [range(8)], "unequal batches": [range(5), range(5, 7), range(7, 8)]}


@dataclasses.dataclass
class RealJob:
    """Eight samples. `by_hand(network, batch)` is the loss of any batch of them.

    Attributes:
        by_sample: Whether the loss is not one of the whole step, but a mean of each batch's.
    """

    network: nn.Module
    samples: list
    by_hand: Callable
    loss: object = None
    collate: Callable = default_collate
    options: dict = dataclasses.field(default_factory=dict)
    by_sample: bool = False

    def batches(self, split):
        return [self.collate([self.samples[i] for i in rows]) for rows in split]

    def expected(self, split):
        """The weights after one step of SGD, and that step's loss."""
        network = copy.deepcopy(self.network)
        held = [m for m in network.modules() if getattr(m, "is_teacher", False)]
        network.train()
        for module in held:
            module.eval()
        split = split if self.by_sample else SPLITS["one batch"]
        pairs = zip(self.batches(split), split, strict=True)
        loss = sum(self.by_hand(network, batch) * len(rows) / 8 for batch, rows in pairs)
        loss.backward()
        sgd(network).step()
        return network.state_dict(), loss.item()

    def trained(self, split, *, ready=False, **options):
        """The weights after one step of the trainer, that step's loss, and the warnings."""
        network, ranks = copy.deepcopy(self.network), int(os.environ.get("WORLD_SIZE", "1"))
        trainer = ts.create_trainer(
            network,
            self.loss,
            sgd(network),
            gradient_accumulation_steps=-(-len(split) // ranks),
            device="cpu",
            **self.options | options,
        )
        loader = DataLoader(self.samples, batch_sampler=split, collate_fn=self.collate)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
            (summary,) = trainer.train(1, self.batches(split) if ready else loader)
        said = [str(w.message) for w in caught if issubclass(w.category, UserWarning)]
        return whole(network.state_dict()), summary["loss"], said


def sgd(network):
    return torch.optim.SGD([p for p in network.parameters() if p.requires_grad], lr=0.1)


def own_loss(network, batch):
    return network(**batch).loss


def token_samples(vocabulary=20, length=9):
    ids = torch.randint(3, vocabulary - 1, (8, length))
    labels = ids.masked_fill(torch.arange(length) >= torch.tensor(LENGTHS)[:, None], -100)
    return [{"input_ids": i, "labels": y} for i, y in zip(ids, labels, strict=True)]
