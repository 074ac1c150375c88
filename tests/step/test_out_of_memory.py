"""A step that runs out of memory is run again in smaller batches."""

import contextlib
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, default_collate

import truestep as ts
from support import capped, ranks, tiny
from support.tiny import assert_identical, assert_near


def limited(network, most, axis=0):
    """Returns the sizes of the batches that got through in training."""
    sizes = []

    def check(module, args, output):
        if args[0].shape[axis] > most:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        sizes.extend([args[0].shape[axis]] * torch.is_grad_enabled())

    network.register_forward_hook(check)
    return sizes


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_a_run_under_a_real_limit_finishes_with_the_same_weights():
    (free,), (under_limit,) = (ranks.run(1, capped.train, limit) for limit in (None, 150))
    assert under_limit[2] < free[2] == 48
    assert_near(under_limit[:2], free[:2], 1e-6)


@pytest.mark.parametrize("kind", ["loader", "mixed", "read"])
def test_the_step_stays_the_same(kind, caplog):
    def run(network):
        trainer = tiny.trainer_for(
            network,
            loss=F.cross_entropy if kind == "read" else None,
            gradient_accumulation_steps=2,
            ema=True,
        )
        collate = tiny.mixup if kind == "mixed" else None
        data = DataLoader(tiny.Augmented(50), 11, collate_fn=collate)
        return trainer.train(2, data)[0]["loss"], trainer

    network = tiny.mlp()
    sizes = limited(network, 4)
    (loss, trainer), (expected, unlimited) = run(network), run(tiny.mlp())
    assert_near(tiny.snapshot(trainer), tiny.snapshot(unlimited))
    assert loss == pytest.approx(expected)
    assert max(sizes) == 3
    assert caplog.text.count("a batch of 11 now runs in pieces of 3") == 1
    assert "BatchNorm" not in caplog.text


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.Adagrad])
def test_memory_may_run_out_at_any_operation(optimizer):
    class RunningOut(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.left -= 1
            if self.left == 0:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return func(*args, **(kwargs or {}))

    def run(mode):
        network = tiny.mlp()
        trainer = tiny.trainer_for(network, optimizer(network.parameters(), eps=1e-3), ema=True)
        data = DataLoader(tiny.dataset(16), 8)
        trainer.train(1, data, max_steps=1)
        begin = tiny.Calls("on_train_begin", lambda _: exits.enter_context(mode))
        counts = [tiny.Calls(hook, lambda _: marks.append(-counter.left)) for hook in around_step]
        # After the first write, the step is completed, and then the error is raised. In reading
        # the data it is raised at once.
        with contextlib.suppress(torch.OutOfMemoryError), contextlib.ExitStack() as exits:
            trainer.train(1, data, callbacks=[begin, *counts])
        failures.append(trainer.global_step != 2)
        trainer.train(1, data)
        assert trainer.global_step == 2
        return tiny.snapshot(trainer)

    counter, mode, failures = RunningOut(), RunningOut(), []
    counter.left, marks, around_step = 0, [], ("on_epoch_begin", "on_step_settled")
    expected = run(counter)
    for mode.left in range(1, -counter.left, 2):
        assert_near(run(mode), expected)
    start, end = marks[0] // 2, marks[1] // 2  # Every second operation is tried.
    assert not any(failures[start + (end - start) // 5 + 1 :])


def test_a_time_major_batch_is_collated_anew():
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.rnn = nn.RNN(1, tiny.CLASSES)

        def forward(self, x):
            return self.rnn(x)[0][-1]

    def time_first(samples):
        x, y = default_collate(samples)
        return x.T[..., None], y

    networks = Reader(), Reader()
    sizes = limited(networks[0], 3, axis=1)
    for network in networks:  # As many samples as positions.
        data = DataLoader(tiny.dataset(18), tiny.FEATURES, collate_fn=time_first)
        tiny.trainer_for(network).train(1, data)
    assert sizes == [1, 2] + [3] * 6  # The trial's sample and its double come first.
    assert_near(networks[0].state_dict(), networks[1].state_dict())


def test_the_split_is_kept_in_the_checkpoint(tmp_path, caplog):
    def run(folder, most, max_steps=None):
        network = tiny.mlp(batchnorm=True, dropout=0.3)
        limited(network, most)
        trainer, data = (
            tiny.trainer_for(network, split_on_oom=True),
            DataLoader(tiny.Augmented(48), 12),
        )
        trainer.train(1, data, max_steps=max_steps, callbacks=[ts.Checkpoint(tmp_path / folder)])
        return tiny.snapshot(trainer)

    run("stopped", 6, max_steps=2)
    assert_identical(run("stopped", most=100), run("unbroken", 6))
    assert "BatchNorm will see those smaller batches" in caplog.text
    assert "batches are still cut" in caplog.text


def test_evaluation_and_prediction_are_split_too():
    network, data = tiny.mlp(), DataLoader(tiny.dataset(23), 10)
    trainer = tiny.trainer_for(network, metrics=["acc"])
    expected = trainer.eval(data), trainer.predict_all(data)
    limited(network, 3)
    assert_near(tiny.trainer_for(network).predict_all(data), expected[1])
    assert_near(trainer.eval(data), expected[0])


def compared(network, batch):
    x = batch[0]
    return F.cross_entropy(network(x) @ network(x.flip(1)).T, torch.arange(len(x)))


def neighbours(network, batch):
    output = network(batch[0])
    return (output - output.roll(1, 0)).square().mean()


def halves(network, batch):
    chosen, rejected = network(batch[0]).chunk(2)
    return -F.logsigmoid(chosen - rejected).mean()


def every_other(network, batch):
    output = network(batch[0])
    return -F.logsigmoid(output[::2] - output[1::2]).mean()


@pytest.mark.parametrize("count", ["auto", "samples"])
@pytest.mark.parametrize("compute", [compared, neighbours, halves, every_other])
def test_rows_that_are_not_independent_are_never_cut(compute, count):
    def train(most, **options):
        limited(network := tiny.mlp(), most)
        trainer = tiny.trainer_for(network, loss=ts.Objective(compute, count=count), **options)
        try:
            trainer.train(1, DataLoader(tiny.dataset(32), 16))
        finally:
            assert_identical(network.state_dict(), tiny.mlp().state_dict())

    for option in ("auto", True):
        with pytest.raises(torch.OutOfMemoryError, match="batch_size=8 and samples_per_step=16"):
            train(8, split_on_oom=option)
    with pytest.raises(ts.InputError, match="samples_per_step=24 cuts"):
        train(99, samples_per_step=24)


@pytest.mark.parametrize("kind", ["list", "iterator", "BatchNorm"])
def test_ready_batches_and_those_of_batchnorm_are_not_cut(kind):
    limited(network := tiny.mlp(batchnorm=kind == "BatchNorm"), 4)
    data = {"list": tiny.batches(2), "iterator": iter(tiny.batches(2))}
    cause = "BatchNorm" if kind == "BatchNorm" else "no DataLoader"
    with pytest.raises(
        torch.OutOfMemoryError, match=f"{cause}.*batch_size=4 and samples_per_step=8"
    ):
        tiny.trainer_for(network).train(1, data.get(kind, DataLoader(tiny.dataset(16), 8)))


def test_samples_per_step_does_not_cut_a_ready_batch_along_its_time():
    class Reader(nn.RNN):
        def forward(self, x):
            return super().forward(x)[0].mT

    data = [(torch.randn(12, 5, 3), torch.randint(4, (12, 5)))] * 2
    with pytest.raises(ts.InputError, match="time as its first dimension"):
        tiny.trainer_for(Reader(3, 4), samples_per_step=5).train(1, data)


def test_a_retry_leaves_no_trace_in_the_users_state():
    def run(most):
        generator, calls = torch.Generator().manual_seed(0), [0]

        def compute(network, batch):
            calls[0] += len(batch[0])
            torch.rand(len(batch[0]), generator=generator)
            return F.cross_entropy(network(batch[0]), batch[1])

        limited(network := tiny.mlp(), most)
        objective = ts.Objective(compute, count="samples")
        tiny.trainer_for(network, loss=objective).train(1, DataLoader(tiny.dataset(24), 12))
        return calls, generator.get_state()

    assert_identical(run(3), run(99))


def test_if_one_sample_is_too_much_the_error_comes_and_no_split_stays():
    network = tiny.mlp()
    limited(network, 0)
    trainer = tiny.trainer_for(network)
    with pytest.raises(torch.OutOfMemoryError, match="even with one sample"):
        trainer.train(1, DataLoader(tiny.dataset(16), 8))
    assert "training_batch_bytes" not in trainer.state_dict()


def test_it_can_be_turned_off():
    network = tiny.mlp()
    limited(network, 4)
    with pytest.raises(torch.OutOfMemoryError):
        tiny.trainer_for(network, split_on_oom=False).train(1, DataLoader(tiny.dataset(16), 8))


def test_a_step_is_not_repeated_for_a_callback_that_runs_out():
    def run_out(trainer):
        raise MemoryError

    trainer = tiny.trainer_for(tiny.mlp())
    with pytest.raises(MemoryError):
        trainer.train(1, tiny.batches(3), callbacks=[tiny.Steps(1, run_out)])
    assert trainer.global_step == 1
