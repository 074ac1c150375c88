"""`truestep resume`, branches, and the `--step` of the commands that use a run."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import truestep as ts
from support.command import refusal, summary, truestep
from support.picture_folders import TINY, write_classes
from truestep.checkpoint import read_weights
from truestep.recipes.config.yaml_file import read_yaml


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A finished run of three epochs of three steps, which has a holdout and keeps step 4."""
    data, run = write_classes(tmp_path_factory.mktemp("data"), 9), tmp_path_factory.mktemp("run")
    keys = "epochs=3", "ema=true", "hflip=0.25", "checkpoint.keep_every_steps=4"
    truestep("train", "classify", *TINY, *keys, "--data", data, "--out", run)
    return run


@pytest.fixture
def run(original, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Path(shutil.copytree(original, "run"))


def contents(folder):
    return {p: (p.is_file() and p.read_bytes(), p.stat().st_mtime_ns) for p in folder.rglob("*")}


def config(run):
    return read_yaml(Path(run, "config.yaml")).values


def logged_steps(run):
    rows = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    return [row for row in rows if row["event"] == "step"]


def saved_steps(run):
    return sorted(int(path.name[5:]) for path in Path(run).glob("checkpoints/step-*"))


def assert_same_bits(one, other):
    for ema in (False, True):
        weights = (read_weights(run, ema=ema) for run in (one, other))
        torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_only_the_named_settings_change_and_max_steps_holds_for_one_command(run):
    before = config(run)
    assert "already finished" in truestep("resume", run).err
    assert "can't change optimizer" in refusal("resume", run, "optimizer=sgd")
    truestep("resume", run, "epochs=4", "--max-steps", 10)
    assert (config(run), summary(run)["step"]) == (before | {"epochs": 4}, 10)
    truestep("resume", run)
    assert [row["step"] for row in logged_steps(run)] == list(range(1, 13))


def test_a_branch_without_changes_ends_on_its_parents_bits_and_leaves_it_alone(run):
    before, command = contents(run), ("resume", run, "--step", 4, "--out", "branch")
    assert "as a branch" in truestep(*command, "--dry-run").out
    truestep(*command, "--max-steps", 5)
    truestep(*command)
    assert contents(run) == before
    assert_same_bits("branch", run)
    assert config("branch") == config(run)
    assert summary(Path("branch"))["eval"] == summary(run)["eval"]
    losses = [[row["loss"] for row in logged_steps(each)] for each in ("branch", run)]
    assert losses[0] == losses[1][4:]
    record = json.loads(Path("branch/parent.json").read_text())
    assert (record["run"], record["step"]) == ("../run", 4)
    explained = json.loads(truestep("explain", "branch", "--step", 5, "--json").out)
    assert explained["loss"] == losses[0][0]


def test_a_branch_takes_the_settings_of_its_step_and_the_present_place_of_the_data(run):
    first, data = config(run), shutil.copytree(config(run)["data"], Path("data").resolve())
    truestep(
        "resume",
        run,
        "epochs=4",
        "lr=0.5",
        "checkpoint.keep=null",
        "--data",
        data,
        "--max-steps",
        10,
    )
    truestep("resume", run, "hflip=0", "--max-steps", 11)
    truestep("resume", run, "hflip=1", "--data", data.rename("moved"))
    assert (
        "change the run's"
        not in truestep("resume", run, "--step", 8, "--out", "a", "--dry-run").out
    )
    truestep("resume", run, "--step", 8, "--out", "a")
    assert config("a") == first | {"data": str(Path("moved").resolve())}
    assert_same_bits("a", run / "checkpoints/step-00000009")
    truestep("resume", run, "--step", 10, "--out", "b", "--max-steps", 11)
    assert config("b") == config(run) | {"hflip": 0}
    assert_same_bits("b", run / "checkpoints/step-00000011")
    assert not list(Path().glob("[ab]/config.*.yaml"))

    for step in (10, 11, 12):  # Steps that are taken again have the latest settings.
        shutil.rmtree(run / f"checkpoints/step-{step:08d}")
    truestep("resume", run, "--max-steps", 10)
    assert [path.name for path in run.glob("config.*.yaml")] == ["config.until-9.yaml"]


def test_a_branch_that_died_before_its_first_checkpoint_goes_on_from_its_moved_parent(run):
    class Crash(Exception):
        pass

    def crash(*_):
        raise Crash

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Crash):
        patch.setattr(ts.ProgressBar, "on_step_end", crash)
        truestep("resume", run, "--step", 8, "--out", "branch")
    run.rename("moved")
    assert "resume PARENT --out branch" in refusal("resume", "branch")
    truestep("resume", "moved", "--out", "branch")
    assert [row["step"] for row in logged_steps("branch")] == [9]
    assert_same_bits("branch", "moved")


def test_a_branch_that_cannot_be_made_leaves_nothing(run, original):
    before = contents(run), contents(original)
    assert "Add --out NEW" in refusal("resume", run, "--step", 4)
    for out in (run, original):
        assert "no branch of run" in refusal("resume", run, "--step", 4, "--out", out)
    assert "can't change model" in refusal("resume", run, "--out", "new", "model=cnn_nobn")
    assert "does not exist" in refusal("resume", run, "--out", "new", "--data", "absent")
    for command in (["resume", "--out", "new"], ["eval"], ["predict", "a"], ["export", "a.pt"]):
        said = refusal(command[0], run, *command[1:], "--step", 5)
        assert "no checkpoint of step 5. It has steps 4, 6, 8, 9." in said
    assert "not both" in refusal("eval", run, "--step", 4, "--best")
    assert list(Path().iterdir()) == [run] and (contents(run), contents(original)) == before


def test_a_step_chooses_the_weights(run):
    truestep("export", run, "early.safetensors", "--step", 4, "--no-ema")
    expected = read_weights(run / "checkpoints/step-00000004")
    torch.testing.assert_close(load_file("early.safetensors"), expected, rtol=0, atol=0)
    scores = json.loads(truestep("eval", run, "--step", 6, "--json").out)
    assert scores == summary(run)["history"][1]["eval"] != summary(run)["eval"]


def test_keys_that_were_left_out_spare_what_was_kept_and_given_ones_apply(run):
    data = config(run)["data"]
    again = "train", "classify", *TINY, "ema=true", "--data", data, "--out", run
    truestep("resume", run, "epochs=5", "checkpoint.keep=null")
    truestep(*again, "epochs=6", "checkpoint.background=false")
    truestep("resume", run, "epochs=7")
    assert saved_steps(run) == [4, 6, 8, 9, 12, 15, 18, 21]
    truestep("resume", run, "epochs=9", "checkpoint.keep=3", "--max-steps", 24)
    truestep("resume", run)
    assert saved_steps(run) == [4, 8, 12, 21, 24, 27]
