"""MLflow's and W&B's own clients, with their stores in folders."""

import contextlib
import logging
import multiprocessing
import os
import shutil
import signal
import socket
import sys
import threading
from unittest import mock

import numpy as np
import psutil
import pytest
import torch

import truestep as ts
from support import trackers
from support.command import truestep
from support.logged_runs import Crash, CrashAt, Results, loader, make_trainer
from support.picture_folders import TINY, write_splits
from support.tiny import Calls, assert_identical
from support.waiting import is_running, wait_until
from truestep.callbacks.trackers import entry_queue, mlflow_run, uploader

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture(autouse=True)
def _settings(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("MLFLOW_", "WANDB_"))]:
        monkeypatch.delenv(name)
    variables = {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_DIR": str(tmp_path / "tracker"),
    } | {f"WANDB_{kind}_DIR": str(tmp_path / kind) for kind in ("CACHE", "CONFIG", "DATA")}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("subprocess.Popen", trackers.ForkedPopen)
    monkeypatch.setattr(uploader, "SEND_SECONDS", 0.02)
    monkeypatch.setattr(uploader, "LONGEST_PAUSE_SECONDS", 0.05)
    for name in ("ANSWER_SECONDS", "SLOW_ANSWER_SECONDS"):
        monkeypatch.setattr(uploader, name, 300)


@pytest.fixture(params=[trackers.MLflow, trackers.Wandb])
def tracker(request, tmp_path):
    return request.param(tmp_path / "tracker")


@pytest.fixture
def mlflow(tmp_path):
    return trackers.MLflow(tmp_path / "tracker")


class Figures(ts.Callback):
    def on_step_end(self, trainer, result):
        trainer.log("twice", 2 * result.step)

    def on_epoch_end(self, trainer, summary):
        trainer.log("epochs", trainer.epoch)
        trainer.log_image("grey", np.full((2, 3, 3), trainer.global_step, np.uint8))


def train(*callbacks, folder=None, epochs=3, **options):
    """18 steps, of which 3, 9 and 15 are skipped."""
    saves = [ts.Checkpoint(folder / "saved", every_steps=4, background=False)] if folder else []
    trainer = make_trainer(**options)
    trainer.train(
        epochs, loader(bad=True), eval_data=loader(), callbacks=[*saves, Figures(), *callbacks]
    )
    return trainer


def assert_holds_each_step_once(tracker):
    (run,) = tracker.runs()
    train(said := Results())
    for name in ("loss", "lr", "grad_norm", "skipped"):
        expected = [(result.step, float(getattr(result, name))) for result in said.steps]
        np.testing.assert_array_equal(run.values[f"train/{name}"], expected)
    assert run.values["terms/twice"] == [(step, 2 * step) for step in range(1, 19)]
    assert run.values["terms/epochs"] == [(6, 1), (12, 2), (18, 3)]
    assert run.values["eval/acc"] == [(6 * n, s["acc"]) for n, s in enumerate(said.scores, 1)]
    shown = [(step, pixels.shape, pixels.mean()) for step, pixels in run.images["grey"]]
    assert shown == [(step, (2, 3, 3), step) for step in (6, 12, 18)]
    assert run.finished
    return run


def warnings_in(caplog):
    warnings = [text for _, level, text in caplog.record_tuples if level >= logging.WARNING]
    return [text for text in warnings if "was skipped" not in text]


def wait_for_failed_tries(log, count):
    with mock.patch.object(
        log._entries, "requeue_unconfirmed", wraps=log._entries.requeue_unconfirmed
    ) as failure:
        wait_until(lambda: failure.call_count >= count)


def at_step(step, action):
    return Calls("on_step_end", lambda trainer, result: result.step == step and action())


def test_a_branch_opens_another_run_even_with_its_parents_callback(mlflow, tmp_path):
    train(log := mlflow.log(), folder=tmp_path, epochs=1)
    train(
        log, ts.Checkpoint(tmp_path / "new", start_from=tmp_path / "saved/step-00000004"), epochs=2
    )
    steps = [[step for step, _ in run.values["train/lr"]] for run in mlflow.runs()]
    assert sorted(steps) == [list(range(1, 7)), list(range(5, 13))]


def test_a_run_has_the_settings_of_the_trainer_the_optimizer_and_the_user(tracker, caplog):
    train(tracker.log(name="first", settings={"width": 3, "u": "ftp://a:b@c"}), clip_grad=True)
    (run,) = tracker.runs()
    assert run.settings["u"] == "ftp://c"
    assert (run.name, str(run.settings["width"]), run.settings["amp_level"]) == ("first", "3", "O0")
    assert "ClipNorm" in str(run.settings["clip_grad"])
    assert "SGD" in str(run.settings.get("optimizer.class") or run.settings["optimizer"])
    assert not warnings_in(caplog)


@pytest.mark.parametrize("killed", ["the trainer", "every process"])
def test_a_killed_run_goes_on_without_a_gap_or_a_repeat(tracker, killed, tmp_path):
    """Step 8 is the last that was saved. The tracker is past it, or has lost what it buffered."""
    log, (hear, tell) = tracker.log(), multiprocessing.Pipe()

    def kill():
        wait_until(lambda: not log._entries)
        others = psutil.Process().children(recursive=True)
        tell.send([other.pid for other in others])
        for other in others if killed == "every process" else ():
            with contextlib.suppress(psutil.NoSuchProcess):
                other.kill()
        os.kill(os.getpid(), signal.SIGKILL)

    first = multiprocessing.get_context("fork").Process(
        target=lambda: train(log, at_step(11, kill), folder=tmp_path)
    )
    first.start()
    first.join()
    assert first.exitcode == -signal.SIGKILL
    others = hear.recv()
    wait_until(lambda: not any(map(is_running, others)))
    train(tracker.log(), folder=tmp_path)
    assert_holds_each_step_once(tracker)


def test_a_provisional_score_is_no_point_of_the_scores_curve(tracker, tmp_path):
    callbacks = [ts.Checkpoint(tmp_path / "saved"), Figures(), said := Results(), tracker.log()]
    make_trainer().train(3, loader(bad=True), eval_data=loader(), callbacks=callbacks, max_steps=8)
    train(tracker.log(), folder=tmp_path)
    run = assert_holds_each_step_once(tracker)
    assert run.values["provisional/eval/acc"] == [(8, said.scores[-1]["acc"])]


def losses_in(tracker):
    """The losses of the run that goes on, and those of the abandoned runs."""
    runs = tracker.runs()
    (current,) = [run for run in runs if not run.abandoned]
    return current, [run.values["train/loss"] for run in runs if run.abandoned]


def test_after_going_back_the_run_has_only_the_steps_that_led_to_its_end(tracker, tmp_path):
    losses, earlier = {}, []
    note = Calls("on_step_end", lambda _, result: losses.update({result.step: result.loss}))
    for lr, epochs in ((0.1, 3), (0.02, 3), (0.02, 2)):  # The last repeats steps, and ends sooner.
        for later in (tmp_path / "saved").glob("step-0000001[28]"):
            shutil.rmtree(later)
        earlier.append(list(losses.items()))
        trainer = make_trainer()
        trainer.set_lr_schedule(lambda _, lr=lr: lr)
        callbacks = [ts.Checkpoint(tmp_path / "saved"), Figures(), note, tracker.log(name="a")]
        trainer.train(epochs, loader(), callbacks=callbacks)
    current, abandoned = losses_in(tracker)
    assert current.values["train/loss"] == list(losses.items())[:12]
    assert current.values["terms/epochs"] == [(6, 1), (12, 2)]
    assert (current.name, current.finished, current.settings["amp_level"]) == ("a", True, "O0")
    assert sorted(abandoned) == sorted(earlier[1:]) and earlier[1] != earlier[2]
    if isinstance(tracker, trackers.MLflow):
        assert [step for step, _ in current.images["grey"]] == [6, 12]


def test_mlflow_needs_no_server_and_refuses_a_database_it_cannot_use(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "sqlalchemy", None)
    with monkeypatch.context() as patch:
        patch.delenv("MLFLOW_ALLOW_FILE_STORE")
        train(ts.MLflowLog("tests"))
    assert_holds_each_step_once(trackers.MLflow(tmp_path / "mlruns"))
    with pytest.raises(ts.InputError, match="pip install sqlalchemy"):
        ts.MLflowLog("tests", "sqlite:///mlflow.db")


def test_a_client_that_dies_is_started_again_even_at_the_end(tracker):
    log, before = tracker.log(), set(psutil.Process().children())

    def kill():
        wait_until(lambda: not log._entries)
        (sender,) = set(psutil.Process().children()) - before
        for process in sender.children() or [sender]:  # W&B's client has a service of its own.
            process.kill()
            wait_until(lambda: not is_running(process.pid))  # noqa: B023

    train(log, at_step(18, kill))
    assert_holds_each_step_once(tracker)


def test_steps_that_a_tracker_missed_reach_it_after_a_resume(mlflow, tmp_path, caplog):
    mlflow.folder.touch()  # A file where its store belongs.
    with pytest.raises(Crash):
        train(mlflow.log(), CrashAt(14), folder=tmp_path)
    assert "MLflow has not received 13 steps." in warnings_in(caplog)
    mlflow.folder.unlink()
    train(mlflow.log(), folder=tmp_path)
    assert_holds_each_step_once(mlflow)


def test_a_tracker_that_comes_back_gets_all_steps_and_costs_one_warning(mlflow, caplog):
    def come_back():
        wait_for_failed_tries(log, 3)
        mlflow.folder.unlink()

    mlflow.folder.touch()
    train(log := mlflow.log(), at_step(8, come_back))
    (warning,) = warnings_in(caplog)
    assert warning.startswith("Logging to MLflow has failed, and training goes on")
    assert_holds_each_step_once(mlflow)


@pytest.mark.parametrize("server", ["refuses", "is silent"])
def test_a_server_that_is_down_changes_no_weight_and_its_password_is_not_shown(
    server, monkeypatch, caplog
):
    caplog.set_level(logging.INFO)
    threads, children = set(threading.enumerate()), set(psutil.Process().children())
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        if server == "is silent":
            listener.listen()
            monkeypatch.setattr(uploader, "ANSWER_SECONDS", 0.5)
        uri = f"http://me:hunter2@127.0.0.1:{listener.getsockname()[1]}"
        trainer = train(ts.MLflowLog("tests", uri))
    assert_identical(trainer.network.state_dict(), train().network.state_dict())
    assert "has not received 18 steps" in warnings_in(caplog)[-1]
    assert "hunter2" not in caplog.text
    if server == "refuses":
        assert warnings_in(caplog)[0].endswith(f"{uri.partition('@')[2]}: Connection refused.")
    assert set(psutil.Process().children()) <= children
    wait_until(lambda: set(threading.enumerate()) <= threads)


def test_a_long_outage_drops_the_oldest_steps_and_says_so(mlflow, monkeypatch, caplog):
    def come_back():
        wait_for_failed_tries(log, 1)  # A try that began earlier may hold steps dropped since.
        mlflow.folder.unlink()

    monkeypatch.setattr(entry_queue, "MAX_BYTES", 3000)
    mlflow.folder.touch()
    train(log := mlflow.log(), at_step(18, come_back))
    steps = [step for step, _ in mlflow.runs()[0].values["train/loss"]]
    assert steps[0] > 1 and steps == list(range(steps[0], 19))
    assert "MLflow is too far behind, and will lack some steps." in warnings_in(caplog)


def test_train_again_carries_on_and_a_new_trainer_starts_a_run(mlflow):
    log = mlflow.log(every_steps=4)
    trainer = train(log, epochs=1)
    trainer.train(2, loader(bad=True), callbacks=[log])
    train(log, epochs=1)
    steps = sorted([step for step, _ in run.values["train/loss"]] for run in mlflow.runs())
    assert steps == [[3, 4], [3, 4, 8, 9, 12]]


def test_names_and_values_that_mlflow_refuses_cost_no_step(mlflow, monkeypatch, caplog):
    monkeypatch.setattr(mlflow_run, "METRICS_IN_A_REQUEST", 5)

    def log(trainer, result):
        for number in range(3 if result.step == 2 else 0):
            trainer.log(f"n{number}", number)
        trainer.log("../IoU@0.5 (größe)", torch.inf)

    train(mlflow.log(settings={"a=b": "x" * 9000}), Calls("on_step_end", log), epochs=1)
    (run,) = mlflow.runs()
    assert run.values["terms/n2"] == [(2, 2)]
    assert [step for step, _ in run.values["terms/_/IoU_0.5 _größe_"]] == [1, 2, 3, 4, 5, 6]
    assert not warnings_in(caplog)


def test_a_recipe_logs_to_both_and_a_changed_setting_is_shown(mlflow, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow.uri)
    command = ["train", "classify", *TINY, "--data", write_splits(tmp_path / "data")]
    command += ["mlflow.experiment=tests", "wandb.project=tests", "--out", tmp_path / "mine"]
    truestep(*command, "epochs=1")
    output = truestep(*command, "epochs=2").text
    assert "MLflow run: mine" in output and "W&B run: " in output
    (in_mlflow,), (in_wandb,) = mlflow.runs(), trackers.Wandb(mlflow.folder).runs()
    steps = [step for step, _ in in_mlflow.values["train/loss"]]
    assert steps == list(range(1, len(steps) + 1)) and in_mlflow.values["train/epoch"][-1][1] == 2
    assert in_wandb.values["train/loss"] == in_mlflow.values["train/loss"]
    assert (in_mlflow.settings["epochs"], in_mlflow.settings["changed.epochs"]) == ("1", "2")
    assert (in_wandb.name, in_wandb.settings["epochs"]) == ("mine", 2)


def test_mistakes_are_refused_before_training(tracker, monkeypatch):
    kind = type(tracker.log())
    with pytest.raises(ts.InputError, match="must be a name"):
        kind(" ")
    monkeypatch.setitem(sys.modules, kind.package, None)
    with pytest.raises(ts.InputError, match=rf"truestep\[{kind.package}\]"):
        kind("tests")
