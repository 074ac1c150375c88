"""`sink=True` on a CPU gives the eager run up to rounding, and resumes exactly.

Compiling takes seconds. So in most tests the traced graph runs as it is, and its gradients are
changed in their last bits, as the compiler's are.
"""

import ctypes
import dataclasses
import functools
import json
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import truestep as ts
from support import read_losses, tiny
from support.changed_networks import CHANGES, Scaled
from support.stateful_jobs import Case
from support.tiny import assert_identical, assert_near, batches, mlp, poisoned, snapshot
from truestep._support import private_compiler

EVERYTHING = {
    "loss_scale": ts.DynamicLossScale(256, growth_interval=2),
    "clip_grad": [ts.ClipValue(0.5), ts.ClipTensorNorm(0.5), ts.ClipNorm(0.5)],
    "ema": ts.EMA(0.9, 3),
    "skip_spikes": 3,
    "lr_schedule": lambda update: 0.05 / (1 + update),
}


class Graphs:
    """Stands in for the compiler, and counts its graphs and their runs."""

    def __init__(self):
        self.compiled = self.replays = 0

    def __call__(self, graph, inputs):
        self.compiled += 1
        return functools.partial(self.run, graph)

    def run(self, graph, *inputs):
        self.replays += 1
        first, *others = graph(*inputs)
        return [first * (1 + 2**-22), *others]


@pytest.fixture
def graphs(monkeypatch):
    monkeypatch.setattr(private_compiler, "compiled", graphs := Graphs())
    return graphs


def build(network=None, optimizer="AdamW", **options):
    network = network or mlp(batchnorm=True, dropout=0.2)
    optimizer = getattr(torch.optim, optimizer)(network.parameters(), 0.01, weight_decay=0.1)
    return tiny.trainer_for(network, optimizer, **options)


def varied_run(trainer, folder=None, until=None):
    """Two epochs with a skip, ignored targets, a batch of another shape, and evaluations."""
    data, steps = batches(24), tiny.Steps()
    data[12], data[15] = poisoned(data[12]), tiny.samples(5)
    data[17][1][:3] = -100
    callbacks = [steps, *([ts.Checkpoint(folder, background=False)] if folder else [])]
    evaluation = {"eval_data": data[:1], "eval_every_steps": 5}
    trainer.train(2, data, max_steps=until, callbacks=callbacks, **evaluation)
    return snapshot(trainer), steps.rows


def assert_same_run(actual, expected, tolerance=1e-5):
    assert_near(actual[0], expected[0], tolerance)
    for row, other in zip(actual[1], expected[1], strict=True):
        assert row == pytest.approx(other, abs=tolerance, nan_ok=other["skipped"])


def test_inductors_code_gives_the_eager_run_and_resumes_exactly(tmp_path, caplog):
    def run(**options):
        network, calls = mlp(batchnorm=True, dropout=0.2), []
        network.register_forward_pre_hook(lambda module, _: calls.append(module.training))
        return build(network, gradient_accumulation_steps=2, **EVERYTHING, **options), calls

    caplog.set_level("INFO", "truestep")
    (sunk, calls), (eager, _) = run(sink=True), run()
    whole = varied_run(sunk)
    assert_same_run(whole, varied_run(eager), 1e-4)
    assert sum(row["skipped"] for row in whole[1]) == 2
    assert sum(calls) == 2 * (4 + 2)  # The first four steps, and those with the small batch.
    assert caplog.text.count("compiling the step") == 1

    varied_run(run(sink=True)[0], tmp_path, until=9)
    assert_identical(varied_run(run(sink=True)[0], tmp_path)[0], whole[0])

    before, (x, y) = snapshot(sunk), batches(1)[0]
    for label in (tiny.CLASSES, -1):
        with pytest.raises(IndexError, match=f"Target {label} is out of bounds"):
            sunk.step((x, y), (x, torch.full_like(y, label)))
    assert_identical(snapshot(sunk), before)


def test_inductors_code_overflows_where_eager_code_does():
    def skips(sink):
        torch.manual_seed(0)
        network, steps = nn.Linear(tiny.FEATURES, tiny.CLASSES), tiny.Steps()
        scale = ts.DynamicLossScale(2**12, growth_interval=1)
        trainer = build(network, sink=sink, amp_level="O1", amp_dtype="float16", loss_scale=scale)
        trainer.train(1, batches(16), callbacks=[steps])
        return steps.column("skipped")

    assert skips(True) == skips(False) and any(skips(False)[4:])


@pytest.mark.parametrize(
    "options",
    [
        {"amp_level": "O1", "amp_dtype": "float16"},
        {"amp_level": "O2", "amp_dtype": "bfloat16", "amp_casting": "native"},
        {"optimizer": "RMSprop", "gradient_accumulation_steps": 3},
    ],
    ids=["O1", "O2", "RMSprop"],
)
def test_options_hold(options, graphs):
    sunk, eager = (varied_run(build(sink=s, **EVERYTHING, **options)) for s in (True, False))
    assert_same_run(sunk, eager, 2e-2 if "amp_level" in options else 1e-5)
    assert graphs.replays >= len(sunk[1]) - 5


def test_a_scheduler_may_change_the_optimizers_options(graphs):
    def run(sink):
        network = mlp()
        optimizer = torch.optim.AdamW(network.parameters())
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=48)
        return varied_run(tiny.trainer_for(network, optimizer, lr_schedule=cycle, sink=sink))

    assert_same_run(run(True), run(False))
    assert (graphs.compiled, graphs.replays) == (1, 48 - 3 - 2)


@pytest.mark.parametrize(
    "name", ["class weights", "masked autoencoding", "mean plus sum", "a mask over its mean"]
)
def test_counts_are_read_in_the_graph_unless_a_zero_would_spoil_it(name, graphs):
    weights, losses = read_losses.by_trainer(name, steps=6, sink=True)
    expected, expected_losses = read_losses.by_hand(name, 6)
    assert_near(dict(weights), dict(expected))
    assert losses == pytest.approx(expected_losses, rel=1e-4)
    assert bool(graphs.replays) == (name != "a mask over its mean")


@pytest.mark.parametrize(
    ("kind", "loss", "is_replayed"),
    [
        ("tensor", "whole step", True),
        ("teacher", "out of proportion", True),
        ("frozen parameter", "read", True),
        ("carried tensor", "known", False),
        ("queue", "known", False),
        ("torch generator", "known", False),
    ],
)
def test_the_users_state_moves_as_in_a_plain_loop(kind, loss, is_replayed, graphs):
    case = Case(kind, "module", False, loss, 2, True, True, None, stop=3, sizes=1)
    assert_near(case.by_trainer(sink=True), case.by_hand(1))
    assert bool(graphs.replays) == is_replayed


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_takes_effect_and_a_stop_near_it_changes_no_bit(change, graphs, tmp_path):
    def run(sink=True, folder=None, until=None):
        trainer = build(Scaled(), sink=sink)
        callbacks = [tiny.Steps(5, lambda trainer: CHANGES[change](trainer.network))]
        callbacks += [ts.Checkpoint(folder, background=False)] if folder else []
        trainer.train(1, batches(9), max_steps=until, callbacks=callbacks)
        return snapshot(trainer)

    whole = run()
    assert graphs.compiled == 1 + (change not in ("nothing", "buffer"))
    assert_near(whole, run(sink=False))
    is_saved = change in ("frozen layer", "number", "dropout", "buffer")
    for stop in (2, 3, 4) if change == "nothing" else (5, 6) * is_saved:
        run(folder=tmp_path / str(stop), until=stop)
        assert_identical(run(folder=tmp_path / str(stop)), whole)


@pytest.mark.parametrize("last", [6, 99], ids=["a warm-up", "for good"])
def test_a_number_that_changes_in_each_step_is_followed_and_resumed(last, graphs, tmp_path):
    def warm_up(trainer):
        trainer.network.temperature = 1.0 + min(trainer.global_step, last)

    def run(sink=True, folder=None, until=None):
        trainer, callbacks = build(Scaled(), sink=sink), [tiny.Calls("on_step_begin", warm_up)]
        callbacks += [ts.Checkpoint(folder, background=False)] if folder else []
        trainer.train(1, batches(16), max_steps=until, callbacks=callbacks)
        return snapshot(trainer)

    whole = run()
    assert graphs.replays == (9 if last == 6 else 0)
    assert_near(whole, run(sink=False))
    for stop in (1, 7):
        run(folder=tmp_path / str(stop), until=stop)
        assert_identical(run(folder=tmp_path / str(stop)), whole)


def test_a_cache_that_a_new_process_lacks_changes_no_bit(graphs, tmp_path):
    table = functools.cache(lambda: torch.linspace(1, 2, tiny.CLASSES))

    def run(folder=None, until=None):
        table.cache_clear()
        trainer = build(loss=lambda output, y: F.cross_entropy(output * table(), y), sink=True)
        callbacks = [ts.Checkpoint(folder, background=False)] if folder else []
        trainer.train(1, batches(8), max_steps=until, callbacks=callbacks)
        return snapshot(trainer)

    run(tmp_path, until=6)
    assert_identical(run(tmp_path), run())


def test_a_profile_changes_no_bit(graphs, tmp_path):
    def run(*callbacks):
        trainer = build(sink=True)
        trainer.train(1, batches(8), callbacks=callbacks)
        return snapshot(trainer)

    assert_identical(run(ts.Profile(tmp_path, (3, 7))), run())
    profile = json.loads((tmp_path / "profile.json").read_text())
    assert profile["replayed_steps"] == 5 and profile["seconds"]["update"] > 0


def test_results_and_gradients_are_each_steps_own(graphs):
    def run(sink):
        trainer, seen = build(sink=sink), []
        for batch in batches(7):
            result = trainer.step((batch[0][:, None].expand(-1, 2, -1)[:, 0], batch[1]))
            seen.append((result, trainer.network[0].weight.grad))
        return [(result.loss, result.outputs, gradient) for result, gradient in seen]

    assert_near(run(True), run(False))
    assert graphs.replays == 4


def test_a_convolution_is_compiled_in_channels_last_and_a_last_batch_is_not(graphs):
    def run(sink):
        torch.manual_seed(0)
        layers = nn.Unflatten(1, (2, 1, 3)), nn.Conv2d(2, 4, (1, 3)), nn.Flatten()
        trainer = build(nn.Sequential(*layers), sink=sink, ema=True)
        trainer.train(4, DataLoader(tiny.dataset(51), 8, shuffle=True))
        return snapshot(trainer)

    assert_near(run(True), run(False))
    assert (graphs.compiled, graphs.replays) == (1, 4 * 6 - 3)


def hidden_counter():
    numbers = iter(range(1, 1000))
    return lambda network, x: x / next(numbers)


def swallowing(network, x):
    try:
        return x * x.sum().item()
    except RuntimeError:
        return x


def counting(network, x):
    network.calls = getattr(network, "calls", 0) + 1
    return x


def recomputing(network, x):
    def rarely_dropped(bias):
        return bias * (torch.rand(()) > 1e-9)

    return x + checkpoint(rarely_dropped, network.bias, use_reentrant=False).sum()


def reading_in_backward(network, x):
    shift = network.bias.sum()
    shift.register_hook(lambda gradient: gradient / max(gradient.tolist(), 1e3))
    return x + shift


def writing_directly(network, x):
    result = torch.zeros_like(x)
    ctypes.memmove(result.data_ptr(), x.data_ptr(), x.nbytes)
    return result


def seeded():
    return torch.Generator().manual_seed(0)


class Annealing(ts.Callback):
    def on_step_begin(self, trainer):
        self.weight = 1 + (trainer.global_step > 7)


ANNEALING = Annealing()

UNTRACEABLE = {
    "branch": (lambda network, x: x if x.sum() > 0 else -x, "calls item"),
    "caught error": (swallowing, "calls item"),
    "list": (lambda network, x: x * max(x[0].tolist()), "calls tolist"),
    "array": (lambda network, x: torch.from_numpy(x.numpy() * 2), "calls numpy"),
    "numbers": (lambda network, x: x * torch.tensor([x.max()]), "calls tensor"),
    "mask": (lambda network, x: x - x[x > 0].mean(), "calls index"),
    "list index": (lambda network, x: x[:, [x[0].argmax(), 1, 2, 3, 4, 5]], "calls __getitem__"),
    "written batch": (lambda network, x: x.mul_(2), "writes to its batch"),
    "backward": (reading_in_backward, "test_compiling_sink.py calls tolist"),
    "callback": (lambda network, x: x * ANNEALING.weight, "can read ANNEALING"),
    "given generator": (lambda network, x: x + torch.rand(1, generator=seeded()), "a generator"),
    "random": (lambda network, x: x * random.random(), "random numbers on the host"),
    "attribute": (counting, "calls is changed by Python"),
    "recomputed": (recomputing, "sets the generator back"),
    "no operator": (writing_directly, "don't give its results"),
    "hidden number": (None, "other Python numbers"),
}


class Prepared(nn.Linear):
    def __init__(self, prepare):
        torch.manual_seed(0)
        super().__init__(tiny.FEATURES, tiny.CLASSES)
        self.prepare = prepare

    def forward(self, x):
        return super().forward(self.prepare(self, x))


@pytest.mark.parametrize("kind", UNTRACEABLE)
def test_what_cannot_be_replayed_runs_eagerly(kind, graphs, caplog):
    prepare, reason = UNTRACEABLE[kind]

    def run(sink):
        network = Prepared(prepare or hidden_counter())
        build(network, sink=sink).train(1, batches(16), callbacks=[ANNEALING])
        return network.state_dict()

    assert_near(run(True), run(False), 1e-6 if kind in ("no operator", "hidden number") else 0)
    assert [reason in message for message in caplog.messages if "sink" in message] == [True]
    assert not graphs.replays


@dataclasses.dataclass
class Batch:
    x: torch.Tensor

    def __post_init__(self):
        self.scale = self.x.abs().max()


def test_a_batch_with_more_than_its_fields_runs_eagerly(graphs, caplog):
    objective = ts.Objective(lambda network, batch: network(batch.x / batch.scale).mean())
    build(loss=objective, sink=True).train(1, [Batch(x) for x, _ in batches(6)])
    assert "a batch holds an object" in caplog.text and not graphs.replays


def test_without_a_compiler_the_run_is_the_eager_one(caplog):
    with torch._inductor.config.patch({"cpp.cxx": (None, "no-such-compiler")}):
        assert_identical(varied_run(build(sink=True))[0], varied_run(build())[0])
    assert "no C++ compiler was found" in caplog.text


def test_a_failing_compiler_loses_no_step(monkeypatch, caplog):
    def fail(graph, inputs):
        raise OSError("No space left on device")

    monkeypatch.setattr(private_compiler, "compiled", fail)
    assert_same_run(varied_run(build(sink=True)), varied_run(build()))
    assert "can't be compiled (No space left on device)" in caplog.text
