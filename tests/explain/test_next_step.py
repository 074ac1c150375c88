"""`explain_next_step`, against gradients that were taken by hand."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, default_collate

import truestep as ts
from support.tiny import assert_identical, dataset, mlp, samples, snapshot, trainer_for


def spoilt(factor, count=8, index=5):
    x, y = samples(count)
    x[index] *= factor
    return TensorDataset(x, y)


def by_hand(network, x, y):
    """The loss, and the squared norm of each layer's gradient."""
    network.zero_grad()
    loss = F.cross_entropy(network(x), y)
    loss.backward()
    layers = (network[0], network[4])
    return loss.item(), [sum(p.grad.square().sum().item() for p in m.parameters()) for m in layers]


@pytest.mark.parametrize("is_indexed", [True, False])
def test_losses_norms_and_layers_are_those_of_plain_backward_passes(is_indexed):
    network, data = mlp(), dataset(8)
    reversing = DataLoader(data, 4, collate_fn=lambda items: default_collate(items[::-1]))
    trainer = trainer_for(copy.deepcopy(network), gradient_accumulation_steps=2)
    found = trainer.explain_next_step(reversing if is_indexed else list(DataLoader(data, 4)))

    assert sorted(sample.position for sample in found.samples) == list(range(8))
    for sample in found.samples:
        loss, squares = by_hand(network, *data[[sample.position]])
        assert (sample.loss, sample.grad_norm) == pytest.approx((loss, sum(squares) ** 0.5), 1e-5)
        assert sample.index == (sample.position if is_indexed else None)
    shares = [sample.share for sample in found.samples]
    assert shares == sorted(shares, reverse=True)
    assert sum(shares) == pytest.approx(1)
    _, (first, last) = by_hand(network, *data.tensors)
    expected = {"0 (Linear)": first / (first + last), "4 (Linear)": last / (first + last)}
    assert found.layers == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize("options", [{}, {"amp_level": "O2", "amp_dtype": "bfloat16", "ema": True}])
def test_it_changes_nothing(options):
    def trained(explains):
        trainer = trainer_for(mlp(batchnorm=True, dropout=0.3), **options)
        data = DataLoader(dataset(24), 8, shuffle=True)
        for step in range(1, 5):
            if explains:
                found = trainer.explain_next_step(data)
                assert sorted(s.index for s in found.samples) == sorted(
                    trainer.samples_of(step, data)
                )
            trainer.train(None, data, max_steps=step)
        return snapshot(trainer)

    assert_identical(trained(explains=True), trained(explains=False))


@pytest.mark.parametrize("factor", [1e3, 1e30, torch.nan, torch.inf])
def test_batchnorm_does_not_spread_the_blame(factor):
    found = trainer_for(mlp(batchnorm=True)).explain_next_step(DataLoader(spoilt(factor), 8))
    assert [sample.index for sample in found.samples if sample.fault] == [5]
    assert found.samples[0].index == 5


class Applies(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    ("function", "place", "fault"),
    [
        (lambda x: x.abs().log(), "the output of 1 (Applies)", "its loss is not finite"),
        (lambda x: x.abs().sqrt(), "the gradient of 0 (Linear)", "its gradient is not finite"),
    ],
)
def test_a_layer_that_fails_on_one_finite_sample_is_named(function, place, fault):
    network = nn.Sequential(nn.Linear(6, 6, bias=False), Applies(function), nn.Linear(6, 4))
    found = trainer_for(network).explain_next_step(DataLoader(spoilt(0), 8))
    assert (found.not_finite, found.samples[0].index, found.samples[0].fault) == (place, 5, fault)


def test_a_sample_weighs_as_many_targets_as_it_has():
    targets = torch.tensor([[0, -100, -100], [0, 0, 0], [-100, -100, -100]])
    data = DataLoader(TensorDataset(torch.ones(3, 2, 3), targets), 3)
    found = trainer_for(nn.Conv1d(2, 4, 1)).explain_next_step(data)
    assert [(s.index, s.fault) for s in found.samples] == [(1, None), (0, None), (2, None)]
    assert [s.share for s in found.samples] == pytest.approx([0.75, 0.25, 0])


def test_a_pair_that_does_not_match_is_found_under_a_contrastive_loss():
    left = torch.eye(8)
    right = left.clone()
    right[5] = -left[5]

    def contrast(network, left, right):
        return F.cross_entropy(4 * left @ right.T, torch.arange(len(left)))

    network = nn.Linear(8, 8, bias=False)
    nn.init.eye_(network.weight)
    loss = ts.WholeStep(lambda network, batch: tuple(map(network, batch)), contrast)
    trainer = trainer_for(network, loss=loss, gradient_accumulation_steps=2)
    first, second, *_ = trainer.explain_next_step(DataLoader(TensorDataset(left, right), 4)).samples
    assert first.index == 5
    assert first.share > 3 * second.share


def test_a_network_that_refuses_one_sample_still_has_its_nan_named(caplog):
    network = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4, track_running_stats=False))
    found = trainer_for(network).explain_next_step(DataLoader(spoilt(torch.nan), 8))
    assert (found.samples[0].index, found.samples[0].loss) == (5, None)
    assert "Not every sample can be run on its own" in caplog.text
