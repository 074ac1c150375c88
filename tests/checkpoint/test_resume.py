"""A run that is stopped and started again is the run that was never stopped."""

import pytest
import torch
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

import truestep as ts
from support import tiny
from support.tiny import assert_identical, batches, mlp, snapshot, trainer_for
from truestep.checkpoint import read_weights

SCHEDULES = {
    "function": lambda optimizer: lambda update: 0.02 / (1 + update / 10),
    "MultiStepLR": lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [5, 25]),
    "OneCycleLR": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=36),
    "SequentialLR": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer,
        [lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, 16)],
        [20],
    ),
    "ReduceLROnPlateau": lambda optimizer: lr_scheduler.ReduceLROnPlateau(
        optimizer, patience=0, threshold=0.9
    ),
}


def run(
    folder, until=None, workers=0, schedule="function", kind="AdamW", lr=0.02, half=False, **options
):
    network, steps = mlp(batchnorm=True, dropout=0.2), tiny.Steps()
    if half:
        network[0].bfloat16()
    optimizer = getattr(torch.optim, kind)(network.parameters(), lr=lr)
    defaults = {
        "amp_level": "O2",
        "amp_dtype": "float16",
        "loss_scale": ts.DynamicLossScale(2**19, growth_interval=4),
        "ema": True,
        "gradient_accumulation_steps": 2,
        "lr_schedule": schedule and SCHEDULES[schedule](optimizer),
    }
    trainer = trainer_for(network, optimizer, metrics={"acc"}, **defaults | options)
    data = DataLoader(tiny.Augmented(93), 4, True, num_workers=workers, collate_fn=tiny.mixup)
    history = trainer.train(
        3, data, eval_data=batches(2), max_steps=until, callbacks=[steps, ts.Checkpoint(folder)]
    )
    timeless = [{k: v for k, v in summary.items() if "seconds" not in k} for summary in history]
    return snapshot(trainer), timeless, steps.rows


@pytest.mark.parametrize(
    "options",
    [{"schedule": name} for name in SCHEDULES]
    + [{"kind": "NAdam"}, {"kind": "Adafactor"}, {"half": True}],
    ids=str,
)
def test_stopped_at_step_17_of_36_with_other_workers(options, tmp_path):
    state, history, steps = run(tmp_path / "whole", **options)
    *_, before = run(tmp_path / "broken", until=17, workers=2, **options)
    *resumed, after = run(tmp_path / "broken", **options)
    assert_identical([*resumed, before + after], [state, history, steps])
    assert len(steps) == 36
    assert any(row["skipped"] for row in before)


def test_a_finished_run_started_again_changes_nothing(tmp_path, caplog):
    def files():
        return {path: path.stat().st_mtime_ns for path in tmp_path.glob("*/*")}

    state, history, _ = run(tmp_path)
    before = files()
    assert_identical(run(tmp_path), (state, history, []))
    assert files() == before
    assert "already finished" in caplog.text


def test_a_changed_setting_is_applied_and_logged(tmp_path, caplog):
    run(tmp_path, until=5, schedule=None)
    *_, steps = run(tmp_path, until=6, schedule=None, lr=0.5, loss_scale=8, clip_grad=True)
    assert (steps[0]["lr"], steps[0]["loss_scale"]) == (0.5, 8)
    for name in (
        "lr of parameter group 0 was 0.02 and is now 0.5",
        "loss_scale was",
        "clip_grad was []",
    ):
        assert name in caplog.text


@pytest.mark.parametrize(
    ("change", "message"),
    [({"seed": 1}, "seed=0"), ({"kind": "SGD"}, "optimizer is AdamW"), ({"lr": 0.5}, "lr is 0.02")],
)
def test_a_change_that_cannot_be_applied_is_refused(change, message, tmp_path):
    run(tmp_path, until=5, schedule="MultiStepLR")
    with pytest.raises(ts.CheckpointError, match=message):
        run(tmp_path, schedule="MultiStepLR", **change)


class Scripted:
    """A metric that gives the listed score at each epoch."""

    def __init__(self, scores):
        self.scores, self.trainer = scores, None

    def reset(self):
        pass

    def update(self, output, target):
        pass

    def compute(self):
        return self.scores[self.trainer.epoch]


def scripted_run(scores, epochs, callbacks):
    metric = Scripted(scores)
    metric.trainer = trainer_for(mlp(), metrics={"score": metric})
    return metric.trainer.train(epochs, batches(1), eval_data=batches(1), callbacks=callbacks)


@pytest.mark.parametrize(("mode", "best", "kept"), [("max", 2, [2, 4, 6]), ("min", 1, [1, 5, 6])])
def test_the_best_are_kept_across_a_resume(mode, best, kept, tmp_path):
    for epochs in (3, 6):
        checkpoint = ts.Checkpoint(
            tmp_path, every_epochs=None, keep=1, best="score", best_mode=mode, keep_best=2
        )
        scripted_run([1, 9, torch.nan, 7, 2, 3], epochs, [checkpoint])
    assert sorted(int(path.name[5:]) for path in tmp_path.glob("step-*")) == kept
    assert checkpoint.best_path == tmp_path / f"step-{best:08d}"
    assert_identical(read_weights(tmp_path, best=True), read_weights(checkpoint.best_path))


def test_a_misspelt_score_is_refused_before_training(tmp_path):
    trainer = trainer_for(mlp(), metrics={"acc"})
    with pytest.raises(ValueError, match="Did you mean 'val/acc'"):
        trainer.train(
            1, batches(1), eval_data={"val": batches(1)}, callbacks=[ts.EarlyStopping("acc")]
        )
    assert trainer.global_step == 0


def test_early_stopping_survives_resume(tmp_path):
    lengths = [
        len(
            scripted_run(
                [1, 5, 4, 5, 3, 9], epochs, [ts.EarlyStopping("score", 3), ts.Checkpoint(tmp_path)]
            )
        )
        for epochs in (4, 6, 6)
    ]
    assert lengths == [4, 5, 5]


def test_trainable_only_leaves_frozen_weights_out_and_checks_them(tmp_path):
    def tune(folder, epochs, seed=0):
        network = mlp(seed=seed)
        network[0].requires_grad_(False)
        trainer = trainer_for(network, ema=True)
        trainer.train(
            epochs, batches(2), callbacks=[ts.Checkpoint(tmp_path / folder, trainable_only=True)]
        )
        return snapshot(trainer)

    tune("broken", 1)
    assert list(read_weights(tmp_path / "broken", ema=True)) == ["4.weight", "4.bias"]
    with pytest.raises(ts.CheckpointError, match=r"frozen weight '0\.weight'"):
        tune("broken", 2, seed=1)
    assert_identical(tune("broken", 2), tune("whole", 2))
