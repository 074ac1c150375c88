"""Scores, weights and logs that defaults must not lose or ignore."""

import copy
import pickle
import signal

import pytest
import torch

import truestep as ts
from support import tiny
from support.logged_runs import read_rows
from support.stores import Place
from support.tiny import assert_identical, batches, mlp, snapshot, trainer_for
from truestep.callbacks.earlier_logs import event_files


class Scripted(ts.Callback):
    """Sets the loss by the step, and counts the evaluations in its state."""

    def __init__(self, losses):
        self.losses, self.count = losses, 0

    def on_eval_end(self, trainer, scores):
        self.count += 1
        scores["score loss"] = self.losses.get(trainer.global_step, 5.0)

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def scored_run(folder, max_steps, losses, *extra):
    """Four epochs of three steps, on which the real loss only gets worse."""
    network, data = mlp(), batches(3)
    optimizer = torch.optim.SGD(network.parameters(), 0.1)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=1)
    trainer, script = trainer_for(network, optimizer, lr_schedule=plateau), Scripted(losses)
    saving = ts.Checkpoint(folder / "saved", keep=1, best="score loss")
    callbacks = [script, ts.JsonLinesLog(folder / "log.jsonl"), ts.EarlyStopping(), *extra, saving]
    wrong = [(x, (y + 1) % tiny.CLASSES) for x, y in data]
    trainer.train(4, data, eval_data=wrong, max_steps=max_steps, callbacks=callbacks)
    scored = [row["step"] for row in read_rows(folder / "log.jsonl") if row["event"] == "eval"]
    return trainer, scored, script.count, int(saving.best_path.name[5:])


def test_a_run_that_ends_inside_an_epoch_is_scored_and_a_resume_drops_that(tmp_path):
    losses, folder = {3: 2.0, 4: 1.0}, tmp_path / "cut"
    trainer, *seen = scored_run(folder, 4, losses)
    assert (seen, Place(folder / "saved").steps()) == ([[3, 4], 2, 4], [3, 4])
    assert trainer.scores["score loss"] == 1.0 and len(trainer.history) == 1
    before = Place(folder).contents()
    assert scored_run(folder, 4, losses)[0].scores == trainer.scores
    assert Place(folder).contents() == before
    assert scored_run(folder, 5, losses)[1:] == ([3, 5], 2, 3)
    (resumed, *seen), (unbroken, *expected) = (
        scored_run(place, None, losses) for place in (folder, tmp_path / "unbroken")
    )
    assert seen == expected == [[3, 6, 9, 12], 4, 3]
    assert_identical(snapshot(resumed), snapshot(unbroken))


def test_the_same_trainer_drops_that_score_at_its_next_step(tmp_path):
    trainer, script, seen = trainer_for(mlp()), Scripted({3: 2.0, 4: 1.0}), []
    saving = ts.Checkpoint(tmp_path, best="score loss")
    look = tiny.Steps(5, lambda _: seen.append((script.count, saving.best_path.name)))
    for until in (4, 5):
        callbacks = [script, saving, look]
        trainer.train(2, batches(3), eval_data=batches(1), max_steps=until, callbacks=callbacks)
    assert seen == [(1, "step-00000003")]


def test_only_a_limit_between_two_evaluations_adds_an_evaluation():
    def scored(trainer, epochs, *callbacks, **limits):
        seen = []
        note = tiny.Calls("on_eval_end", lambda it, _: seen.append(it.global_step))
        callbacks = [note, *callbacks]
        trainer.train(epochs, batches(3), eval_data=batches(1), callbacks=callbacks, **limits)
        return seen

    assert scored(trainer_for(mlp()), 3, eval_every_epochs=2) == [6, 9]
    stopped = trainer_for(mlp())
    assert scored(stopped, 3, tiny.Steps(4, lambda it: it.stop())) == [3]
    assert scored(stopped, 3, max_steps=2) == []  # An earlier call of a script that has resumed
    assert scored(stopped, 2) == [6]
    state = stopped.state_dict()
    del state["progress"]["step_scores"]  # As in an earlier release's checkpoint
    stopped.load_state_dict(state)
    assert scored(stopped, 2) == []


def test_a_last_evaluation_that_a_signal_cut_short_is_made_up_for(tmp_path):
    with pytest.raises(SystemExit):
        scored_run(tmp_path, 4, {}, tiny.Steps(4, lambda _: signal.raise_signal(signal.SIGTERM)))
    assert scored_run(tmp_path, 4, {})[1] == [3, 4]


def averaging():
    trainer = trainer_for(mlp(batchnorm=True), ema=ts.EMA(0.9, ramp_updates=0))
    trainer.train(1, batches(4))
    return trainer


def test_weights_copied_in_after_train_replace_their_average():
    trainer, other = averaging(), mlp(batchnorm=True, seed=1)
    average = trainer.ema_state_dict()
    trainer.network.train()(batches(1)[0][0])
    for key in ("0.weight", "1.running_mean"):
        assert torch.equal(trainer.ema_state_dict()[key], average[key])
    for key, value in trainer.network.state_dict().items():
        value.copy_(other.state_dict()[key])
    assert trainer.eval(batches(1)) == trainer_for(other).eval(batches(1))
    trainer.train(2, batches(1))
    expected = other[0].weight.lerp(trainer.network[0].weight, 0.1)
    torch.testing.assert_close(trainer.ema_state_dict()["0.weight"], expected)


@pytest.mark.parametrize("loop", ["train", "running", "step"])
def test_an_edit_through_load_state_dict_after_each_step_is_averaged(loop):
    def average(edit):
        trainer = trainer_for(mlp(), ema=ts.EMA(0.9, ramp_updates=0))
        layer = trainer.network[0]
        editing = tiny.Calls("on_step_end", lambda *_: edit(layer))
        if loop == "train":
            trainer.train(1, batches(3), callbacks=[editing])
        elif loop == "running":
            with trainer.running([editing]):
                for batch in batches(3):
                    trainer.step(batch)
        else:
            for batch in batches(3):
                trainer.step(batch)
                edit(layer)
        assert not torch.equal(trainer.ema_state_dict()["0.weight"], layer.weight)
        return trainer.ema_state_dict()

    def by_loading(layer):
        layer.load_state_dict(layer.state_dict() | {"weight": layer.weight.clamp(-0.1, 0.1)})

    assert_identical(average(by_loading), average(lambda it: it.weight.data.clamp_(-0.1, 0.1)))


def test_loaded_weights_replace_their_average(tmp_path):
    trainer, other = averaging(), mlp(batchnorm=True, seed=1)
    average = trainer.ema_state_dict()
    trainer.network[4].load_state_dict(other[4].state_dict())
    assert_identical(trainer.ema_state_dict(), average | other[4].state_dict(prefix="4."))
    torch.save(other.state_dict(), tmp_path / "other.pt")
    ts.load_weights(trainer.network, tmp_path / "other.pt")
    assert trainer.eval(batches(1)) == trainer_for(other).eval(batches(1))
    trainer.step(*batches(1))
    expected = other[0].weight.lerp(trainer.network[0].weight, 0.1)
    tiny.assert_near(trainer.ema_state_dict()["0.weight"], expected)


@pytest.mark.parametrize("in_loop", [False, True])
def test_a_swap_a_copy_or_an_edit_in_a_loop_leaves_the_average_alone(in_loop):
    trainer = averaging()
    if in_loop:
        trainer.step(*batches(1))
    network, average = trainer.network, trainer.ema_state_dict()
    if in_loop:
        network[0].weight.detach().clamp_(-0.1, 0.1)
    for weights in (average, copy.deepcopy(network.state_dict())):
        network.load_state_dict(weights)
    assert b"truestep" not in pickle.dumps(network)
    copy.deepcopy(network).load_state_dict(mlp(batchnorm=True, seed=1).state_dict())
    assert_identical(trainer.ema_state_dict(), average)


def test_a_used_early_stopping_starts_afresh_with_the_next_trainer():
    stopping, steps = ts.EarlyStopping(patience=1), []
    for lr in (0.0, 0.1):
        trainer = trainer_for(network := mlp(), torch.optim.SGD(network.parameters(), lr))
        trainer.train(4, batches(1), eval_data=batches(1), callbacks=[stopping])
        steps.append(trainer.global_step)
    assert steps == [2, 4]


def test_a_rerun_moves_every_log_aside(tmp_path):
    def draw(trainer, summary):
        trainer.log_image("sample", torch.full((2, 2), steps, dtype=torch.uint8))

    logs = [
        tiny.Calls("on_step_end", draw),
        ts.JsonLinesLog(tmp_path / "metrics.jsonl"),
        ts.LossMonitor(100, rank_logs=tmp_path),
        ts.TensorBoardLog(tmp_path / "board"),
    ]
    for steps in (3, 2, 1):
        trainer_for(mlp()).train(1, batches(steps), callbacks=logs)
    for stem in ("metrics", "rank-0"):
        rows = [read_rows(tmp_path / f"{stem}{number}.jsonl") for number in (".1", ".2", "")]
        assert [sum(row["event"] == "step" for row in each) for each in rows] == [3, 2, 1]
    images = [
        next(tmp_path / row["path"] for row in read_rows(log) if row["event"] == "image")
        for log in tmp_path.glob("metrics*")
    ]
    assert len({image.read_bytes() for image in images}) == 3
    folders = [tmp_path / "board" / name for name in ("earlier-1", "earlier-2", "")]
    assert [list(event_files(folder).values()) for folder in folders] == [[0]] * 3
