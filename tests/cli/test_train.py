import json
import signal
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

import truestep as ts
from support.command import refusal, summary, truestep
from support.picture_folders import TINY, write_splits
from truestep.recipes.runner.plan import make_plan


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def command(tmp_path, run):
    """Three steps an epoch."""
    data = write_splits(tmp_path / "data")
    return ("train", "classify", *TINY, "epochs=2", "--data", data, "--out", run)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def logged_steps(run):
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [row for row in rows if row["event"] == "step"]


def test_help_and_version_do_not_import_torch():
    code = "import sys, runpy; sys.modules['torch'] = None\n"
    code += "runpy.run_module('truestep', run_name='__main__')"
    for option, wanted in (("--help", "predict"), ("--version", f"truestep {ts.__version__}")):
        done = subprocess.run([sys.executable, "-c", code, option], capture_output=True, text=True)
        assert (done.returncode, wanted in done.stdout) == (0, True), done.stderr


def test_recipes_lists_every_recipe_and_preset():
    listing = truestep("recipes").out
    for name in ("demo", "classify", "thor", "fewshot", "translate-gru", "segment", "dpn92"):
        assert name in listing


def test_a_run_fills_its_folder_and_then_stays_as_it_is(command, run):
    assert f"Report: {run / 'report.html'}" in truestep(*command).out
    facts = summary(run)
    assert (facts["format_version"], facts["epoch"], facts["step"]) == (2, 2, 6)
    assert facts["versions"]["truestep"] == ts.__version__
    assert make_plan(str(run / "config.yaml")).settings.model == "cnn"
    before = contents(run)
    again = truestep(*command, "lr=0.5").text
    assert "already finished" in again
    assert "not changed: lr from 0.01 to 0.5" in again
    assert contents(run) == before


def test_the_same_command_finds_its_folder_and_more_epochs_go_on(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    truestep(*command[:-2])
    assert "Changed epochs from 2 to 3" in truestep(*command[:-2], "epochs=3").text
    [run] = (tmp_path / "runs").iterdir()
    assert [row["step"] for row in logged_steps(run)] == list(range(1, 10))
    assert [epoch["epoch"] for epoch in summary(run)["history"]] == [1, 2, 3]


def test_max_steps_scores_the_run_and_leaves_the_schedule(command, run, tmp_path):
    truestep(*command, "--max-steps", 4)
    assert (summary(run)["step"], "top_1_accuracy" in summary(run)["eval"]) == (4, True)
    assert "<td>cut short</td>" in (run / "report.html").read_text()
    assert "already done 4 steps" in truestep(*command, "--max-steps", 4).text
    truestep(*command)
    assert "<td>finished</td>" in (run / "report.html").read_text()
    truestep(*command[:-1], tmp_path / "whole")
    assert summary(run)["eval"] == summary(tmp_path / "whole")["eval"]


def test_a_changed_setting_is_applied_or_refused_by_name(command, run):
    command = (*command, "schedule=constant", "warmup_epochs=0")
    truestep(*command, "--max-steps", 2)
    before = contents(run)
    assert "can't change optimizer from" in refusal(*command, "optimizer=sgd")
    assert "is a run of classify, not of demo" in refusal("train", "demo", "--out", run)
    assert contents(run) == before
    assert "Changed lr from 0.01 to 0.002" in truestep(*command, "lr=0.002").text
    assert [row["lr"] for row in logged_steps(run)] == pytest.approx([0.01] * 2 + [0.002] * 4)
    assert make_plan(str(run / "config.yaml")).settings.lr == 0.002


def test_other_classes_are_refused_on_resume(command, tmp_path):
    truestep(*command, "--max-steps", 1)
    for split in ("train", "val"):
        (tmp_path / "data" / split / "red").rename(tmp_path / "data" / split / "amber")
    assert "differ from the run's in ['amber', 'red']" in refusal(*command)


def test_a_run_that_stopped_early_stays_stopped(command, run):
    command = (*command, "epochs=9", "early_stopping={patience: 1, min_delta: 100}")
    truestep(*command)
    assert (summary(run)["epoch"], summary(run)["stopped"]) == (2, True)
    assert "stopped early" in truestep(*command).text


def test_a_stopped_run_that_got_more_patience_resumes_after_a_signal(command, run, monkeypatch):
    command = (*command, "epochs=4", "early_stopping={patience: 1, min_delta: 100}")
    truestep(*command)
    with monkeypatch.context() as patch:
        patch.setattr(
            ts.ProgressBar, "on_epoch_end", lambda *_: signal.raise_signal(signal.SIGTERM)
        )
        truestep(*command, "early_stopping.patience=9", status=143)
    truestep(*command, "early_stopping.patience=9")
    assert (summary(run)["epoch"], summary(run)["stopped"]) == (4, False)


def test_the_users_files_are_left_alone(command, run):
    run.mkdir()
    (run / "notes.txt").write_text("mine")
    (run / "config.yaml").write_text("mine: too")
    before = contents(run)
    assert "holds config.yaml" in refusal(*command)
    assert contents(run) == before
    (run / "config.yaml").unlink()
    refusal(*command, "auto_augment=none-such")
    assert [path.name for path in run.iterdir()] == ["notes.txt"]
    truestep(*command)
    assert (run / "notes.txt").read_text() == "mine"


def test_a_dry_run_shows_the_settings_and_writes_nothing(command, run):
    shown = truestep(*command, "amp_level=o2", "--dry-run").out
    assert "amp_level: O2" in shown
    assert "with 3 classes" in shown
    assert not run.exists()


def test_a_mistake_in_a_loader_worker_has_no_traceback(command, tmp_path):
    cut = tmp_path / "data/train/red/3.png"
    cut.write_bytes(cut.read_bytes()[:100])
    message = refusal(*command, "workers=1", "check_images=false", "max_bad_pictures=0")
    assert message.splitlines()[-1].startswith(f"error: {cut} can't be read")


def test_a_run_that_only_skips_says_why(command):
    assert "skip" in refusal(*command, "std=[1e-30,1e-30,1e-30]", "max_consecutive_skips=2")


def test_other_mistakes_exit_with_2(command, tmp_path):
    assert "is not a setting" in refusal(*command, "lr")
    assert "none.yaml: No such file" in refusal("train", tmp_path / "none.yaml")
    assert "Add --data" in refusal("train", "classify", "--out", tmp_path / "a")
    assert "is a file" in refusal(*command[:-1], tmp_path / "data/val/red/0.png")
    assert "--nproc" in refusal(*command, "--nproc", 0)


def test_advice_is_in_the_commands_own_words(command, tmp_path):
    save_file({"conv1.weight": torch.zeros(32, 3, 3, 3)}, tmp_path / "part.safetensors")
    message = refusal(*command, f"pretrained={tmp_path / 'part.safetensors'}")
    assert "does not fit" in message and "strict" not in message
    assert "without clip_grad=true" in truestep(*command, "clip_value=3", "--dry-run").err


def test_control_codes_in_names_are_shown_as_text(tmp_path):
    message = refusal("train", "classify", "--data", "\x1b[2J[bold]", "--out", tmp_path / "a")
    assert "\\x1b[2J[bold]" in message
