"""A step that runs out of memory is run again in smaller batches."""

import contextlib
import sys

import pytest
import torch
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


@pytest.mark.parametrize("kind", ["loader", "mixed", "list", "own loop"])
def test_the_step_stays_the_same(kind, caplog):
    def run(network):
        trainer = tiny.trainer_for(network, gradient_accumulation_steps=2, ema=True)
        collate = tiny.mixup if kind == "mixed" else None
        data = DataLoader(tiny.Augmented(50), 11, collate_fn=collate)
        if kind == "own loop":
            return [trainer.step(*tiny.batches(2, 11)).loss for _ in range(2)], trainer
        return trainer.train(2, tiny.batches(5, 11) if kind == "list" else data)[0]["loss"], trainer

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
        first, second = tiny.batches(2)
        trainer.step(first)
        # After the first write, the step is completed, and then the error is raised.
        with contextlib.suppress(torch.OutOfMemoryError), mode:
            trainer.step(second)
        assert trainer.global_step == 2
        return tiny.snapshot(trainer)

    counter, mode = RunningOut(), RunningOut()
    counter.left = 0
    expected = run(counter)
    for mode.left in range(1, -counter.left, 2):
        assert_near(run(mode), expected)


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
    assert sizes == [3] * 6
    assert_near(networks[0].state_dict(), networks[1].state_dict())


def test_the_split_is_kept_in_the_checkpoint(tmp_path, caplog):
    def run(folder, most, max_steps=None):
        network = tiny.mlp(batchnorm=True, dropout=0.3)
        limited(network, most)
        trainer, data = tiny.trainer_for(network), DataLoader(tiny.Augmented(48), 12)
        trainer.train(1, data, max_steps=max_steps, callbacks=[ts.Checkpoint(tmp_path / folder)])
        return tiny.snapshot(trainer)

    run("stopped", 6, max_steps=2)
    assert_identical(run("stopped", most=100), run("unbroken", 6))
    assert "BatchNorm will see those smaller batches" in caplog.text


def test_evaluation_and_prediction_are_split_too():
    network, data = tiny.mlp(), DataLoader(tiny.dataset(23), 10)
    trainer = tiny.trainer_for(network, metrics=["acc"])
    expected = trainer.eval(data), trainer.predict_all(data)
    limited(network, 3)
    assert_near(tiny.trainer_for(network).predict_all(data), expected[1])
    assert_near(trainer.eval(data), expected[0])


def test_an_iterator_is_not_evaluated_again_without_its_first_batches():
    network = tiny.mlp()
    limited(network, 3)
    with pytest.raises(torch.OutOfMemoryError):
        tiny.trainer_for(network).eval(iter(tiny.batches(8)))


def test_if_one_sample_is_too_much_the_error_comes_and_no_split_stays():
    network = tiny.mlp()
    limited(network, 0)
    trainer = tiny.trainer_for(network)
    with pytest.raises(torch.OutOfMemoryError, match="even with one sample"):
        trainer.train(1, tiny.batches(2))
    assert "training_batch_bytes" not in trainer.state_dict()


def test_it_can_be_turned_off():
    network = tiny.mlp()
    limited(network, 4)
    with pytest.raises(torch.OutOfMemoryError):
        tiny.trainer_for(network, split_on_oom=False).train(1, tiny.batches(2))


def test_a_step_is_not_repeated_for_a_callback_that_runs_out():
    def run_out(trainer):
        raise MemoryError

    trainer = tiny.trainer_for(tiny.mlp())
    with pytest.raises(MemoryError):
        trainer.train(1, tiny.batches(3), callbacks=[tiny.Steps(1, run_out)])
    assert trainer.global_step == 1
