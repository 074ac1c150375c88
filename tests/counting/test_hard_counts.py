"""Read counts of losses whose batches, weights or terms make that hard."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, default_collate

import truestep as ts
from support import phased_runs, ranks, tiny
from support.tiny import assert_identical, assert_near, batches, mlp, trainer_for

pytestmark = pytest.mark.filterwarnings("error")


def assert_split_steps_as_whole(compute, steps, network=None, tolerance=1e-5):
    """Each step is a list of batches, and each batch a list of samples."""
    network = network or mlp()
    expected = copy.deepcopy(network).float()
    trainer = trainer_for(network, loss=ts.Objective(compute))
    optimizer = torch.optim.SGD(expected.parameters(), 0.1, 0.9)
    for step in steps:
        trainer.step(*map(default_collate, step))
        optimizer.zero_grad()
        loss = compute(expected, default_collate([each for batch in step for each in batch]))
        (sum(loss.values()) if isinstance(loss, dict) else loss).backward()
        optimizer.step()
    assert_near(network.float().state_dict(), expected.state_dict(), tolerance)


def two_tasks(labelled, seed):
    """Eight samples, of which the first few have a label for the second task."""
    x, y = tiny.samples(8, seed)
    return [(x[i], [y[i], 3 - y[i] if i < labelled else torch.tensor(-100)]) for i in range(8)]


@pytest.mark.parametrize("labelled", [(8, 1), (0, 6, 2), (2, 6, 0)])
def test_nested_targets_of_which_a_batch_may_have_none(labelled):
    def compute(network, batch):
        output, (first, second) = network(batch[0]), batch[1]
        return {"first": F.cross_entropy(output, first), "second": F.cross_entropy(output, second)}

    step = [two_tasks(count, seed) for seed, count in enumerate(labelled)]
    assert_split_steps_as_whole(compute, [step, step])


def test_a_mean_over_the_sum_of_lengths():
    def compute(network, batch):
        return network(batch["x"]).square()[torch.arange(9) < batch["lengths"][:, None]].mean()

    torch.manual_seed(0)
    step = [[{"x": torch.randn(9, 6), "lengths": n} for _ in range(4)] for n in (9, 2)]
    assert_split_steps_as_whole(compute, [step])


def test_missing_labels_that_first_appear_in_a_later_batch():
    def compute(network, batch):
        known = ~batch[1].isnan()
        return (network(batch[0])[known] - batch[1][known]).square().mean()

    torch.manual_seed(0)
    full, sparse = ([(torch.randn(6), torch.randn(4)) for _ in range(6)] for _ in range(2))
    for _, y in sparse[1:]:
        y[1:] = torch.nan
    assert_split_steps_as_whole(compute, [[full, full], [full, sparse]])


def test_half_weights_are_read_too():
    def compute(network, batch):
        return F.cross_entropy(network(batch[0]).float().mT, batch[1], ignore_index=0)

    torch.manual_seed(0)
    x, y = torch.randint(1, 5, (2, 8, 8))
    y[4:, 1:] = 0
    samples, network = list(zip(x, y, strict=True)), nn.Embedding(5, 5).bfloat16()
    nn.init.normal_(network.weight, std=0.05)  # Small, so that bf16 holds them to 2e-4.
    assert_split_steps_as_whole(compute, [[samples[:4], samples[4:]]], network, tolerance=1e-3)


def test_a_term_that_is_zero_at_first_is_weighed_rightly_once_it_has_a_value():
    def compute(network, batch):
        output = network(batch["x"])
        late = (batch["share"] * output.square().sum(1)).sum()
        return {"mean": F.cross_entropy(output, batch["y"]), "late": late}

    def step(share):
        pairs = zip(*tiny.samples(12), strict=True)
        samples = [{"x": x, "y": y, "share": torch.tensor(share)} for x, y in pairs]
        return [samples[:8], samples[8:]]

    assert_split_steps_as_whole(compute, [step(0.0), step(0.1)])


def test_a_term_that_appears_later_has_its_count_read():
    def compute(network, batch):
        output, (first, second) = network(batch[0]), batch[1]
        late = {"second": F.cross_entropy(output, second)} if (second >= 0).any() else {}
        return {"first": F.cross_entropy(output, first)} | late

    without, step = ([two_tasks(n, seed) for seed, n in enumerate(own)] for own in ((0, 0), (1, 5)))
    assert_split_steps_as_whole(compute, [without, step, step])


class Momentum(nn.Module):
    """Moves a copy of its encoder in the forward pass, as MoCo does."""

    def __init__(self):
        super().__init__()
        self.query, self.key = mlp(), mlp(seed=1).requires_grad_(False)

    def forward(self, x):
        for query, key in zip(self.query.parameters(), self.key.parameters(), strict=True):
            key.lerp_(query.detach(), 0.1)
        return F.mse_loss(self.query(x), self.key(x))


def test_parameters_that_a_pass_moves_are_put_back():
    def weights(count):
        network, objective = Momentum(), ts.Objective(lambda n, batch: n(batch[0]), count=count)
        optimizer = torch.optim.SGD(network.query.parameters(), 0.1)
        trainer_for(network, optimizer, objective).step(*batches(2))
        return network.state_dict()

    assert_identical(weights("auto"), weights("samples"))


def test_a_loss_that_sums_its_count_over_the_ranks_gives_the_whole_steps_mean():
    for loss, expected in ranks.run(2, phased_runs.with_own_all_reduce):
        assert loss == pytest.approx(expected)


def test_thor_makes_the_same_update_from_a_count_that_the_loss_returns():
    def compute(network, batch):
        loss = F.cross_entropy(network(batch[0]), batch[1], ignore_index=0)
        return ts.Loss(loss, (batch[1] > 0).sum())

    def weights(loss, size):
        network = mlp()
        options = {"loss": loss, "gradient_accumulation_steps": 24 // size}
        trainer = trainer_for(network, ts.THOR(network, 0.1), **options)
        trainer.train(1, DataLoader(tiny.dataset(24), size))
        return network.state_dict()

    assert_near(weights(ts.Objective(compute), 8), weights(nn.CrossEntropyLoss(ignore_index=0), 24))
