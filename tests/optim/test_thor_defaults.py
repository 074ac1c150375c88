"""THOR's default update."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import truestep as ts
from truestep.optim.thor.rules import RelativeRule


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def step(layer, optimizer, x, scale=1.0):
    optimizer.zero_grad()
    (scale * F.cross_entropy(layer(x), x[:, :3].argmax(1))).backward()
    optimizer.step()


def test_four_steps_equal_the_documented_update():
    layer, lr, momentum, decay = nn.Linear(5, 3), 0.05, 0.8, 0.1
    values = [p.detach().double() for p in layer.parameters()]
    optimizer = ts.THOR(layer, lr, momentum, weight_decay=decay, refresh_steps=1, invert_above=0)
    left, right, squares, velocities = 0, 0, [], [0, 0]
    for n in range(4):
        x = torch.randn(16, 5) + 1
        step(layer, optimizer, x)

        x = x.double()
        delta = F.linear(x, *values).softmax(1) - F.one_hot(x[:, :3].argmax(1), 3)
        kept = n / (n + 8)
        left = kept * left + (1 - kept) * delta.T @ delta / 16
        right = kept * right + (1 - kept) * x.T @ x / 16
        direction = (left + left.trace() / 3 * torch.eye(3)).inverse() @ delta.T @ x
        direction @= (right + 0.15 * (right.trace() - right.norm()) / 5 * torch.eye(5)).inverse()
        squares.append(delta.mean(0) ** 2)
        directions = (
            direction * values[0].norm() / direction.norm(),
            0.05 * delta.mean(0) / torch.stack(squares).mean(0).sqrt(),
        )
        for i, own in enumerate(directions):
            own += decay * values[i]
            velocities[i] = momentum * velocities[i] + own
            values[i] = values[i] - lr * (own + momentum * velocities[i])
    actual = [p.detach().double() for p in layer.parameters()]
    torch.testing.assert_close(actual, values, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("scale", [1e-4, 1, 1e4])
@pytest.mark.parametrize(("row", "counted"), [(0, 0.01), (0.5, 0.5), (30, 2)])
def test_the_rate_is_the_share_by_which_a_weight_moves_at_any_scale_of_the_loss(
    scale, row, counted
):
    layer = nn.Linear(5, 3)
    before = layer.weight.detach().copy_(row * F.normalize(torch.randn(3, 5))).clone()
    step(layer, ts.THOR(layer, 0.1, 0), torch.randn(16, 5), scale)
    assert (layer.weight - before).norm().item() == pytest.approx(0.1 * counted * 3**0.5, rel=1e-2)


def test_the_few_rows_that_a_batch_uses_of_a_large_table_move_a_bounded_way():
    table = nn.Embedding.from_pretrained(F.normalize(torch.randn(50_000, 4)), False, sparse=True)
    before, optimizer = table.weight.detach().clone(), ts.THOR(table, 0.01, 0)
    table(torch.arange(5)).square().mean().backward()
    optimizer.step()
    assert (table.weight - before).norm(dim=1).max().item() == pytest.approx(0.08, rel=1e-3)


def test_a_layer_whose_inputs_are_zero_stays_and_learns_once_they_are_not():
    layer = nn.Linear(5, 3, bias=False)
    before, optimizer = layer.weight.clone(), ts.THOR(layer, 0.1, refresh_steps=1)
    for _ in range(2):
        step(layer, optimizer, torch.zeros(4, 5))
    assert torch.equal(layer.weight, before)
    step(layer, optimizer, torch.randn(4, 5))
    assert (layer.weight - before).norm().item() == pytest.approx(0.19 * before.norm().item())


def test_a_device_gets_the_lengths_that_the_host_gets():
    rows = [torch.rand(5), torch.eye(200)[0], torch.zeros(3), torch.rand(4)]
    norms, rule = torch.tensor([1.0, 0.0, 2.0, 99.0]).unbind(), RelativeRule()
    on_device = list(map(float, rule._ratios_on_device(norms, rows)))
    assert on_device == pytest.approx(rule._ratios_on_host(norms, rows), rel=1e-5)


def block_sizes(optimizer):
    (factors,) = optimizer.state_dict()["curvatures"].values()
    return factors["left"].shape[-1], factors["right"].shape[-1]


@pytest.mark.parametrize(
    ("inputs", "batch", "options", "size"),
    [
        (256, 512, {}, 32),
        (196, 16, {}, 28),
        (256, 513, {}, 128),
        (128, 16, {}, 128),
        (256, 16, {"block_size": 128}, 128),
        (256, 16, {"kl_clip": None}, 128),
    ],
)
def test_wide_factors_of_few_positions_get_narrow_blocks(inputs, batch, options, size):
    layer, x = nn.Linear(inputs, 40), torch.randn(batch, inputs)
    optimizer = ts.THOR(layer, 0.01, **options)
    step(layer, optimizer, x)
    assert block_sizes(optimizer) == (40, size)
    right = optimizer.state_dict()["curvatures"]["weight"]["right"][0, -1]
    torch.testing.assert_close(right, x[:, -size:].T @ x[:, -size:] / batch)


def test_a_head_keeps_wide_blocks_behind_a_convolution_with_many_positions():
    network = nn.Sequential(nn.Conv2d(8, 4, 3), nn.Flatten(), nn.Linear(256, 3))
    optimizer = ts.THOR(network, 0.01)
    network(torch.randn(64, 8, 10, 10)).square().mean().backward()
    optimizer.step()
    assert optimizer.state_dict()["curvatures"]["2.weight"]["right"].shape[-1] == 128


@pytest.mark.parametrize(("saved_with", "size"), [(128, 128), ("auto", 32)])
def test_saved_factors_keep_their_blocks_whatever_the_batch(saved_with, size):
    whole = nn.Linear(256, 3)
    optimizer = ts.THOR(whole, 0.01, refresh_steps=1, block_size=saved_with)
    step(whole, optimizer, torch.randn(16, 256))
    resumed = copy.deepcopy(whole)
    other = ts.THOR(resumed, 0.01, refresh_steps=1)
    other.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    for x in torch.randn(16, 256), torch.randn(600, 256):
        step(whole, optimizer, x)
        step(resumed, other, x)
    assert block_sizes(other) == (3, size)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_half_precision_weights_resume_to_the_bit():
    whole, batches = nn.Linear(5, 3).half(), torch.randn(4, 16, 5).half()
    optimizer = ts.THOR(whole, 0.1)
    for x in batches[:2]:
        step(whole, optimizer, x, 1e-3)  # The squares of these gradients are zero in fp16.
    resumed = copy.deepcopy(whole)
    other = ts.THOR(resumed, 0.1)
    other.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    for x in batches[2:]:
        step(whole, optimizer, x, 1e-3)
        step(resumed, other, x, 1e-3)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("late", [False, True], ids=["before the writes", "in a hook after them"])
def test_a_step_that_raises_after_a_refresh_leaves_the_old_factors(late, monkeypatch):
    layer, x = nn.Linear(5, 3), torch.randn(16, 5)
    optimizer = ts.THOR(layer, 0.1, refresh_steps=1)
    trainer = ts.create_trainer(layer, nn.CrossEntropyLoss(), optimizer, device="cpu")
    trainer.step((x, x[:, :3].argmax(1)))

    def state():
        return layer.state_dict(), *map(optimizer.state_dict().get, ("state", "curvatures"))

    before = copy.deepcopy(state())
    if late:
        optimizer.register_step_post_hook(lambda *arguments: 1 / 0)
    else:
        monkeypatch.setattr(ts.THOR, "_apply_momentum", lambda *arguments: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        trainer.step((3 * x, x[:, :3].argmin(1)))
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
