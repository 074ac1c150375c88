"""Skips, scales, clips and splits: the cases in which other trainers go silently wrong."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import truestep as ts
from support import tiny
from support.tiny import (
    assert_identical,
    assert_near,
    batches,
    mlp,
    poisoned,
    snapshot,
    trainer_for,
)

FP16 = {"amp_level": "O2", "amp_dtype": "float16"}
OPTIMIZERS = {
    "SGD": lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9),
    "dampened SGD": lambda parameters: torch.optim.SGD(parameters, 0.1, 0.9, dampening=0.5),
    "AdamW": lambda parameters: torch.optim.AdamW(parameters, lr=0.01),
    "RMSprop": lambda parameters: torch.optim.RMSprop(parameters, lr=0.01),
}


def full_trainer(optimizer="AdamW", **options):
    network = mlp(batchnorm=True)
    return trainer_for(
        network,
        OPTIMIZERS[optimizer](network.parameters()),
        ema=ts.EMA(0.9, ramp_updates=3),
        lr_schedule=lambda update: 0.1 / (1 + update),
        **options,
    )


def gradient_applied(network, batch, **options):
    before = nn.utils.parameters_to_vector(network.parameters())
    optimizer = torch.optim.SGD(network.parameters(), lr=1.0)
    result = trainer_for(network, optimizer, **options).step(batch)
    return before - nn.utils.parameters_to_vector(network.parameters()), result


@pytest.mark.parametrize(
    ("options", "factor"),
    [(FP16 | {"loss_scale": 128, "loss_scale_type": "fixed"}, 1e6), ({}, 1e20), ({}, math.inf)],
    ids=["fp16 overflow", "only the running variance overflows", "inf"],
)
def test_a_skipped_step_leaves_everything_as_it_was(options, factor):
    trainer, (first, second, third) = full_trainer(**options), batches(3)
    assert not trainer.step(first).skipped
    before = snapshot(trainer)
    result = trainer.step(second, poisoned(third, factor))
    assert result.skipped
    assert factor != 1e20 or math.isfinite(result.loss + result.grad_norm)
    assert_identical(snapshot(trainer), before)
    assert trainer.step(second).lr == 0.05


@pytest.mark.parametrize("at", [0, 2])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("options", [{}, {"amp_level": "O2", "amp_dtype": "bfloat16"}])
def test_a_run_goes_on_as_if_a_nan_batch_had_never_come(options, optimizer, at):
    clean, hit, data = (
        full_trainer(optimizer, **options),
        full_trainer(optimizer, **options),
        batches(4),
    )
    (expected,) = clean.train(1, data)
    (summary,) = hit.train(1, [*data[:at], poisoned(data[0]), *data[at:]])
    assert_identical(snapshot(hit), snapshot(clean))
    assert (summary["skipped"], summary["step"], summary["loss"]) == (1, 5, expected["loss"])


@pytest.mark.parametrize("per_epoch", [False, True])
def test_a_pytorch_scheduler_waits_on_a_skip(per_epoch):
    network, steps, data = mlp(), tiny.Steps(), batches(3)
    optimizer = torch.optim.SGD(network.parameters(), lr=1.0)
    trainer = trainer_for(
        network,
        optimizer,
        lr_schedule=torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5),
        lr_schedule_interval="epoch" if per_epoch else "update",
    )
    trainer.train(2, [data[0], poisoned(data[1]), data[2]], callbacks=[steps])
    expected = [1, 1, 1, 0.5, 0.5, 0.5] if per_epoch else [1, 0.5, 0.5, 0.25, 0.125, 0.125]
    assert steps.column("lr") == expected


def test_a_run_that_only_skips_stops_at_scale_one_with_the_cause():
    steps = tiny.Steps()
    trainer = full_trainer(**FP16, max_consecutive_skips=3)
    with pytest.raises(
        ts.NonFiniteError, match=r"3 steps in a row.*scale of 1.*(input|data|batch)"
    ):
        trainer.train(100, [poisoned(batches(1)[0])], callbacks=[steps])
    assert steps.column("loss_scale") == [2.0**n for n in range(16, -1, -1)] + [1]


def test_skips_are_logged_and_a_short_run_of_nothing_else_is_reported(caplog):
    with pytest.warns(UserWarning, match="All 2 steps were skipped"):
        full_trainer().train(2, [poisoned(batches(1)[0])])
    assert caplog.messages == ["Step 1 was skipped: it was not finite."]


def test_never_skipping_makes_an_overflow_an_error():
    trainer = full_trainer(drop_overflow_update=False)
    trainer.step(batches(1)[0])
    before = snapshot(trainer)
    with pytest.raises(ts.NonFiniteError, match="Step 2 was not finite"):
        trainer.step(poisoned(batches(1)[0]))
    assert_identical(snapshot(trainer), before)


def test_the_scale_and_the_ema_do_not_change_the_update():
    first, *others = (
        gradient_applied(mlp(), batches(1)[0], loss_scale=scale, ema=ema)[0]
        for scale in (1, 1024)
        for ema in (False, True)
    )
    for other in others:
        assert_identical(other, first)


@pytest.mark.parametrize(("norm", "scale"), [(10, 1024), (1e25, 1)])
def test_clipping_sees_the_unscaled_gradient(norm, scale):
    network = nn.Linear(4, 1, bias=False)
    batch = torch.full((1, 4), norm / 2), torch.zeros(1)
    options = {"loss": lambda output, _: output.mean(), "loss_scale": scale}
    applied, result = gradient_applied(network, batch, clip_grad=True, clip_value=1, **options)
    assert result.grad_norm == pytest.approx(norm)
    assert applied.norm().item() == pytest.approx(1)


class Tokens(nn.Linear):
    def forward(self, x):
        return super().forward(x).mT


WEIGHTS = torch.tensor([1.0, 5.0, 0.0, 0.5])


@pytest.mark.parametrize(
    "loss",
    [
        nn.CrossEntropyLoss(),
        nn.CrossEntropyLoss(weight=WEIGHTS),
        nn.CrossEntropyLoss(reduction="sum"),
        ts.CrossEntropy(0.1),
    ],
)
def test_unequal_token_counts_give_the_update_of_one_batch(loss):
    torch.manual_seed(0)
    x, y = torch.randn(6, 12, 3), torch.randint(4, (6, 12))
    y[2:, 2:] = y[4:] = -100  # 24 valid tokens, then 4, then none
    network = Tokens(3, 4)
    expected = copy.deepcopy(network)
    expected_loss = loss(expected(x), y)
    expected_loss.backward()
    torch.optim.SGD(expected.parameters(), lr=0.1).step()
    result = trainer_for(network, loss=loss).step(*zip(x.split(2), y.split(2), strict=True))
    assert_near(network.state_dict(), expected.state_dict())
    assert result.loss == pytest.approx(expected_loss.item())


def test_a_step_without_targets_is_skipped_and_the_scale_stays():
    trainer, (x, y) = (
        full_trainer(loss_scale_type="dynamic", max_consecutive_skips=2),
        batches(1)[0],
    )
    trainer.step((x, y))
    before = snapshot(trainer)
    assert trainer.step((x, torch.full_like(y, -100))).skipped
    assert_identical(snapshot(trainer), before)
    with pytest.raises(ts.NonFiniteError, match="no valid target"):
        trainer.step((x, torch.full_like(y, -100)))


def test_a_causal_language_model_as_one_batch_and_as_four():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=11, n_embd=8, n_layer=1, n_head=2, n_positions=8)
    config.attn_pdrop = config.embd_pdrop = config.resid_pdrop = 0.0
    torch.manual_seed(0)
    network, ids = transformers.GPT2LMHeadModel(config), torch.randint(11, (4, 8))
    labels = ids.masked_fill(torch.arange(8) >= torch.tensor([[8], [2], [5], [1]]), -100)
    expected = copy.deepcopy(network)
    expected(input_ids=ids, labels=labels).loss.backward()
    torch.optim.SGD(expected.parameters(), lr=0.5).step()

    trainer = ts.create_trainer(
        network, None, torch.optim.SGD(network.parameters(), lr=0.5), device="cpu"
    )
    result = trainer.step(*({"input_ids": ids[[i]], "labels": labels[[i]]} for i in range(4)))
    assert_near(network.state_dict(), expected.state_dict())
    assert result.outputs.logits.shape == (1, 8, 11)


def test_a_short_last_window_averages_over_its_own_batches():
    data, accumulated, expected = batches(6), mlp(), mlp()
    trainer_for(accumulated, gradient_accumulation_steps=4).train(1, data)
    optimizer = torch.optim.SGD(expected.parameters(), lr=0.1, momentum=0.9)
    for window in (data[:4], data[4:]):
        x, y = map(torch.cat, zip(*window, strict=True))
        optimizer.zero_grad()
        F.cross_entropy(expected(x), y).backward()
        optimizer.step()
    assert_near(accumulated.state_dict(), expected.state_dict())


def test_a_network_that_returns_its_own_loss():
    class Own(nn.Linear):
        def forward(self, x, y):
            logits = super().forward(x)
            return F.cross_entropy(logits, y), logits

    network, (first, second) = Own(tiny.FEATURES, tiny.CLASSES), batches(2)
    expected = network(*second)[1].detach()
    trainer = ts.create_trainer(
        network, None, torch.optim.SGD(network.parameters(), lr=0), {"acc"}, device="cpu"
    )
    assert_identical(trainer.step(first, second).outputs, (expected,))
    assert trainer.eval([second])["acc"] == (expected.argmax(1) == second[1]).float().mean()
