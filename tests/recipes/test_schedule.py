"""A recipe's learning rate follows the work that is done, through any change of a step's size."""

import pytest
from torch.utils.data import DataLoader

import truestep as ts
from support import tiny
from support.command import truestep
from support.logged_runs import read_rows
from support.picture_folders import write_splits
from truestep.recipes.common.schedule import RunSchedule


def falling(steps_per_epoch, total_steps):
    return lambda step: 1 - step / total_steps


def rates_of(history, build=falling, *, forgets=False):
    """The rate and the samples of each step, over starts of (batch size, epochs, max_steps)."""
    steps, state = tiny.Steps(), None
    for size, epochs, max_steps in history:
        trainer, data = tiny.trainer_for(tiny.mlp()), DataLoader(tiny.dataset(24), size)
        schedule = RunSchedule(build, trainer, epochs, data)
        if state:
            trainer.load_state_dict(state | ({"callbacks": {}} if forgets else {}))
        trainer.train(epochs, data, callbacks=[schedule, steps], max_steps=max_steps)
        state = trainer.state_dict()
    return steps.column("lr"), steps.column("samples")


@pytest.mark.parametrize("forgets", [False, True], ids=["recorded", "not recorded"])
@pytest.mark.parametrize("size", [2, 8])
def test_the_rate_is_that_of_the_samples_that_are_done(size, forgets):
    rates, samples = rates_of([(4, 3, 8), (size, 3, 10), (4, 3, None)], forgets=forgets)
    assert rates == pytest.approx([1 - sum(samples[:n]) / 72 for n in range(len(rates))])


def test_more_epochs_give_the_longer_curve_and_say_so(caplog):
    rates_of([(4, 2, 2), (8, 2, 5), (8, 2, 6)])
    assert "learning rate" not in caplog.text
    rates, samples = rates_of([(4, 2, 2), (8, 2, 5), (2, 4, None)])
    assert rates[5:] == pytest.approx([1 - sum(samples[:n]) / 96 for n in range(5, len(rates))])
    assert "Changed the learning rate at this step from 0.5 to 0.75" in caplog.text


def test_a_stop_changes_no_rate_after_a_change_of_size():
    assert rates_of([(5, 4, 3), (7, 4, 5), (7, 4, 11), (7, 4, None)]) == rates_of(
        [(5, 4, 3), (7, 4, None)]
    )


def test_a_warm_up_in_steps_and_a_drop_at_an_epoch_keep_their_places():
    def build(steps_per_epoch, total_steps):
        return ts.schedules.ramp(ts.schedules.multi_step(1, [2 * steps_per_epoch]), 4)

    assert rates_of([(4, 3, 4), (12, 3, None)], build)[0][3:] == [1, 1, 1, 1, 0.1, 0.1]
    assert rates_of([(8, 3, 4), (4, 3, None)], build)[0][4:] == [1] * 4 + [0.1] * 6


def test_a_run_cools_down_to_its_end_at_twice_the_batch_size(tmp_path):
    write_splits(tmp_path / "data", train=8, val=1)
    command = ("train", "classify", "model=cnn", "image_size=8", "workers=0", "lr=0.01", "epochs=4")
    command += ("warmup_epochs=0", "--data", tmp_path / "data", "--out", tmp_path / "run")
    truestep(*command, "schedule=constant", "batch_size=4", "--max-steps", 6)
    resumed = truestep(*command, "schedule=wsd", "cooldown=0.5", "batch_size=8")
    rows = read_rows(tmp_path / "run" / "metrics.jsonl")
    rates = [row["lr"] for row in rows if row["event"] == "step"]
    assert rates == pytest.approx([0.01] * 9 + [0.01 * n / 6 for n in range(6, 0, -1)])
    assert [row["total_steps"] for row in rows if row["event"] == "resume"] == [15]
    assert "epoch 4/4  step 15" in resumed.text
    assert "lr_schedule" not in resumed.text
