import multiprocessing
import os
import signal
import sys

import pytest
import torch

import truestep as ts
from support.logged_runs import (
    BAD_STEP,
    Crash,
    CrashAt,
    Results,
    loader,
    make_trainer,
    read_rows,
)
from truestep.callbacks.row_file import RowFile
from truestep.report.runs import read_run

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def train(folder, epochs=3, extra=(), log=None, metrics=("acc",), **options):
    log = log or ts.JsonLinesLog(folder / "metrics.jsonl")
    checkpoint = ts.Checkpoint(folder / "checkpoints", every_steps=4, background=False)
    trainer = make_trainer(metrics=metrics, **options)
    trainer.train(epochs, loader(bad=True), eval_data=loader(), callbacks=[checkpoint, log, *extra])
    return trainer


def story(folder):
    """The rows without their times, and without the starts."""
    keys = ("event", "step", "epoch", "loss", "lr", "skipped", "eval")
    rows = read_rows(folder / "metrics.jsonl")
    return [[row.get(key) for key in keys] for row in rows if "versions" not in row]


def starts(folder):
    return [row for row in read_rows(folder / "metrics.jsonl") if "versions" in row]


def in_child(function):
    process = multiprocessing.get_context("fork").Process(target=function)
    process.start()
    process.join(60)
    process.kill()
    return process.exitcode


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("unbroken"))
    return story(folder)


def test_the_log_holds_what_the_trainer_reported(tmp_path):
    trainer = train(tmp_path, epochs=2, extra=[said := Results()])
    rows = read_rows(tmp_path / "metrics.jsonl")
    assert [row["event"] for row in rows] == ["start", *(["step"] * 6 + ["eval", "epoch"]) * 2]
    assert rows[0]["versions"]["torch"] == torch.__version__
    assert rows[0]["settings"].keys() == trainer.settings.keys()
    assert rows[0]["total_steps"] == 12

    steps = [row for row in rows if "loss" in row]
    assert [row["step"] for row in steps] == list(range(1, 13))
    for row, result in zip(steps, said.steps, strict=True):
        assert row["skipped"] == (row["step"] % 6 == BAD_STEP)
        assert row["loss"] == (None if row["skipped"] else result.loss)
        assert (row["lr"], row["samples"]) == (result.lr, 8)
        assert 0 <= row["data_seconds"] <= row["seconds"]
    assert [row["eval"] for row in rows if row["event"] == "eval"] == said.scores
    assert rows[-1]["train"]["loss"] == trainer.history[-1]["loss"]


@pytest.mark.parametrize(
    ("hook", "step"),
    [
        ("on_step_end", 2),
        ("on_step_end", 11),
        ("on_step_settled", 8),
        ("on_eval_end", 6),
        ("on_epoch_end", 12),
        ("on_step_settled", 12),
    ],
)
def test_no_row_is_repeated_or_missing_after_a_kill(tmp_path, unbroken, hook, step):
    def kill(self, trainer, *_):
        if trainer.global_step == step:
            os.kill(os.getpid(), signal.SIGKILL)

    killer = type("Kill", (ts.Callback,), {hook: kill})()
    assert in_child(lambda: train(tmp_path, extra=[killer])) == -signal.SIGKILL
    with (tmp_path / "metrics.jsonl").open("ab") as log:
        log.write(b'{"event":"step","step":1')
    train(tmp_path)
    assert story(tmp_path) == unbroken


def test_an_evaluation_that_is_run_again_is_logged_once(tmp_path, unbroken):
    def interrupt(output, target):
        signal.raise_signal(signal.SIGTERM)
        return output.argmax(1) == target

    assert in_child(lambda: train(tmp_path, metrics={"acc": interrupt})) == 143
    with pytest.raises(Crash):
        train(tmp_path, extra=[CrashAt(7)])
    train(tmp_path)
    assert story(tmp_path) == unbroken


def test_a_resume_is_recorded_with_its_settings(tmp_path):
    train(tmp_path, epochs=1)
    train(tmp_path, epochs=2, max_consecutive_skips=7)
    first, second = starts(tmp_path)
    assert (first["event"], second["event"], second["step"]) == ("start", "resume", 6)
    assert [row["settings"]["max_consecutive_skips"] for row in (first, second)] == [25, 7]


def test_starting_a_finished_run_changes_no_log(tmp_path):
    def logs():
        paths = [tmp_path / "metrics.jsonl", *(tmp_path / "board").iterdir()]
        return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in paths}

    train(tmp_path, extra=[ts.TensorBoardLog(tmp_path / "board")])
    before = logs()
    train(tmp_path, extra=[ts.TensorBoardLog(tmp_path / "board")])
    assert logs() == before


def test_a_file_cut_at_any_byte_reopens_at_a_whole_row(tmp_path):
    path = tmp_path / "log.jsonl"
    file = RowFile(path, 0)
    for step in (1, 2, 3, 4):
        file.write("step", {"step": step, "note": "é\n"})
    file.close()
    whole = path.read_bytes()
    for size in range(len(whole) + 1):
        # After a power cut, a file's last block may be zeros.
        path.write_bytes(whole[:size] + b"\0" * (8 if size > 20 else 0))
        RowFile(path, 3).close()
        assert [row["step"] for row in read_rows(path)] == [1, 2, 3][: whole[:size].count(b"\n")]


def test_someone_elses_file_is_refused_and_kept(tmp_path):
    (tmp_path / "metrics.jsonl").write_text("my notes\n")
    with pytest.raises(ts.InputError, match="not a truestep log"):
        train(tmp_path)
    assert (tmp_path / "metrics.jsonl").read_text() == "my notes\n"
    with pytest.raises(ts.InputError, match=r"Can't write the log .*directory"):
        train(tmp_path / "other", log=ts.JsonLinesLog(tmp_path))


def test_results_wait_in_order_until_the_device_has_finished_them(tmp_path, monkeypatch):
    """Here the device is always two steps behind the host."""
    trainer, reads, as_dict = make_trainer(), [], ts.StepResult.as_dict

    def read(result):
        reads.append((result.step, trainer.global_step))
        return as_dict(result)

    late = property(lambda result: result.step <= trainer.global_step - 2)
    monkeypatch.setattr(ts.StepResult, "ready", late)
    monkeypatch.setattr(ts.StepResult, "as_dict", read)
    trainer.train(1, loader(), callbacks=[ts.JsonLinesLog(tmp_path / "log.jsonl")])
    assert reads == [(1, 3), (2, 4), (3, 5), (4, 6), (5, 6), (6, 6)]


def test_tensorboard_shows_each_step_once_after_a_resume(tmp_path, unbroken):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    with pytest.raises(Crash):
        train(tmp_path, extra=[ts.TensorBoardLog(tmp_path / "board"), CrashAt(11)])
    # TensorBoard reads files in the order of their names, which only count whole seconds.
    (first,) = (tmp_path / "board").iterdir()
    first.rename(first.with_name("events.out.tfevents.0"))
    train(tmp_path, extra=[ts.TensorBoardLog(tmp_path / "board")])

    events = EventAccumulator(str(tmp_path / "board")).Reload()
    losses = {row[1]: row[3] for row in unbroken if row[0] == "step"}
    assert [point.step for point in events.Scalars("train/loss")] == list(losses)
    assert events.Scalars("train/loss")[-1].value == pytest.approx(losses[18])
    assert [point.step for point in events.Scalars("eval/acc")] == [6, 12, 18]


def test_tensorboard_and_the_report_drop_a_provisional_score(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    board, log = tmp_path / "board", tmp_path / "metrics.jsonl"
    for max_steps, scored in ((8, [6, 8]), (None, [6, 12])):
        callbacks = [ts.JsonLinesLog(log), ts.TensorBoardLog(board), ts.Checkpoint(tmp_path / "c")]
        trainer = make_trainer()
        trainer.train(2, loader(), eval_data=loader(), callbacks=callbacks, max_steps=max_steps)
        assert [step for step, _ in read_run(log).evaluations] == scored
        if max_steps:
            next(board.iterdir()).rename(board / "events.out.tfevents.0")
    events = EventAccumulator(str(board)).Reload()
    assert [point.step for point in events.Scalars("eval/acc")] == [6, 12]
    assert [point.step for point in events.Scalars("provisional/eval/acc")] == [8]


def test_tensorboard_names_its_extra_when_missing(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(ts.InputError, match=r"truestep\[tensorboard\]"):
        ts.TensorBoardLog(tmp_path)
