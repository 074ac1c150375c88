"""`channels_last="auto"` never changes what a network computes."""

import copy
import logging

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from support.tiny import assert_identical, assert_near, snapshot, trainer_for


def images(count=4):
    torch.manual_seed(1)
    return [(torch.randn(4, 2, 6, 6), torch.randint(3, (4,))) for _ in range(count)]


class Network(nn.Module):
    """`change(network, features)` stands between its convolution and its head."""

    def __init__(self, change):
        super().__init__()
        torch.manual_seed(0)
        self.convolution, self.norm = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4)
        self.head, self.change, self.layouts = nn.Linear(64, 3), change, []

    def forward(self, x):
        features = self.norm(self.convolution(x))
        self.layouts.append("usual" if features.is_contiguous() else "channels-last")
        return self.head(self.change(self, features).flatten(1))


def write_through_flatten(network, h):
    h.flatten(1)[:, :30] = 0
    return h


def write_behind_a_view(network, h):
    rows = h.reshape(len(h), -1)
    h.mul_(2)
    return rows


def write_to_what_is_usually_a_copy(network, h):
    h.permute(0, 2, 3, 1).contiguous().mul_(2)
    return h


def clamp_that_starts_later(network, h):
    limit = 1e6 if network.norm.num_batches_tracked < 2 else 0.1
    h.flatten(1).clamp_(max=limit)
    return h


def write_to_a_weight(network, h):
    network.convolution.weight.data.flatten(1).mul_(0.9)
    return h


def read_by_strides(network, h):
    return h.as_strided((len(h), 64), (64, 1))


def write_in_training(network, h):
    return write_through_flatten(network, h) if network.training else h


def write_in_evaluation(network, h):
    return h if network.training else write_through_flatten(network, h)


def harmless(network, h):
    return h.flatten(1).relu_()


def noisy(network, h):
    return F.dropout(h + torch.randn_like(h), 0.5, network.training)


def view(network, h):
    return h.view(len(h), -1)


def view_of_a_copy(network, h):
    return h.contiguous().view(len(h), -1)


def view_after_pooling(network, h):
    return h * h.mean((2, 3), keepdim=True).view(len(h), -1)[..., None, None]


def write_after_contiguous(network, h):
    h.contiguous().mul_(2)
    return h


def draw_from_own_generator(network, h):
    return h * torch.empty_like(h).uniform_(generator=torch.Generator().manual_seed(0))


CHANGED = [
    write_through_flatten,
    write_behind_a_view,
    write_to_what_is_usually_a_copy,
    clamp_that_starts_later,
    write_to_a_weight,
    read_by_strides,
    write_in_training,
    view,
    write_after_contiguous,
    draw_from_own_generator,
]


@pytest.mark.parametrize(
    "change", [*CHANGED, write_in_evaluation, harmless, view_of_a_copy, view_after_pooling]
)
def test_training_equals_a_plain_loop(change, caplog):
    network, expected = Network(change), Network(change)
    for each in (network, expected):
        nn.init.zeros_(each.head.weight)  # It hides every difference from the first outputs.
    optimizer = torch.optim.SGD(expected.parameters(), lr=0.1, momentum=0.9)
    for x, y in images():
        optimizer.zero_grad()
        F.cross_entropy(expected(x), y).backward()
        optimizer.step()
    passes = []
    network.register_forward_pre_hook(lambda *_: passes.append(None))
    with caplog.at_level(logging.INFO, "truestep"):
        trainer_for(network).train(1, images())
    assert_near(network.state_dict(), expected.state_dict())
    assert network.layouts == ["usual"] + ["usual" if change in CHANGED else "channels-last"] * 3
    assert len(passes) == 4
    assert caplog.text.count("Channels-last is off") == (change in CHANGED)


@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize("change", [write_in_evaluation, read_by_strides, harmless])
def test_evaluation_and_predictions_equal_plain_calls(change, trained):
    trainer, (x, y) = trainer_for(Network(change)), images()[0]
    if trained:
        trainer.train(1, images())
    expected = copy.deepcopy(trainer.network).eval()(x).detach()
    trainer.network.layouts.clear()
    torch.testing.assert_close(trainer.predict(x), expected)
    assert trainer.eval([(x, y)] * 2)["loss"] == pytest.approx(F.cross_entropy(expected, y).item())
    assert trainer.network.layouts == [
        "usual",
        "usual",
        "channels-last" if change is harmless else "usual",
    ]


@pytest.mark.parametrize("options", [{}, {"amp_level": "O2", "amp_dtype": "bfloat16"}])
def test_random_numbers_and_a_nan_batch_are_no_objection(options):
    network, data = Network(noisy), images()
    data[0][0][0, 0] = torch.nan
    trainer_for(network, **options).train(1, data)
    assert network.layouts == ["usual"] * 2 + ["channels-last"] * 2  # The first step is skipped.


def test_the_watched_step_has_the_bits_of_one_in_the_usual_format():
    def run(channels_last):
        trainer = trainer_for(Network(noisy), channels_last=channels_last, ema=True)
        trainer.train(1, images(1))
        return snapshot(trainer)

    assert_identical(run("auto"), run(False))


@pytest.mark.parametrize("change", [write_through_flatten, harmless])
def test_a_resumed_run_keeps_the_decision_and_is_not_checked_again(change):
    first, second, calls = trainer_for(Network(change)), trainer_for(Network(change)), []
    first.step(images()[0])
    second.load_state_dict(first.state_dict())
    second.network.register_forward_hook(lambda *_: calls.append(1))
    second.step(images()[1])
    assert (second.network.layouts, calls) == (
        ["channels-last" if change is harmless else "usual"],
        [1],
    )


@pytest.mark.parametrize("place", [0, 2])
def test_an_error_that_is_not_about_the_format_decides_nothing(place, caplog):
    def checked(network, h):
        assert h.isfinite().all(), "bad pixels"
        return h

    def run(with_bad_batch):
        trainer = trainer_for(Network(checked))
        for number, (x, y) in enumerate(images()):
            if with_bad_batch and number == place:
                with pytest.raises(AssertionError, match="bad pixels"):
                    trainer.step((x / 0, y))
            trainer.step((x, y))
        assert trainer.network.layouts[-1] == "channels-last"
        return snapshot(trainer)

    caplog.set_level("INFO", "truestep")
    assert_identical(run(True), run(False))
    assert "Channels-last" not in caplog.text


def test_an_assertion_about_the_format_turns_it_off_and_says_so(caplog):
    def checked(network, h):
        assert h.is_contiguous()
        return h

    caplog.set_level("INFO", "truestep")
    trainer_for(network := Network(checked)).train(1, images())
    assert network.layouts == ["usual"] * 4
    assert caplog.text.count("raised AssertionError") == 1


def test_memory_that_runs_out_during_the_check_leaves_the_format_on():
    class FailsOnMeta(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if args and getattr(args[0], "is_meta", False):
                raise torch.OutOfMemoryError
            return operation(*args, **kwargs or {})

    trainer, batches = trainer_for(Network(harmless), split_on_oom=False), images()
    with pytest.raises(torch.OutOfMemoryError), FailsOnMeta():
        trainer.step(batches[0])
    trainer.train(1, batches)
    assert trainer.network.layouts[-1] == "channels-last"
