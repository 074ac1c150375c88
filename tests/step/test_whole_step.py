"""A loss over all the samples of a step."""

import copy
import itertools

import pytest
import torch
from torch import nn

import truestep as ts
from support import phased_runs, ranks, tiny
from support.real_jobs import TwoTowers, encode_pair, info_nce, sgd
from support.tiny import assert_identical, assert_near


def pairs(*sizes):
    torch.manual_seed(1)
    return [(torch.randn(size, 3), torch.randn(size, 5)) for size in sizes]


def noisy_towers():
    def between():
        normed = nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6))
        return nn.Sequential(nn.BatchNorm1d(6), nn.Dropout(0.5), normed)

    torch.manual_seed(0)
    return TwoTowers(between)


def test_dropout_and_buffers_are_those_of_one_pass_for_each_batch():
    """Beside an objective that holds all the batches' graphs at once, under the same seeds."""

    def at_once(network, batches):
        rows = zip(*(encode_pair(network, batch) for batch in batches), strict=True)
        return info_nce(network, *map(torch.cat, rows))

    network, expected, batches = noisy_towers(), noisy_towers(), pairs(4, 3, 5)
    trainer = tiny.trainer_for(network, loss=ts.WholeStep(encode_pair, info_nce))
    reference = tiny.trainer_for(expected, loss=ts.Objective(at_once, count=len))
    for _ in range(2):
        assert trainer.step(*batches).loss == pytest.approx(reference.step(batches).loss)
    assert_near(network.state_dict(), expected.state_dict())
    assert network.left[1][0].num_batches_tracked == 6


@pytest.mark.parametrize(
    ("batches", "with_graph"), [(1, [True]), (3, [False, False, True, True, True])]
)
def test_only_the_earlier_batches_are_encoded_twice(batches, with_graph):
    def encode(network, batch):
        ts.log("rows", len(batch[0]))
        return encode_pair(network, batch)

    def loss(network, left, right):
        ts.log("all rows", len(left))
        return {"there": info_nce(network, left, right), "back": info_nce(network, right, left)}

    passes, sizes = [], range(2, 2 + batches)
    network = TwoTowers()
    network.left.register_forward_hook(lambda *_: passes.append(torch.is_grad_enabled()))
    result = tiny.trainer_for(network, loss=ts.WholeStep(encode, loss)).step(*pairs(*sizes))
    terms = result.terms
    assert passes == with_graph
    assert terms["there"] + terms["back"] == pytest.approx(result.loss)
    assert (terms["rows"], terms["all rows"]) == (
        sum(n * n for n in sizes) / sum(sizes),
        sum(sizes),
    )


def test_ranks_with_unequal_numbers_of_rows_or_none():
    strategies = ["data_parallel", ts.Sharded(block_parameters=20), ts.LocalSGD(1)]
    (expected,) = phased_runs.contrastive_steps([("auto", 1)])
    settings = [(strategy, accumulation) for strategy in strategies for accumulation in (1, 2)]
    for outcomes in ranks.run(2, phased_runs.contrastive_steps, settings):
        assert_near(outcomes, [expected] * len(settings))


@pytest.mark.parametrize(
    ("encode", "message"),
    [
        (lambda n, b: torch.cat(encode_pair(n, b)), "a row for each sample, but gave 8 rows.*of 4"),
        (lambda n, b: n.left(b[0]).sum(), r"a row for each sample, got shape \(\)"),
        (lambda n, b: {"left": n.left(b[0])}, "got a dict"),
        (lambda n, b: n.left(b[0])[:, : len(b[0])], r"same shapes.*\(3,\).*\(4,\)"),
    ],
)
def test_rows_that_are_not_one_a_sample_are_refused(encode, message):
    network = noisy_towers()
    before = copy.deepcopy(network.state_dict())
    trainer = ts.create_trainer(network, ts.WholeStep(encode, lambda _, r: r.sum()), sgd(network))
    with pytest.raises(ts.InputError, match=message):
        trainer.step(*pairs(4, 3))
    assert_identical(network.state_dict(), before)


def test_an_encoding_that_cannot_be_repeated_is_warned_of():
    calls = itertools.count()

    def encode(network, batch):
        return encode_pair(network, [x + next(calls) for x in batch])

    with pytest.warns(UserWarning, match="gave other rows when a batch was run again"):
        tiny.trainer_for(TwoTowers(), loss=ts.WholeStep(encode, info_nce)).step(*pairs(4, 3))
