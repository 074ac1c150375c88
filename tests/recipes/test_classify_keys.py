"""Keys of `classify` that shape the schedule, the loss and what is trained."""

import itertools
import json
import math

import pytest
import torch
from torchmetrics.functional import classification as reference

from support.command import refusal, summary, truestep
from support.picture_folders import TINY, write_classes, write_splits
from support.readers import started, unread
from truestep.checkpoint import read_weights
from truestep.recipes.classify.multi_label import MultiLabelScores
from truestep.recipes.runner.assembly import seeded_network


def rates(name, *keys):
    schedule = unread(name, *keys).build_schedule(100, 1000)
    return [schedule(step) for step in range(1000)]


@pytest.mark.parametrize(
    ("name", "key"),
    [("classify", "warmup_epochs=5"), ("demo", "warmup_epochs=5"), ("segment", "warmup_steps=500")],
)
def test_the_rate_is_continuous_after_the_warm_up(name, key):
    curve = rates(name, "lr=1", "epochs=10", key)
    assert max(abs(b - a) for a, b in itertools.pairwise(curve)) < 0.01
    assert curve[500] == 1 and curve[-1] < 0.01


@pytest.mark.parametrize("key", ["warmup_overlaps=true", "preset=resnet50"])
def test_presets_start_the_cosine_under_the_warm_up(key):
    with pytest.warns(UserWarning, match="drops by 50%"):
        curve = rates("classify", key, "lr=1", "epochs=10", "warmup_epochs=5")
    assert curve[499:] == pytest.approx(
        [1] + [(1 + math.cos(math.pi * t / 1000)) / 2 for t in range(500, 1000)]
    )


@pytest.mark.parametrize(
    ("keys", "framing"),
    [
        ("model=resnet18.a1_in1k pretrained=true", (0.95, "bicubic")),
        ("model=resnet18.a1_in1k pretrained=true crop_pct=0.5", (0.5, "bicubic")),
        (
            "model=torchvision/resnet50 pretrained=true",
            (pytest.approx(224 / 232, 1e-4), "bilinear"),
        ),
        ("model=resnet18.a1_in1k", (None, "bilinear")),
    ],
)
def test_a_pretrained_model_brings_its_crop_and_interpolation(keys, framing):
    settings = unread("classify", *keys.split()).settings
    assert (settings.crop_pct, settings.interpolation) == framing


def test_class_weights_follow_the_counts(tmp_path):
    data = write_splits(tmp_path / "data", 4, 1)
    for number in range(3):
        (data / f"train/red/{number}.png").unlink()
    recipe = started("classify", data, tmp_path / "files", "class_weights=balanced")
    assert recipe.build_loss().weight.tolist() == [0.75, 0.75, 3]
    assert "2 entries" in refusal(
        "train", "classify", "class_weights=[1,2]", "--data", data, "--dry-run"
    )


@pytest.mark.parametrize(
    "name", ["momentum", "nesterov", "lion", "rmsprop", "adagrad", "lamb", "nadam", "adan"]
)
def test_mindcvs_optimizers(name):
    optimizer = unread("classify", f"optimizer={name}").build_optimizer(torch.nn.Linear(2, 2))
    assert (
        type(optimizer)
        .__name__.lower()
        .startswith({"momentum": "sgd", "nesterov": "sgd"}.get(name, name))
    )
    assert optimizer.defaults.get("nesterov", False) == (name == "nesterov")


def test_a_frozen_backbone_stays_as_it_is_and_test_can_be_scored(tmp_path):
    data = write_splits(tmp_path / "data")
    write_classes(data / "test", 2, {"red": (30, 30, 220), "blue": (30, 30, 220)})
    keys = (*TINY, "freeze_backbone=true", "score_on=test", "epochs=3")
    truestep("train", "classify", *keys, "--data", data, "--out", tmp_path / "run")
    first = seeded_network(started("classify", data, tmp_path / "files", *keys), pretrained=True)
    trained = read_weights(tmp_path / "run")
    changed = {name for name, value in first.state_dict().items() if not value.equal(trained[name])}
    assert changed == {"head.weight", "head.bias"}
    assert summary(tmp_path / "run")["history"][-1]["eval"]["top_1_accuracy"] == 1
    assert summary(tmp_path / "run")["eval"]["top_1_accuracy"] == 0.5


def test_it_learns_several_labels_a_picture(tmp_path):
    colours = {"red": (220, 30, 30), "blue": (30, 30, 220), "red;blue": (220, 30, 220)}
    data, run = write_classes(tmp_path / "data", 10, colours), tmp_path / "run"
    rows = (f"{name}/{number}.png,{name}\n" for name in colours for number in range(10))
    (data / "labels.csv").write_text("".join(["file,labels\n", *rows]))
    keys = (*TINY, "labels=labels.csv", "epochs=5", "mixup=0.1", "mix_prob=0.5")
    truestep("train", "classify", *keys, "--data", data, "--out", run)
    assert summary(run)["eval"]["exact_match"] == 1
    lines = truestep("predict", run, data / "red/0.png", data / "red;blue/0.png", "--json").out
    found = [sorted(json.loads(line)["labels"]) for line in lines.splitlines()]
    assert found == [["red"], ["blue", "red"]]


def test_the_scores_of_several_labels_are_those_of_torchmetrics():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randint(-3, 3, (40, 4), generator=generator) + 0.5  # with many ties
    truth = torch.randint(2, (40, 4), generator=generator)
    scores = MultiLabelScores()
    for batch in zip(logits.split(16), truth.split(16), strict=True):
        scores.update(*batch)
    expected = [
        reference.multilabel_average_precision(logits, truth, 4),
        reference.multilabel_f1_score(logits, truth, 4, average="micro"),
        reference.multilabel_exact_match(logits, truth, 4),
    ]
    assert list(scores.compute().values()) == pytest.approx([float(value) for value in expected])
