"""THOR under the trainer's promises."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import truestep as ts
from support import ranks
from support.thor_runs import cnn, factors, images, thor, train, train_on_ranks


def run(steps, network=None, **options):
    network = cnn() if network is None else network
    optimizer = thor(network)
    trainer = ts.create_trainer(network, nn.CrossEntropyLoss(), optimizer, device="cpu", **options)
    for window in steps:
        trainer.step(*window)
    return {"weights": network.state_dict(), "factors": factors(optimizer)}


def cut(batch, *sizes):
    return list(zip(*(part.split(sizes) for part in batch), strict=True))


def assert_same(actual, expected, rtol=1e-3, atol=1e-5):
    """By default up to fp32 rounding, which inversion magnifies a hundredfold."""
    assert expected["factors"]
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol)


BATCHES = [images(16, seed) for seed in range(5)]
STEPS = [[batch] for batch in BATCHES]


@pytest.mark.parametrize(
    ("steps", "options"),
    [
        (STEPS, {"channels_last": False}),
        (STEPS, {"channels_last": True, "loss_scale": 1000}),
        (
            [cut(batch, 9, 5, 2) for batch in BATCHES],
            {"gradient_accumulation_steps": 3, "loss_scale_type": "dynamic"},
        ),
    ],
    ids=["plain", "scaled, channels last", "split"],
)
def test_equals_a_plain_loop(steps, options):
    network = cnn()
    optimizer = thor(network)
    for x, y in BATCHES:
        optimizer.zero_grad()
        F.cross_entropy(network(x), y).backward()
        optimizer.step()
    expected = {"weights": network.state_dict(), "factors": factors(optimizer)}
    assert_same(run(steps, **options), expected)


def language_model():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Embedding(9, 6), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 9))
    network.register_forward_hook(lambda module, args, logits: logits.mT)
    return network


@pytest.mark.parametrize("tied", [False, True])
def test_padding_and_unequal_token_counts_change_nothing(tied):
    tokens = torch.randint(9, (3, 8), generator=torch.Generator().manual_seed(0))
    labels = tokens.roll(1, 1)
    labels[1:, 3:] = -100
    whole, split = language_model(), language_model()
    for network in (whole, split) if tied else ():
        network[3].weight = network[0].weight
    unpadded = [(tokens[:1], labels[:1]), (tokens[1:, :3], labels[1:, :3])]
    assert_same(
        run([unpadded] * 3, split, gradient_accumulation_steps=2),
        run([[(tokens, labels)]] * 3, whole),
    )


def test_with_a_loss_per_token_each_token_is_an_example():
    tokens, labels = torch.randint(9, (2, 4, 5), generator=torch.Generator().manual_seed(0))
    rows = nn.Sequential(*language_model())
    assert_same(
        run([[(tokens, labels)]], language_model()),
        run([[(tokens.flatten(), labels.flatten())]], rows),
    )


@pytest.mark.parametrize("place", [0, 2, 3])
def test_a_skipped_step_leaves_nothing(place):
    x, y = images(16, 9)
    window = [(x[:8] * 5, y[:8]), (x[8:] * torch.nan, y[8:])]
    steps = [*STEPS[:place], window, *STEPS[place:]]
    options = {"gradient_accumulation_steps": 2}
    assert_same(run(steps, **options), run(STEPS, **options), rtol=0, atol=0)


@pytest.mark.parametrize("level", ["O1", "O2", "O3"])
def test_half_precision_leaves_the_factors_in_fp32(level):
    x, y = BATCHES[0]
    # These inputs are exact in fp16, but sums of their squares are far past its range.
    steps = [[((x * 64).round(), y)]]
    network = cnn()
    network[0].weight.detach().div_(64)
    options = {"amp_dtype": "float16", "loss_scale": 64, "loss_scale_type": "fixed"}
    half = run(steps, copy.deepcopy(network), amp_level=level, **options)["factors"]
    full = run(steps, network)["factors"]
    torch.testing.assert_close(half["0.weight"]["right"], full["0.weight"]["right"])
    for name in full:
        for side in ("left", "right"):
            error = (half[name][side] - full[name][side]).norm() / full[name][side].norm()
            assert error < 0.02, (name, side)


def test_a_network_in_half_precision_is_preconditioned_too():
    x, y = BATCHES[0]
    start = cnn().half().float()
    half = run([[(x.half(), y)]], copy.deepcopy(start).half())["weights"]
    full = run([[(x.half().float(), y)]], copy.deepcopy(start))["weights"]
    for name, before in start.state_dict().items():
        assert (half[name] - full[name]).norm() < 0.05 * (full[name] - before).norm(), name


def test_a_compiled_network_is_watched_at_every_refresh():
    network = cnn()
    network.compile(backend="eager")
    assert_same(run(STEPS, network), run(STEPS))


def test_resume_is_exact(tmp_path):
    def train_until(folder, max_steps):
        network = cnn()
        optimizer = thor(network, damping=ts.schedules.thor_damping(0.03, 1))
        trainer = ts.create_trainer(network, nn.CrossEntropyLoss(), optimizer, device="cpu")
        data = DataLoader(TensorDataset(*images(40, 0)), 8, shuffle=True)
        trainer.train(2, data, callbacks=[ts.Checkpoint(tmp_path / folder)], max_steps=max_steps)
        return {"weights": network.state_dict(), "factors": factors(optimizer)}

    train_until("stopped", 3)
    assert_same(train_until("stopped", None), train_until("whole", None), rtol=0, atol=0)


def test_learns_faster_than_momentum_where_inputs_are_correlated():
    torch.manual_seed(0)
    signal = torch.randn(256, 8)
    data = [(signal * 0.1 + torch.randn(256, 1) * 3, signal[:, :4].argmax(1))]

    def final_loss(build, lr):
        torch.manual_seed(0)
        network = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))
        trainer = ts.create_trainer(network, nn.CrossEntropyLoss(), build(network, lr))
        return trainer.train(40, data)[-1]["loss"]

    def momentum(network, lr):
        return torch.optim.SGD(network.parameters(), lr, momentum=0.9)

    best = min(final_loss(momentum, lr) for lr in (0.03, 0.1, 0.3, 1.0))
    assert final_loss(ts.THOR, 0.1) < best / 2


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    return ranks.run(2, train_on_ranks, tmp_path_factory.mktemp("sharded"))


@pytest.mark.parametrize("strategy", ["data parallel", "sharded"])
def test_two_ranks_equal_one_and_each_other(two_ranks, strategy):
    first, second = (rank[strategy] for rank in two_ranks)
    assert_same(first, second, rtol=0, atol=0)
    assert_same(first, train(8))


def test_a_sharded_run_resumes_exactly(two_ranks):
    assert_same(two_ranks[1]["resumed"], two_ranks[1]["sharded"], rtol=0, atol=0)


def test_under_local_sgd_each_rank_has_the_factors_of_its_own_half(two_ranks):
    first, second = (rank["local"]["factors"]["5.weight"]["left"] for rank in two_ranks)
    assert not torch.allclose(first, second)
    whole = train(8, max_steps=1)["factors"]["5.weight"]["left"]
    torch.testing.assert_close((first + second) / 2, whole)


def test_mindspores_adams_work_on_shards_too(two_ranks):
    expected = [train(8, kind=kind) for kind in ("MindSporeAdam", "AdamWeightDecay")]
    torch.testing.assert_close(two_ranks[0]["adams"], expected, rtol=1e-3, atol=1e-5)
