import base64
import io
import itertools
import json
import math
import re
import shutil
import sys

import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn
from torchvision.transforms.functional import normalize

from support.command import findings, onnx_alone, refusal, summary, truestep
from support.picture_folders import COLOURS, TINY, write_splits
from truestep.recipes.classify.models import small_cnn
from truestep.recipes.runner.trained import TrainedRun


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
    shutil.rmtree(other / "val/blue")
    assert scores(run, "--data", other)["top_1_accuracy"] == 0.5
    assert "can't change model" in refusal("eval", run, "model=resnet18")


def test_predict_names_the_class_of_files_and_folders(run, data):
    lines = truestep("predict", run, data / "val/red/0.png", data / "val/blue").out.splitlines()
    assert [line.split("\t")[1] for line in lines] == ["red", "blue", "blue", "blue"]
    assert "nothing.png does not exist" in refusal("predict", run, data, "nothing.png")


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


def predictions(*arguments):
    return [json.loads(line) for line in truestep("predict", *arguments, "--json").out.splitlines()]


def test_predict_ranks_classes_goes_past_a_bad_picture_and_writes_out(run, data, tmp_path):
    (tmp_path / "bad.png").write_text("<html>")
    inputs = tmp_path / "bad.png", data / "val/red/0.png"
    said = truestep("predict", run, *inputs, "--top-k", 2, "--out", tmp_path / "out")
    assert "bad.png is not a picture" in said.err
    assert (tmp_path / "out/predictions.txt").read_text() == said.out
    [found] = predictions(run, *inputs, "--top-k", 9, "--out", tmp_path / "out.json")
    assert json.loads((tmp_path / "out.json").read_text()) == [found]
    chances = [entry["probability"] for entry in found["top"]]
    assert (sum(chances), chances) == (pytest.approx(1), sorted(chances, reverse=True))
    assert said.out.split("\t")[1::2] == ["red", found["top"][1]["label"]]
    assert (found["input"], found["label"]) == (str(inputs[1]), "red")


def test_predict_reads_names_from_standard_input(run, data, monkeypatch):
    piped = f"{data}/val/red/0.png\r\n\n{data}/val/blue/0.png".encode("utf-8-sig")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(piped)))
    assert [found["label"] for found in predictions(run)] == ["red", "blue"]
    assert "nothing to predict" in refusal("predict", run, "-")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("é.png".encode("cp1252"))))
    assert "not UTF-8" in refusal("predict", run, "-")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"a.png\rb.png\r")))
    assert "CR alone" in refusal("predict", run, "-")


def test_onnxruntime_alone_gives_the_runs_predictions(run, data, tmp_path):
    truestep("export", run, tmp_path / "model.onnx")
    expected = predictions(run, data / "val", "--top-k", 3)
    classes, logits = onnx_alone(tmp_path / "model.onnx", [found["input"] for found in expected])
    for found, chances in zip(expected, logits.softmax(1).tolist(), strict=True):
        ours = {entry["label"]: entry["probability"] for entry in found["top"]}
        assert dict(zip(classes, chances, strict=True)) == pytest.approx(ours, abs=1e-5)


def test_a_program_normalises_and_weights_carry_the_same_metadata(run, tmp_path):
    truestep("export", run, tmp_path / "model.pt2")
    truestep("export", run, tmp_path / "model.safetensors")
    assert b"deployment.py" not in (tmp_path / "model.pt2").read_bytes()
    files = {"metadata.json": ""}
    program = torch.export.load(tmp_path / "model.pt2", extra_files=files).module()
    metadata = json.loads(files["metadata.json"])
    with safe_open(tmp_path / "model.safetensors", "pt") as file:
        assert json.loads(file.metadata()["classes"]) == metadata["classes"] == list(COLOURS)
        steps = json.loads(file.metadata()["preprocessing"])
    network, pixels = small_cnn(3, image_size=8).eval(), torch.rand(5, 3, 8, 8)
    network.load_state_dict(load_file(tmp_path / "model.safetensors"))
    torch.testing.assert_close(
        program(pixels), network(normalize(pixels, steps["mean"], steps["std"]))
    )


def test_an_export_that_differs_from_the_run_is_not_written(run, tmp_path, monkeypatch):
    calls = itertools.count()
    monkeypatch.setattr(nn.Flatten, "forward", lambda _, maps: maps.flatten(1) + next(calls))
    (tmp_path / "model.pt2").write_text("an earlier export")
    assert "differ from the run's" in refusal("export", run, tmp_path / "model.pt2")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["an earlier export"]


def test_without_its_packages_onnx_names_the_extra(run, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert '"path/to/truestep[onnx]"' in refusal("export", run, tmp_path / "model.onnx")


def test_the_report_leads_with_the_mistakes(tmp_path):
    data, run = write_splits(tmp_path / "data"), tmp_path / "run"
    (data / "val/red/0.png").rename(data / "val/blue/mislabelled.png")
    truestep("train", "classify", *TINY, "epochs=4", "--data", data, "--out", run)
    found = findings(run)
    assert found["Confusion matrix"]["counts"] == [[3, 0, 1], [0, 3, 0], [0, 0, 2]]
    assert found["Scores by class"]["rows"][:2] == [
        ["red", 2, pytest.approx(2 / 3), 1, 0.8],
        ["blue", 4, 1, 0.75, pytest.approx(6 / 7)],
    ]
    [worst] = found["Worst mistakes"]["pictures"]
    assert re.fullmatch(r"blue\n→ red \(\d+%\)\nval/blue/mislabelled.png", worst["caption"])
    for shown in found["An augmented batch"]["pictures"]:
        pixel = Image.open(io.BytesIO(base64.b64decode(shown["png"]))).getpixel((4, 4))
        assert pixel == pytest.approx(COLOURS[shown["caption"]], abs=31)
    page = (run / "report.html").read_text()
    assert page.index("Confusion matrix") < page.index(worst["png"]) < page.index("<h2>Loss")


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


def test_scores_that_json_lacks_are_printed_as_null(run, monkeypatch):
    monkeypatch.setattr(TrainedRun, "score", lambda _: {"loss": math.nan, "iou": [1, math.inf]})
    assert json.loads(truestep("eval", run, "--json").out) == {"loss": None, "iou": [1, None]}
