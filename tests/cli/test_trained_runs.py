import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from support.command import refusal, summary, truestep
from support.picture_folders import TINY, write_splits
from truestep.recipes.classify.models import small_cnn


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_splits(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    run = tmp_path_factory.mktemp("run")
    averaging = ("ema=true", "ema_decay=0.5", "ema_ramp_updates=0")
    truestep("train", "classify", *TINY, *averaging, "epochs=4", "--data", data, "--out", run)
    return run


def scores(*arguments):
    return json.loads(truestep("eval", *arguments, "--json").out)


def test_eval_repeats_the_runs_scores(run):
    assert scores(run) == pytest.approx(summary(run)["eval"])
    assert scores(run, "--no-ema")["loss"] != pytest.approx(summary(run)["eval"]["loss"])


def test_eval_takes_other_data_but_no_other_model(run, tmp_path):
    other = write_splits(tmp_path)
    (other / "val/red").rename(other / "swap")
    (other / "val/blue").rename(other / "val/red")
    (other / "swap").rename(other / "val/blue")
    swapped = scores(run, "--data", other)
    assert swapped["top_1_accuracy"] == pytest.approx(1 / 3)
    assert scores(run, "--data", other / "val") == swapped
    shutil.rmtree(other / "train")
    assert scores(run, "--data", other) == swapped
    assert "can't change model" in refusal("eval", run, "model=resnet18")


def test_predict_names_the_class_of_files_and_folders(run, data):
    lines = truestep("predict", run, data / "val/red/0.png", data / "val/blue").out.splitlines()
    assert [line.split("\t")[1] for line in lines] == ["red", "blue", "blue", "blue"]
    assert "nothing.png does not exist" in refusal("predict", run, "nothing.png")


def test_exported_weights_are_a_plain_state_dict(run, tmp_path):
    truestep("export", run, tmp_path / "average.safetensors")
    truestep("export", run, tmp_path / "average.pt", "--ema")
    truestep("export", run, tmp_path / "raw.pt", "--no-ema")
    average = load_file(tmp_path / "average.safetensors")
    raw = torch.load(tmp_path / "raw.pt", weights_only=True)
    for weights in (average, raw):
        small_cnn(3, image_size=8).load_state_dict(weights, strict=True)
    assert b"truestep" not in (tmp_path / "raw.pt").read_bytes()
    torch.testing.assert_close(torch.load(tmp_path / "average.pt"), average, rtol=0, atol=0)
    assert not raw["head.weight"].equal(average["head.weight"])
    assert "must end in" in refusal("export", run, tmp_path / "weights.h5")


def test_use_best_scores_the_best_checkpoint(data, tmp_path):
    worst = "checkpoint={best: loss, best_mode: max, use_best: true}"
    truestep("train", "classify", *TINY, worst, "epochs=3", "--data", data, "--out", tmp_path)
    losses = [epoch["eval"]["loss"] for epoch in summary(tmp_path)["history"]]
    assert max(losses) > losses[-1]
    assert summary(tmp_path)["eval"]["loss"] == pytest.approx(max(losses))
    assert scores(tmp_path)["loss"] == pytest.approx(max(losses))
    assert scores(tmp_path, "--last")["loss"] == pytest.approx(losses[-1])


def test_what_is_not_a_whole_run_is_refused(run, tmp_path):
    assert "is not a run folder" in refusal("eval", tmp_path)
    copy = shutil.copytree(run, tmp_path / "copy", ignore=shutil.ignore_patterns("step-*"))
    assert "checkpoint" in refusal("eval", copy)


def test_a_run_folder_of_version_1_opens_and_goes_on(data, tmp_path):
    run = shutil.copytree(Path(__file__).parent / "run_v1", tmp_path / "run")
    assert scores(run, "--data", data) == pytest.approx(summary(run)["eval"], rel=1e-4)
    assert truestep("predict", run, data / "val/green/0.png").out.split("\t")[1] == "green"
    truestep("train", run / "config.yaml", "epochs=5", "--data", data, "--out", run)
    assert [epoch["epoch"] for epoch in summary(run)["history"]] == [1, 2, 3, 4, 5]
