"""Options and rules whose loss would leave every result plausible."""

import copy
import dataclasses
import inspect
import random
import re
import signal
import time
from collections import OrderedDict, namedtuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import truestep as ts
from support import tiny
from support.tiny import assert_identical, batches, mlp, snapshot, trainer_for
from truestep._support.tree import map_tensors, tensors_in


@pytest.mark.parametrize("compiled", [False, True])
def test_compile_runs_the_network_as_a_graph(compiled, monkeypatch):
    runs, compile_ = [], torch.compile

    def backend(graph, inputs):
        return lambda *args: runs.append(1) or graph(*args)

    monkeypatch.setattr(torch, "compile", lambda function: compile_(function, backend=backend))
    torch.compiler.reset()
    trainer_for(mlp(), compile=compiled).train(1, batches(3))
    assert len(runs) == 3 * compiled


@pytest.mark.parametrize("deterministic", [False, True])
def test_deterministic_forbids_other_kernels_in_every_pass(deterministic):
    network, seen = mlp(), []
    network.register_forward_hook(
        lambda *_: seen.append(torch.are_deterministic_algorithms_enabled())
    )
    trainer = trainer_for(network, deterministic=deterministic)
    trainer.train(1, batches(1), eval_data=batches(1))
    trainer.step(*batches(1))
    trainer.predict(batches(1)[0][0])
    assert seen == [deterministic] * 4


class DropsThenViews(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.convolution, self.head = nn.Conv2d(2, 3, 1), nn.Linear(12, 4)

    def forward(self, x):
        gain = torch.rand(()) + np.random.rand() + random.random()
        return self.head(self.convolution(x * gain).view(len(x), -1))


def test_passes_that_start_over_draw_the_same_numbers():
    def run(channels_last):
        trainer = trainer_for(DropsThenViews(), channels_last=channels_last)
        trainer.step((torch.randn(4, 2, 2, 2), torch.arange(4)))
        return snapshot(trainer)

    assert_identical(run(True), run(False))


@pytest.mark.parametrize("channels_last", [False, True])
def test_channels_last_decides_the_layout_of_images(channels_last):
    network, formats = nn.Sequential(nn.Conv2d(2, 4, 2), nn.Flatten()), []
    network.register_forward_pre_hook(lambda _, x: formats.append(x[0].is_contiguous()))
    trainer = trainer_for(network, channels_last=channels_last)
    trainer.step((torch.randn(4, 2, 2, 2), torch.arange(4)))
    assert formats == [not channels_last]


def test_giving_up_channels_last_is_saved():
    first, second = trainer_for(DropsThenViews()), trainer_for(DropsThenViews())
    batch, formats = (torch.randn(4, 2, 2, 2), torch.arange(4)), []
    first.step(batch)
    second.load_state_dict(first.state_dict())
    second.network.register_forward_pre_hook(lambda _, x: formats.append(x[0].is_contiguous()))
    second.step(batch)
    assert formats == [True]


@pytest.mark.parametrize("hook", ["on_eval_end", "on_epoch_end"])
def test_a_hook_draws_by_its_place_and_not_by_what_ran_before(hook):
    def draws(dropout):
        drawn = []
        callback = tiny.Calls(hook, lambda *_: drawn.append(torch.rand(()).item()))
        evaluated = batches(1) if hook == "on_eval_end" else None
        trainer_for(mlp(dropout=dropout)).train(
            2, batches(2), eval_data=evaluated, callbacks=[callback]
        )
        return drawn

    assert draws(0.5) == draws(0.0)
    assert len(set(draws(0.0))) == 2


def test_the_seed_and_the_step_decide_dropout():
    def masks(seed):
        network, seen = mlp(dropout=0.5), []
        network[3].register_forward_hook(lambda _, x, y: seen.append(str((y == 0).tolist())))
        trainer_for(network, seed=seed).train(2, batches(1))
        return seen

    assert masks(0) == masks(0) == masks(np.int64(0))
    assert len({*masks(0), *masks(1)}) == 4


def test_changing_the_settings_changes_nothing():
    data = DataLoader(tiny.dataset(32), 4, shuffle=True)
    plain, edited = (trainer_for(mlp(dropout=0.3)) for _ in range(2))
    edited.settings.update(seed=5, gradient_accumulation_steps=4, max_consecutive_skips=0)
    for trainer in (plain, edited):
        trainer.train(1, data)
    assert_identical(snapshot(edited), snapshot(plain))
    assert edited.state_dict()["settings"] == plain.settings


def test_resume_compares_the_values_of_options(caplog):
    def build(initial=8.0):
        scale = ts.DynamicLossScale(initial, growth_interval=2)
        return trainer_for(mlp(), loss_scale=scale, clip_grad=[ts.ClipNorm(np.float32(1))])

    first, same, other = build(), build(), build(4.0)
    first.train(1, batches(4))
    state = copy.deepcopy(first.state_dict())
    assert state["settings"]["clip_grad"] == [{"class": "ClipNorm", "arguments": {"limit": 1}}]
    state["settings"]["loss_scale"]["arguments"] = {"initial": 8, "growth_interval": 2}
    same.load_state_dict(state)
    assert not caplog.text
    assert same.step(*batches(1)).loss_scale == 32
    other.load_state_dict(state)
    assert "loss_scale was" in caplog.text
    assert other.step(*batches(1)).loss_scale == 4


def test_resume_reports_a_schedule_that_now_gives_another_rate(caplog):
    first, same, other = (
        trainer_for(mlp(), lr_schedule=lambda update, rate=rate: rate) for rate in (0.1, 0.1, 0.2)
    )
    first.train(1, batches(2))
    same.load_state_dict(first.state_dict())
    assert not caplog.text
    other.load_state_dict(first.state_dict())
    assert "the lr that lr_schedule gives here" in caplog.text


def test_overflows_before_a_resume_count_towards_backing_off():
    scale, bad = ts.DynamicLossScale(8, backoff_after=2), tiny.poisoned(batches(1)[0])
    first, second = (trainer_for(mlp(), loss_scale=scale) for _ in range(2))
    first.step(bad)
    second.load_state_dict(first.state_dict())
    assert [second.step(bad).loss_scale for _ in range(2)] == [8, 4]


@pytest.mark.parametrize(("min_delta", "epochs"), [(0, 4), (1, 3)])
def test_early_stopping_ignores_gains_under_min_delta(min_delta, epochs):
    trainer, stopping = trainer_for(mlp()), ts.EarlyStopping(patience=2, min_delta=min_delta)
    assert len(trainer.train(4, batches(1), eval_data=batches(1), callbacks=[stopping])) == epochs


def test_without_background_a_checkpoint_is_whole_before_the_next_step(tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: time.sleep(0.02))
    found, saving = [], ts.Checkpoint(tmp_path, every_steps=1, background=False)
    look = tiny.Steps(2, lambda _: found.append((tmp_path / "step-00000001").exists()))
    trainer_for(mlp()).train(1, batches(2), callbacks=[look, saving])
    assert found == [True]


def test_signals_are_caught_only_when_a_callback_asks():
    class Polite(ts.Callback):
        def on_train_setup(self, trainer):
            trainer.catch_signals()

        def on_interrupt(self, trainer):
            interrupted.append(trainer.global_step)

    before, during, interrupted = signal.getsignal(signal.SIGUSR1), [], []
    watch = tiny.Calls("on_step_end", lambda *_: during.append(signal.getsignal(signal.SIGUSR1)))
    trainer_for(mlp()).train(1, batches(1), callbacks=[watch])
    assert during == [before]

    send = tiny.Steps(2, lambda _: signal.raise_signal(signal.SIGUSR1))
    with pytest.raises(SystemExit) as ended:
        trainer_for(mlp()).train(1, batches(4), callbacks=[Polite(), send])
    assert (ended.value.code, interrupted) == (128 + signal.SIGUSR1, [2])
    assert signal.getsignal(signal.SIGUSR1) == before


def test_our_callbacks_need_only_what_the_trainer_shows_to_anyone(tmp_path):
    class PublicOnly:
        def __init__(self, trainer):
            vars(self)["trainer"] = trainer

        def __getattr__(self, name):
            assert not name.startswith("_"), name
            return getattr(self.trainer, name)

    def guarded(callback):
        for hook in (name for name in dir(ts.Callback) if name.startswith("on_")):
            method = getattr(callback, hook)
            setattr(callback, hook, lambda t, *args, call=method: call(PublicOnly(t), *args))
        return callback

    for epochs in (1, 2):
        saving = ts.Checkpoint(tmp_path, every_minutes=1e-9, best="acc")
        callbacks = map(guarded, [ts.EarlyStopping("acc"), ts.ProgressBar(), saving])
        trainer = trainer_for(mlp(), metrics={"acc"})
        trainer.train(epochs, batches(2), eval_data=batches(1), callbacks=list(callbacks))
    assert [summary["step"] for summary in trainer.history] == [2, 4]
    assert (tmp_path / "step-00000003").exists()


@dataclasses.dataclass(frozen=True)
class Pair:
    x: torch.Tensor
    name: str


def test_the_walker_keeps_each_container_as_it_is():
    from transformers import BatchEncoding

    one, named = torch.ones(()), namedtuple("named", "x rest")
    untouched = ["text", 1]
    value = named(Pair(one, "a"), [BatchEncoding({"ids": one}), OrderedDict(x=one), untouched])
    mapped = map_tensors(lambda tensor: tensor + 1, value)
    assert type(mapped) is named and mapped.x == Pair(one + 1, "a")
    assert list(map(type, mapped.rest)) == [BatchEncoding, OrderedDict, list]
    assert mapped.rest[2] is untouched
    assert (tensors_in(mapped), tensors_in(value)) == ([2, 2, 2], [1, 1, 1])


def test_the_docstring_of_create_trainer_describes_each_argument():
    arguments = inspect.getdoc(ts.create_trainer).split("Args:")[1].split("Returns:")[0]
    described = re.findall(r"^    (\w+):", arguments, re.MULTILINE)
    assert described == list(inspect.signature(ts.create_trainer).parameters)
