"""A step that raises, wherever it does, is undone or completed whole."""

import contextlib
import copy
import itertools
import json
import signal
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR
from torch.utils._python_dispatch import TorchDispatchMode

import truestep as ts
from support.tiny import (
    CLASSES,
    FEATURES,
    Calls,
    Steps,
    assert_identical,
    batches,
    mlp,
    poisoned,
    snapshot,
    trainer_for,
)
from truestep.optim import backup

DATA = batches(3)


def fused():
    network = mlp(batchnorm=True, dropout=0.2)
    groups = [{"params": network[:2].parameters()}, {"params": network[4].parameters()}]
    options = {"loss_scale": ts.DynamicLossScale(4, growth_interval=2), "skip_spikes": 10}
    schedule = [0.1, 0.05, 0.02]
    optimizer = torch.optim.AdamW(groups)
    return trainer_for(network, optimizer, ema=True, lr_schedule=schedule, **options)


def on_the_host():
    network = mlp(batchnorm=True)
    optimizer = torch.optim.RMSprop(network.parameters(), momentum=0.5)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    return trainer_for(network, optimizer, lr_schedule=schedule)


def in_half():
    return trainer_for(mlp(batchnorm=True).bfloat16(), ema=True, amp_level="O3", amp_dtype="bf16")


def with_muon():
    network = mlp()
    muon = torch.optim.Muon([p for p in network.parameters() if p.ndim == 2], ns_steps=1)
    return trainer_for(network, [torch.optim.AdamW([network[0].bias, network[4].bias]), muon])


def two_phases():
    network = mlp(batchnorm=True)
    phases = {
        name: ts.Phase(nn.CrossEntropyLoss(), torch.optim.Adam(part.parameters()))
        for name, part in (("body", network[:2]), ("head", network[4]))
    }
    return ts.create_trainer(network, phases, None, lr_schedule=[0.1, 0.05, 0.02], device="cpu")


def outcome(trainer):
    state = trainer.state_dict()
    history = [(summary["step"], summary["loss"]) for summary in trainer.history]
    optimizers = [each.state_dict()["state"] for each in trainer.optimizers]
    rates = [group["lr"] for each in trainer.optimizers for group in each.param_groups]
    more = [state.get(key) for key in ("network", "ema", "spikes", "loss_scale")]
    return copy.deepcopy([history, optimizers, rates, more])


class Failing(TorchDispatchMode):
    """Has the operation with that number raise."""

    def __init__(self, number):
        super().__init__()
        self.left = number

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.left -= 1
        if self.left == 0:
            raise RuntimeError("injected")
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("build", [fused, on_the_host, in_half, with_muon, two_phases])
def test_any_operation_of_a_step_may_fail(build):
    unbroken = build()
    unbroken.train(1, DATA)
    trainer, steps_done = build(), set()
    trainer.train(1, DATA, max_steps=1)
    start = copy.deepcopy(trainer.state_dict())
    trainer.load_state_dict(start)
    with Failing(-1) as counted:
        trainer.train(1, DATA, max_steps=2)
    last = -1 - counted.left
    for number in (*range(1, last - 20, 11), *range(last - 20, last + 1)):  # The writes come last.
        trainer.load_state_dict(start)
        with pytest.raises(RuntimeError, match="injected"), Failing(number):
            trainer.train(1, DATA, max_steps=2)
        steps_done.add(trainer.global_step)
        if number % 2:
            trainer.load_state_dict(copy.deepcopy(trainer.state_dict()))
        trainer.train(1, DATA)
        assert_identical(outcome(trainer), outcome(unbroken))
    # On a CPU no kernel follows an optimizer that decides on the host.
    assert steps_done == ({1} if build is on_the_host else {1, 2})


def with_a_watched_layout(dtype=torch.float32):
    """Its first step shows whether channels-last is harmless."""
    torch.manual_seed(0)
    layers = nn.Unflatten(1, (1, 2, -1)), nn.Conv2d(1, 16, 1), nn.BatchNorm2d(16), nn.Flatten()
    network = nn.Sequential(*layers, nn.Linear(16 * FEATURES, CLASSES)).to(dtype)
    return trainer_for(network, amp_level="O2", amp_dtype="float16", loss_scale=8)


def with_half_weights():
    return with_a_watched_layout(torch.float16)


def with_a_trial():
    def loss(scores, labels):
        return nn.functional.cross_entropy(scores, labels, ignore_index=0)

    return trainer_for(mlp(), loss=loss, gradient_accumulation_steps=2, ema=True)


@pytest.mark.parametrize(
    ("build", "stride"),
    [(with_a_watched_layout, 2), (with_half_weights, 7), (with_a_trial, 23)],
)
def test_any_operation_of_a_first_step_or_an_evaluation_may_fail(build, stride):
    def train(trainer):
        trainer.train(1, DATA[:2], eval_data=DATA[:1])

    unbroken = build()
    with Failing(-1) as counted:
        train(unbroken)
    last = -1 - counted.left
    for number in (*range(1, last - 10, stride), *range(last - 10, last + 1)):
        trainer = build()
        with contextlib.suppress(RuntimeError), Failing(number):
            train(trainer)
        train(trainer)
        assert_identical(outcome(trainer), outcome(unbroken))


def interrupting_at(number, package="truestep"):
    """A trace function that sends this process Ctrl-C at that line of the package's code."""
    lines = itertools.count(1)

    def trace(frame, event, argument):
        if package not in frame.f_globals.get("__name__", ""):
            return None
        if event == "line" and next(lines) == number:
            signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)
        return trace

    return trace


@pytest.mark.parametrize("build", [fused, on_the_host])
def test_ctrl_c_at_any_line_leaves_a_run_that_goes_on_the_same(build):
    unbroken, expected = build(), Steps()
    unbroken.train(2, DATA[:2], eval_data=DATA[:1], callbacks=[expected])
    trainer, steps_done = build(), set()
    trainer.train(1, DATA[:2], max_steps=1)
    start, handler = copy.deepcopy(trainer.state_dict()), signal.getsignal(signal.SIGINT)
    for number in itertools.count(1, 149):
        trainer.load_state_dict(start)
        steps = Steps()
        try:
            sys.settrace(interrupting_at(number))
            trainer.train(1, DATA[:2], eval_data=DATA[:1], callbacks=[steps])
            break
        except KeyboardInterrupt:
            steps_done.add(trainer.global_step)
        finally:
            sys.settrace(None)
        assert signal.getsignal(signal.SIGINT) is handler and torch.is_grad_enabled()
        trainer.train(2, DATA[:2], eval_data=DATA[:1], callbacks=[steps])
        assert_identical(outcome(trainer), outcome(unbroken))
        assert steps.rows == expected.rows[1:]
    assert steps_done == {1, 2}


def test_a_second_ctrl_c_in_a_callback_leaves_a_whole_log_and_a_free_folder(tmp_path):
    def train(trainer, folder, *more):
        log, saving = ts.JsonLinesLog(folder / "log"), ts.Checkpoint(folder, background=False)
        trainer.train(1, DATA[:2], callbacks=[log, saving, *more])

    def press_twice(number):
        def press(*_):
            signal.raise_signal(signal.SIGINT)
            sys.settrace(interrupting_at(number, "truestep.callbacks"))

        return Calls("on_step_end", press)

    for number in itertools.count(1, 2):
        trainer, folder = trainer_for(mlp()), tmp_path / str(number)
        with pytest.raises((KeyboardInterrupt, SystemExit)) as ended:
            train(trainer, folder, press_twice(number))
        sys.settrace(None)
        train(trainer, folder)
        rows = map(json.loads, (folder / "log").read_text().splitlines())
        assert [row["step"] for row in rows if row["event"] == "step"] == [1, 2]
        if ended.type is SystemExit:
            break
    assert number > 50


def test_ctrl_c_is_raised_at_once_in_a_pass_and_after_the_step_in_its_update():
    def interrupt(*_):
        signal.raise_signal(signal.SIGINT)

    trainer, reference = on_the_host(), on_the_host()
    before = snapshot(trainer)
    with trainer.network[4].register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        trainer.step(DATA[0])
    assert_identical(snapshot(trainer), before)
    with trainer.optimizers[0].register_step_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        trainer.step(DATA[0])
    reference.step(DATA[0])
    assert trainer.global_step == 1
    assert_identical(snapshot(trainer), snapshot(reference))


def test_a_second_ctrl_c_waits_until_a_context_manager_has_been_entered(tmp_path):
    entered = []

    @contextlib.contextmanager
    def pressing_twice():
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        entered.append(True)
        yield

    def loss(scores, labels):
        with pressing_twice():
            return nn.functional.cross_entropy(scores, labels)

    trainer = trainer_for(mlp(), loss=loss)
    with pytest.raises(KeyboardInterrupt):
        trainer.train(1, DATA, callbacks=[ts.Checkpoint(tmp_path)])
    assert entered == [True]


def test_two_ctrl_cs_in_an_update_wait_for_it():
    def interrupt_twice(*_):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)

    trainer, reference = on_the_host(), on_the_host()
    hook = trainer.optimizers[0].register_step_post_hook(interrupt_twice)
    with hook, pytest.raises(KeyboardInterrupt):
        trainer.train(1, DATA)
    reference.train(1, DATA, max_steps=1)
    assert_identical(snapshot(trainer), snapshot(reference))


def test_another_ctrl_c_ends_a_hook_that_hangs():
    reached = []

    def hook(*_):
        signal.raise_signal(signal.SIGINT)
        reached.append(1)
        signal.raise_signal(signal.SIGINT)
        reached.append(2)

    with pytest.raises(KeyboardInterrupt):
        trainer_for(mlp()).train(1, DATA, callbacks=[Calls("on_step_end", hook)])
    assert reached == [1]


class HalfWay(torch.optim.SGD):
    """Raises once it has moved one weight, in a way that leaves the weight's version as it is."""

    def step(self):
        first = self.param_groups[0]["params"][0]
        first.data.add_(1)
        self.state[first]["calls"] = self.param_groups[0]["calls"] = 1
        raise ValueError("half-way")


def test_an_optimizer_that_raises_half_way_is_undone():
    network = mlp(batchnorm=True)
    trainer = trainer_for(network, HalfWay(network.parameters()))
    before = snapshot(trainer)
    with pytest.raises(ValueError, match="half-way"):
        trainer.step(DATA[0])
    assert_identical(snapshot(trainer), before)
    assert "calls" not in trainer.optimizers[0].param_groups[0]


def test_an_update_too_large_to_undo_is_never_saved_or_built_on(monkeypatch):
    monkeypatch.setattr(backup, "MOST_BYTES", 0)
    network = mlp()
    trainer = trainer_for(network, HalfWay(network.parameters()))
    before = copy.deepcopy(trainer.state_dict())
    with pytest.raises(ValueError, match="neither undone nor completed"):
        trainer.step(DATA[0])
    with pytest.raises(ts.CheckpointError, match="cut short by ValueError"):
        trainer.state_dict()
    with pytest.raises(RuntimeError, match="can't go on"):
        trainer.step(DATA[0])
    trainer.load_state_dict(before)
    assert_identical(trainer.state_dict()["network"], before["network"])


@pytest.mark.parametrize("interval", ["update", "epoch"])
def test_a_scheduler_that_raises_makes_its_move_later(interval, tmp_path):
    def run(fails_at):
        def factor(position):
            return 1 / (position != fails_at) / (1 + position)

        network = mlp()
        optimizer = torch.optim.SGD(network.parameters(), 0.1)
        schedule = LambdaLR(optimizer, factor)
        return trainer_for(network, optimizer, lr_schedule=schedule, lr_schedule_interval=interval)

    unbroken, broken, resumed = run(None), run(2), run(None)
    unbroken.train(4, DATA[:1])
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            broken.train(4, DATA[:1])
        assert broken.global_step == 2
    resumed.load_state_dict(broken.state_dict())
    resumed.train(4, DATA[:1])
    assert_identical(outcome(resumed), outcome(unbroken))


class Remembers(nn.Module):
    """Changes its buffer with `change(self, x)`, and raises at a NaN if it is told to."""

    def __init__(self, first, change, raises):
        super().__init__()
        self.body, self._change, self._raises = mlp(), change, raises
        self.register_buffer("memory", first)

    def forward(self, x):
        self._change(self, x)
        if self._raises and x.isnan().any():
            raise ValueError("NaN")
        return self.body(x)


LARGE = (20_000, FEATURES)
BUFFERS = {
    "set for the first time": (lambda: None, lambda m, x: setattr(m, "memory", x.mean(0))),
    "grown": (
        lambda: torch.zeros(1, FEATURES),
        lambda m, x: setattr(m, "memory", torch.cat([m.memory, x])),
    ),
    "resized in place": (
        lambda: torch.ones(1, FEATURES),
        lambda m, x: m.memory.resize_(len(m.memory) + 1, FEATURES).copy_(x[0]),
    ),
    "large": (lambda: torch.zeros(LARGE), lambda m, x: m.memory[:8].add_(x)),
    "large, through .data": (lambda: torch.zeros(LARGE), lambda m, x: m.memory.data[:8].add_(x)),
    "large, NumPy's, through .data": (
        lambda: torch.from_numpy(np.zeros(LARGE, np.float32)),
        lambda m, x: m.memory.data[:8].add_(x),
    ),
}


@pytest.mark.parametrize("raises", [True, False], ids=["raised", "skipped"])
@pytest.mark.parametrize("kind", BUFFERS)
def test_a_buffer_of_any_kind_is_put_back(kind, raises):
    first, change = BUFFERS[kind]
    trainer, reference = (trainer_for(Remembers(first(), change, raises), ema=True) for _ in "ab")
    for batch in DATA:
        if raises:
            with pytest.raises(ValueError, match="NaN"):
                trainer.step(poisoned(batch))
        else:
            assert trainer.step(poisoned(batch)).skipped
        assert_identical(trainer.network.state_dict(), reference.network.state_dict())
        trainer.step(batch)
        reference.step(batch)
    assert_identical(snapshot(trainer), snapshot(reference))


def test_a_large_buffer_that_the_user_changes_between_steps_keeps_the_change():
    def at_nan(module, x):
        if x.isnan().any():
            module.memory.zero_()

    trainer = trainer_for(Remembers(torch.ones(LARGE), at_nan, raises=False))
    trainer.step(DATA[0])
    trainer.network.memory.data.fill_(2)
    trainer.step(poisoned(DATA[1]))
    assert trainer.network.memory.eq(2).all()
