"""Networks and optimizers that work in a plain loop work on the tuned path, with its result."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import truestep as ts
from support import tiny
from support.tiny import assert_identical, assert_near, batches, mlp, poisoned, trainer_for


def images(count):
    torch.manual_seed(1)
    return [(torch.randn(4, 1, 6, 6), torch.randint(3, (4,))) for _ in range(count)]


class Convolutional(nn.Module):
    """Flattens with `.view` from its `views_from`-th batch on."""

    def __init__(self, views_from=None):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(1, 4, 3, bias=False), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 3)
        )
        self.head, self.views_from, self.layouts = nn.Linear(16, 3), views_from, []

    def forward(self, x):
        x = self.body(x)
        views = self.views_from is not None and self.body[1].num_batches_tracked > self.views_from
        self.layouts.append("contiguous" if x.is_contiguous() else "channels-last")
        return self.head(x.view(len(x), -1) if views else x.flatten(1))


class Late(nn.Module):
    """Its second layer is first used, and its third unfrozen, after some steps."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(tiny.FEATURES, tiny.CLASSES) for _ in range(4))
        self.layers[2].requires_grad_(False)
        self.layers[3].weight = self.layers[0].weight
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return sum(layer(x) for i, layer in enumerate(self.layers) if i != 1 or self.calls > 2)


def plain_loop(network, optimizers, data):
    for x, y in data:
        network.zero_grad()
        F.cross_entropy(network(x), y).backward()
        for optimizer in optimizers:
            optimizer.step()


def sgd(network):
    return torch.optim.SGD(network.parameters(), lr=0.1, momentum=0.9)


def adamw(network):
    return torch.optim.AdamW(network.parameters(), lr=0.01, eps=1e-3)


@pytest.mark.parametrize("views_from", [None, 0, 2])
def test_channels_last_is_used_until_it_would_break_the_network(views_from):
    network = Convolutional(views_from)
    expected = copy.deepcopy(network)
    plain_loop(expected, [sgd(expected)], images(4))
    trainer_for(network).train(1, images(4))
    assert_near(network.state_dict(), expected.state_dict())
    assert network.layouts[:2] == [
        "contiguous",
        "contiguous" if views_from == 0 else "channels-last",
    ]
    assert network.layouts[-1] == ("channels-last" if views_from is None else "contiguous")
    assert all(tensor.is_contiguous() for tensor in network.state_dict().values())


def test_weights_are_channels_last_only_between_steps(tmp_path):
    class Layouts(ts.Callback):
        def on_step_end(self, trainer, result):
            contiguous.append(trainer.network.body[2].weight.is_contiguous())

        on_epoch_end = on_eval_end = on_step_end

    def run(folder, until=None):
        torch.manual_seed(0)
        network = Convolutional()
        alias, trainer = (
            network.state_dict(),
            trainer_for(network, adamw(network), ema=True, clip_grad=True, clip_value=0.1),
        )
        callbacks = [Layouts(), ts.Checkpoint(tmp_path / folder)]
        trainer.train(2, images(3), eval_data=images(1), max_steps=until, callbacks=callbacks)
        assert_identical(alias, network.state_dict())
        assert trainer.optimizers[0].state[network.body[2].weight]["exp_avg"].is_contiguous()
        return tiny.snapshot(trainer)

    contiguous = []
    whole = run("whole")
    assert contiguous == [True, False, False, True, True, False, False, False, True, True]
    run("broken", until=2)
    assert_identical(run("broken"), whole)


def test_outputs_reach_the_user_in_the_usual_layout():
    batch = torch.randn(2, 3, 4, 4), torch.zeros(2, 4, 4).long()
    metrics = {"peak": lambda output, _: output.view(2, -1).amax(1)}
    trainer = trainer_for(nn.Conv2d(3, 5, 1), metrics=metrics)
    assert trainer.step(batch).outputs.is_contiguous()
    peak = trainer.predict(batch[0]).view(2, -1).amax(1).mean()
    assert trainer.eval([batch])["peak"] == pytest.approx(peak.item())


@pytest.mark.parametrize("make", [sgd, adamw])
def test_weights_that_are_made_channels_last_beside_their_state(make):
    network = Convolutional()
    expected = copy.deepcopy(network)
    plain_loop(expected, [make(expected)], images(4))
    trainer = trainer_for(network, make(network), ema=ts.EMA(0.0))
    for place, batch in enumerate(images(4)):
        if place == 2:
            network.to(memory_format=torch.channels_last)
        trainer.step(batch)
    assert_near(network.state_dict(), expected.state_dict())
    assert_near(trainer.ema_state_dict(), dict(expected.state_dict()))


@pytest.mark.parametrize("make", [sgd, adamw])
def test_late_gradients_unfrozen_layers_and_tied_weights(make):
    network, data = Late(), batches(5)
    expected = copy.deepcopy(network)
    optimizer, trainer = make(expected), trainer_for(network, make(network), ema=ts.EMA(0.5, 0))
    average = copy.deepcopy(expected.state_dict())
    for place, batch in enumerate(data):
        if place == 3:
            assert "layers.2.weight" not in trainer.state_dict()["ema"]
            network.requires_grad_(True)
            expected.requires_grad_(True)
        trainer.step(batch)
        plain_loop(expected, [optimizer], [batch])
        average = {key: (average[key] + value) / 2 for key, value in expected.state_dict().items()}
    assert_near(network.state_dict(), expected.state_dict())
    assert_near(trainer.ema_state_dict(), average)


def test_several_optimizers_keep_their_ratios():
    def optimizers(network, factor):
        matrices = [p for p in network.parameters() if p.ndim == 2]
        vectors = [p for p in network.parameters() if p.ndim < 2]
        return [
            torch.optim.Muon(matrices, lr=0.02 * factor),
            torch.optim.AdamW(vectors, lr=0.002 * factor),
        ]

    network, expected = mlp(), mlp()
    plain_loop(expected, optimizers(expected, 0.5), batches(3))
    trainer_for(network, optimizers(network, 1), lr_schedule=[0.01]).train(1, batches(3))
    assert_near(network.state_dict(), expected.state_dict())


def test_sparse_gradients():
    torch.manual_seed(0)
    network, data = (
        nn.Embedding(9, 3, sparse=True),
        [(torch.tensor([1, 1, 4]), torch.tensor([0, 2, 1]))] * 3,
    )
    expected = copy.deepcopy(network)
    plain_loop(expected, [torch.optim.SparseAdam(expected.parameters(), eps=0.1)], data)
    optimizer = torch.optim.SparseAdam(network.parameters(), eps=0.1)
    trainer_for(network, optimizer, loss_scale=64, clip_grad=True).train(1, data)
    assert_near(network.state_dict(), expected.state_dict())


def test_float64_keeps_its_precision():
    network, expected = mlp().double(), mlp().double()
    data = [(x.double(), y) for x, y in batches(3, size=6)]
    plain_loop(expected, [adamw(expected)], data)
    trainer = trainer_for(network, adamw(network), gradient_accumulation_steps=2, loss_scale=3)
    trainer.train(1, [(x[part], y[part]) for x, y in data for part in (slice(1), slice(1, 6))])
    assert_near(network.state_dict(), expected.state_dict(), 1e-12)


def test_a_half_network_is_trained_through_fp32_masters():
    network = nn.Linear(1, 1, bias=False).bfloat16()
    optimizer = torch.optim.SGD(network.parameters(), lr=1e-3)
    trainer = trainer_for(network, optimizer, loss=lambda output, _: output.sum())
    nn.init.ones_(network.weight)
    trainer.train(250, [(torch.ones(1, 1).bfloat16(), torch.zeros(1))])  # Each is below a rounding.
    assert_identical(network.state_dict()["weight"], torch.tensor([[0.75]]).bfloat16())
    nn.init.constant_(network.weight, 8.0)
    trainer.step((torch.ones(1, 1).bfloat16(), torch.zeros(1)))
    assert network.weight.item() == 8


def test_optimizer_hooks_still_run():
    network, calls = mlp(), []
    optimizer = sgd(network)
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    trainer_for(network, optimizer).train(1, batches(3))
    assert len(calls) == 3


def test_masks_of_infinity_and_buffers_that_are_reassigned():
    class Masked(nn.Linear):
        def forward(self, x):
            self.level = 0.5 * self.level + x.mean()
            self.peak.data = self.peak.maximum(x.max())
            self.grown.resize_(3).zero_()
            return super().forward(x) + self.mask

    network, (first, second) = Masked(tiny.FEATURES, 5), batches(2)
    network.register_buffer("mask", torch.tensor([0, 0, 0, 0, -torch.inf]))
    network.register_buffer("level", torch.zeros(()))
    network.register_buffer("peak", torch.zeros(()))
    network.register_buffer("grown", torch.zeros(1))
    trainer = trainer_for(network, ema=ts.EMA(0.5, 0))
    assert [trainer.step(b).skipped for b in (first, poisoned(second))] == [False, True]
    assert (network.level, network.peak) == (first[0].mean(), first[0].max())
    assert trainer.ema_state_dict()["grown"].shape == (3,)
    assert trainer.ema_state_dict()["level"] == first[0].mean() / 2
    assert trainer.ema_state_dict()["mask"][-1] == -torch.inf


def test_a_loss_with_parameters_is_trained_and_saved():
    class Tempered(nn.Module):
        def __init__(self):
            super().__init__()
            self.temperature = nn.Parameter(torch.ones(()))

        def forward(self, output, target):
            return F.cross_entropy(output * self.temperature, target)

    def build():
        network, loss = mlp(), Tempered()
        optimizer = torch.optim.SGD([*network.parameters(), *loss.parameters()], lr=0.1)
        return trainer_for(network, optimizer, loss), loss

    (trained, moved), (fresh, restored) = build(), build()
    trained.train(1, batches(2))
    fresh.load_state_dict(trained.state_dict())
    assert restored.temperature == moved.temperature != 1


@pytest.mark.parametrize("level", ["O0", "O2"])
def test_a_compiled_network_skips_and_resumes(level, tmp_path, monkeypatch):
    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda network: compile_(network, backend="aot_eager"))
    data = [*batches(2), poisoned(batches(1)[0]), *batches(2, seed=1)]
    options = {"amp_level": level, "loss_scale": 64, "ema": True}
    eager = trainer_for(mlp(batchnorm=True), **options)
    eager.train(1, data)
    for until in (2, None):
        compiled = trainer_for(mlp(batchnorm=True), compile=True, **options)
        history = compiled.train(1, data, max_steps=until, callbacks=[ts.Checkpoint(tmp_path)])
    assert history[0]["skipped"] == 1
    assert_near(tiny.snapshot(compiled), tiny.snapshot(eager), 1e-5 if level == "O0" else 1e-3)
