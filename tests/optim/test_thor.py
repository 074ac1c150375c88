"""THOR in a plain loop, against its formula worked out one example at a time in float64."""

import copy
import gc
import math
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from truestep.errors import InputError
from truestep.optim.thor.factors import invert, with_shape
from truestep.optim.thor.optimizer import THOR

DAMPING = 0.01
BARE = {"lr": 1.0, "momentum": 0.0, "damping": DAMPING, "kl_clip": None}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def solve(left, gradient, right, positions=1):
    shift = math.sqrt(DAMPING / positions)
    left, right = (torch.linalg.inv(f + shift * torch.eye(len(f))) for f in (left, right))
    return left @ gradient @ right / positions


def second_moment(rows, block=None):
    rows = rows.detach().double()
    pieces = rows.split(block or rows.shape[1], dim=1)
    return torch.block_diag(*(piece.T @ piece / len(rows) for piece in pieces))


def first_move(network, loss, **options):
    """How far the first step moves each parameter downhill."""
    before = copy.deepcopy(dict(network.named_parameters()))
    optimizer = THOR(network, **BARE | options)
    loss().backward()
    optimizer.step()
    return {name: (before[name] - p).detach().double() for name, p in network.named_parameters()}


def assert_close(actual, expected):
    # Factors and inverses are fp32, and condition numbers here reach a few hundred.
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


def mlp(inplace=False):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 7), nn.LeakyReLU(0.1, inplace), nn.Linear(7, 3))


def train(network, optimizer, seeds):
    for seed in seeds:
        x = torch.randn(16, 5, generator=torch.Generator().manual_seed(seed))
        optimizer.zero_grad()
        F.cross_entropy(network(x), x[:, :3].argmax(1)).backward()
        optimizer.step()


def curvature(optimizer, name="0.weight"):
    return optimizer.state_dict()["curvatures"][name]


@pytest.mark.parametrize(("block_size", "blocks"), [(128, (None, None)), (3, (3, 3)), (5, (5, 4))])
def test_dense_layer(block_size, blocks):
    layer, x, y = nn.Linear(7, 5), torch.randn(12, 7), torch.randint(5, (12,))
    delta = (layer(x).softmax(1) - F.one_hot(y, 5)).detach().double()
    left, right = second_moment(delta, blocks[0]), second_moment(x, blocks[1])

    move = first_move(layer, lambda: F.cross_entropy(layer(x), y), block_size=block_size)
    assert_close(move["weight"], solve(left, delta.T @ x.double() / 12, right))
    assert_close(move["bias"], delta.mean(0))


class PadsInForward(nn.Conv2d):
    def forward(self, x):
        return super().forward(F.pad(x, (0, 1, 0, 1)))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("build", "size"),
    [
        (lambda: nn.Conv2d(4, 6, 3, padding=1), (5, 6)),
        (lambda: nn.Conv2d(4, 6, (3, 2), stride=2, padding=(2, 0), dilation=(2, 1)), (8, 7)),
        (lambda: nn.Conv2d(4, 6, 3, padding=1, groups=2, padding_mode="reflect"), (5, 5)),
        (
            lambda: nn.Conv2d(4, 4, 3, stride=2, padding=1, groups=4, padding_mode="circular"),
            (6, 6),
        ),
        (lambda: nn.Conv2d(4, 6, 2, padding="same"), (4, 4)),
        (lambda: PadsInForward(4, 6, 3, stride=2), (6, 6)),
        (lambda: nn.Conv1d(4, 6, 3, stride=3), (11,)),
        (lambda: nn.Conv3d(4, 2, 2, padding=1), (2, 3, 2)),
    ],
)
@pytest.mark.parametrize(
    ("batch", "elements"), [(3, 2500), (7, 10**6)], ids=["pieces", "batch last"]
)
def test_convolution(build, size, batch, elements, monkeypatch):
    monkeypatch.setattr("truestep.optim.thor.layers._PATCH_ELEMENTS", elements)
    layer, x = build(), torch.randn(batch, 4, *size)
    if len(size) == 2:
        x = x.contiguous(memory_format=torch.channels_last)
    delta = torch.randn(layer(x).shape)
    positions, outputs = delta[0, 0].numel(), layer.out_channels // layer.groups

    # A patch is the derivative of one output by its filter, so autograd can do the unfolding.
    jacobian = torch.func.jacrev(lambda w: torch.func.functional_call(layer, {"weight": w}, x))(
        layer.weight
    )
    expected = []
    for first in range(0, layer.out_channels, outputs):
        patches = jacobian[:, first].reshape(batch * positions, layer.out_channels, -1)[:, first]
        rows = delta[:, first : first + outputs].movedim(1, -1).reshape(-1, outputs).double()
        gradient = rows.T @ patches.detach().double() / batch
        expected.append(solve(second_moment(rows), gradient, second_moment(patches), positions))

    move = first_move(layer, lambda: (layer(x) * delta).sum() / batch)
    assert_close(move["weight"].flatten(1), torch.cat(expected))


@pytest.mark.parametrize("sparse", [False, True])
def test_embedding(sparse):
    layer = nn.Embedding(6, 4, sparse=sparse)
    tokens, delta = torch.tensor([0, 2, 2, 5, 2]), torch.randn(5, 4)
    one_hot = F.one_hot(tokens, 6).double()
    expected = solve(one_hot.mean(0).diag(), one_hot.T @ delta.double() / 5, second_moment(delta))
    assert_close(first_move(layer, lambda: (layer(tokens) * delta).sum() / 5)["weight"], expected)


def test_modules_that_share_a_weight_pool_their_positions():
    pair = nn.ModuleList([nn.Linear(4, 3), nn.Linear(4, 3)])
    pair[1].weight = pair[0].weight
    x, delta = torch.randn(3, 8, 4), torch.randn(3, 8, 3)
    before, optimizer = pair[0].weight.detach().clone(), THOR(pair, **BARE)
    with optimizer.observe_batch(1 / 8):
        outputs = torch.stack([pair[0](x[0]), pair[0](input=x[1]), pair[1](x[2])])
        ((outputs * delta).sum() / 8).backward()
    optimizer.end_step(True, items=8)
    optimizer.step()

    x, delta = x.flatten(0, 1).double(), delta.flatten(0, 1).double()
    expected = solve(second_moment(delta), delta.T @ x / 8, second_moment(x), positions=3)
    assert_close((before - pair[0].weight).double(), expected)


def test_kl_clip_then_weight_decay_then_momentum():
    layer, x, delta = nn.Linear(4, 3, bias=False), torch.randn(8, 4), torch.randn(8, 3)
    gradient = (delta.T @ x).double() / 8
    direction = solve(second_moment(delta), gradient, second_moment(x))
    shortening = math.sqrt(1e-4 / (0.5**2 * (direction * gradient).sum()))
    assert shortening < 0.1

    weight, velocity = layer.weight.detach().double(), 0
    optimizer = THOR(layer, 0.5, 0.8, weight_decay=0.1, damping=DAMPING, kl_clip=1e-4)
    for _ in range(3):
        optimizer.zero_grad()
        (layer(x) * delta).sum(1).mean().backward()
        optimizer.step()
        velocity = 0.8 * velocity + shortening * direction + 0.1 * weight
        weight = weight - 0.5 * velocity
    assert_close(layer.weight.double(), weight)


def watch_input_factor(scales, **options):
    """The state after each step of a 1 x 1 layer whose inputs are `scales`, and whose δ is 1."""
    layer = nn.Linear(1, 1)
    optimizer = THOR(layer, 0.0, **options)
    for scale in scales:
        layer(torch.full((2, 1), scale)).mean().backward()
        optimizer.step()
        state = curvature(optimizer, "weight")
        yield state["right"].item(), state["right_inverse"].item()


def test_refresh_period_running_average_and_damping_schedule():
    options = {
        "refresh_steps": 2,
        "factor_decay": 0.75,
        "damping": lambda update: (update + 1) ** 2,
    }
    states = torch.tensor(list(watch_input_factor([1.0, 9.0, 3.0, 9.0], **options)))
    assert_close(states, torch.tensor([[1, 1 / 2], [1, 1 / 2], [3, 1 / 6], [3, 1 / 6]]))


def test_trace_rule_keeps_refreshes_and_freezes():
    squares = [3.0, 3.2, 3.6, 3.61, 9.0]  # with λ = 1 the trace moves by 5%, 15% and 0.2%
    states = watch_input_factor(
        map(math.sqrt, squares),
        refresh_steps=1,
        factor_decay=0.0,
        damping=1.0,
        invert_above=0.1,
        freeze_below=0.01,
    )
    expected = [[3, 1 / 4], [3.2, 1 / 4], [3.6, 1 / 4.6], [3.61, 1 / 4.6], [3.61, 1 / 4.6]]
    assert_close(torch.tensor(list(states)), torch.tensor(expected))


def test_a_factor_that_overflows_is_dropped():
    first, second = watch_input_factor([1.0, 1e25], refresh_steps=1)
    assert second == first


def test_only_the_block_that_will_not_invert_gets_more_damping():
    singular = torch.full((4, 4), 1e12)
    assert torch.linalg.cholesky_ex(singular + 0.1 * torch.eye(4)).info != 0
    inverse = invert(torch.stack([singular, torch.eye(4)])[None], 0.1)[0]
    assert torch.linalg.eigvalsh(inverse[0].double()).max() < 1e-4
    assert (inverse[0].diagonal() > 0).all()
    torch.testing.assert_close(inverse[1], torch.eye(4) / 1.1)


def test_a_factor_is_cut_into_blocks_that_cross_its_own():
    factor = torch.randn(2, 2, 5, 5)
    for group, cut in zip(factor, with_shape(factor, (2, 3, 4, 4)), strict=True):
        whole = F.pad(torch.block_diag(*group), (0, 2, 0, 2))
        assert torch.equal(torch.block_diag(*cut), whole * torch.block_diag(*torch.ones(3, 4, 4)))


@pytest.mark.parametrize("way", ["in place", "checkpoint", "reentrant checkpoint", "penalty"])
def test_the_way_the_passes_run_changes_nothing(way):
    x, plain, other = torch.randn(4, 6, 5, requires_grad=True), mlp(), mlp(way == "in place")

    def loss():
        if "checkpoint" in way:
            return checkpoint(other, x, use_reentrant="reentrant" in way).square().mean()
        output = other(x)
        if way == "penalty":
            torch.autograd.grad(output.sum(), x, create_graph=True)
        return output.square().mean()

    expected = first_move(plain, lambda: plain(x).square().mean())
    torch.testing.assert_close(first_move(other, loss), expected, rtol=0, atol=0)


def test_factors_are_summed_in_fp32_under_autocast():
    layer, x = nn.Linear(3, 2), torch.randn(64, 3) * 300
    optimizer = THOR(layer, 0.1)
    with torch.autocast("cpu", torch.float16):
        layer(x).float().mean().backward()
        optimizer.step()
    right = curvature(optimizer, "weight")["right"][0, 0]
    torch.testing.assert_close(right.double(), second_moment(x), rtol=1e-5, atol=0.1)


def test_parameters_without_factors_get_momentum_and_frozen_ones_stay():
    network = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)
    network.linear1.requires_grad_(False)
    network.self_attn.out_proj.requires_grad_(False)
    nn.utils.parametrizations.weight_norm(network.linear2)
    nn.utils.parametrizations.weight_norm(network.self_attn, "in_proj_weight")
    x = torch.randn(3, 5, 4)
    move = first_move(network, lambda: (network(x) * x).mean())
    for name, p in network.named_parameters():
        assert_close(move[name].float(), p.grad if p.requires_grad else torch.zeros_like(p))


def test_params_chooses_what_is_trained():
    network = mlp()
    optimizer = THOR(network, 0.1, params=[{"params": network[2].parameters(), "lr": 0.2}])
    train(network, optimizer, range(2))
    assert list(optimizer.state_dict()["curvatures"]) == ["2.weight"]
    assert torch.equal(network[0].weight, mlp()[0].weight)


def test_state_dict_resumes_between_refreshes_to_the_bit():
    whole, resumed = mlp(), mlp()
    optimizer, other = THOR(whole, 0.1, refresh_steps=3), THOR(resumed, 0.1, refresh_steps=3)
    train(whole, optimizer, range(4))
    resumed.load_state_dict(whole.state_dict())
    other.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    train(whole, optimizer, range(4, 9))
    train(resumed, other, range(4, 9))
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)

    with pytest.raises(InputError, match="block_size"):
        THOR(mlp(), 0.1, block_size=2).load_state_dict(optimizer.state_dict())


def test_copies_of_the_network_are_not_watched_and_hooks_go_with_the_optimizer():
    network = mlp()
    optimizer = THOR(network, 0.1)
    for twin in (copy.deepcopy(network), pickle.loads(pickle.dumps(network))):
        twin(torch.randn(4, 5)).sum().backward()
    optimizer.step()
    assert not optimizer.state_dict()["curvatures"]
    del optimizer
    gc.collect()
    assert not network[0]._forward_hooks


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"network": mlp().parameters()}, r"THOR\(network, lr\)"),
        ({"lr": -1}, "lr .* -1"),
        ({"damping": 0}, "damping .* above 0"),
        ({"damping": lambda update: math.nan}, "damping .* nan"),
        ({"factor_decay": 1}, "factor_decay .* below 1"),
        ({"refresh_steps": 0}, "refresh_steps .* got 0"),
        ({"momentum": 1}, "momentum .* below 1"),
        ({"freeze_below": 0.5}, "must not exceed"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(InputError, match=message):
        THOR(**{"network": mlp(), "lr": 0.1} | options)
