"""`skip_spikes`."""

import pytest
import torch
from torch import nn

import truestep as ts
from support import ranks, spiked_runs
from support.devices import LateDevice
from support.spiked_runs import spikes_in, trainer_with
from support.tiny import Steps, assert_identical, batches, mlp, snapshot, trainer_for


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ([1] * 8 + [9.9, 1], []),
        ([1] * 8 + [10.1, 1], [9]),
        ([1] * 8 + [1e6, 1, 30, 1], [9, 11]),
        ([1, 1e6, 1, 1, 1, 1, 1e3], [7]),
        ([1] * 8 + [500] * 10, [9, 10, 11]),
        ([1] * 8 + [torch.nan, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 9, 50], [21]),
        ([1] * 8 + [30, 1] * 20, [9, 11, 13, 15, 17, 19, 21]),
    ],
    ids=["below", "above", "twice", "at the start", "lasting", "after NaN and zeros", "regular"],
)
def test_which_steps_are_spikes(sizes, expected):
    assert spikes_in(sizes, skip_spikes=10) == expected


def test_it_is_off_by_default():
    assert spikes_in([1] * 8 + [1e6]) == []


@pytest.mark.parametrize("optimizer", ["AdamW", "RMSprop"])
def test_a_spike_leaves_the_run_as_if_its_batch_had_not_been_there(optimizer):
    def run(data):
        network = nn.Sequential(mlp(batchnorm=True), nn.Linear(4, 1), nn.Flatten(0))
        options = {
            "ema": True,
            "skip_spikes": 10,
            "lr_schedule": lambda update: 0.01 / (1 + update),
        }
        trainer = trainer_for(
            network, getattr(torch.optim, optimizer)(network.parameters()), nn.MSELoss(), **options
        )
        return trainer.train(1, data)[0]["skipped"], snapshot(trainer)

    clean = [(x, y.float()) for x, y in batches(12)]
    skipped, state = run([*clean[:8], (clean[0][0], clean[0][1] * 1e4), *clean[8:]])
    assert skipped == 1
    assert_identical(state, run(clean)[1])


def test_a_spike_is_no_overflow():
    steps, trainer = Steps(), trainer_with(skip_spikes=10, loss_scale=ts.DynamicLossScale(64))
    trainer.train(1, spiked_runs.batches([1] * 6 + [99, 1]), callbacks=[steps])
    assert steps.column("loss_scale") == [64] * 8
    assert [row.get("spike") for row in steps.rows] == [None] * 6 + [True, None]
    strict = {"drop_overflow_update": False, "max_consecutive_skips": 1}
    assert spikes_in([1] * 6 + [99, 99, 1], skip_spikes=10, **strict) == [7, 8]


def test_the_host_does_not_wait_to_learn_of_a_spike():
    device = LateDevice()
    trainer = trainer_with(skip_spikes=10, device=device)
    results = [trainer.step(batch) for batch in spiked_runs.batches([1] * 6 + [99, 1])]
    assert device.waits == 0
    assert [result.step for result in results if result.skipped] == [7]


@pytest.mark.parametrize("stop", [3, 9, 10])
def test_a_resumed_run_skips_the_same_steps(stop, tmp_path):
    data, steps = spiked_runs.batches([1] * 8 + [500] * 5), Steps()
    for limit in (stop, None):
        callbacks = [steps, ts.Checkpoint(tmp_path)]
        trainer_with(skip_spikes=10).train(1, data, max_steps=limit, callbacks=callbacks)
    assert [row["step"] for row in steps.rows if row["skipped"]] == [9, 10, 11]


def test_a_spike_on_one_rank_is_skipped_on_all():
    assert ranks.run(2, spiked_runs.under_each_strategy) == [[[7]] * 3] * 2


@pytest.mark.parametrize("factor", [1, True, "10"])
def test_the_factor_must_be_a_number_above_one(factor):
    with pytest.raises((TypeError, ts.InputError), match=r"skip_spikes must be .* above 1"):
        trainer_with(skip_spikes=factor)
