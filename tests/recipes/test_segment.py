"""The `segment` recipe: its network and augmentation, and whole runs through the command line."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from support.command import findings, onnx_alone, refusal, summary, truestep
from support.shapes import COLOURS, save, scene, write_scenes
from truestep.checkpoint import read_weights
from truestep.recipes.common.files import RunFiles
from truestep.recipes.runner.assembly import assemble
from truestep.recipes.runner.plan import make_plan
from truestep.recipes.segment import Segment
from truestep.recipes.segment.data import Augmentation
from truestep.recipes.segment.pspnet import GridPooling
from truestep.recipes.segment.settings import SegmentSettings

NETWORK = ["model=test_resnet", "head_width=8", "shorter_side=48", "image_size=48"]
TINY = [*NETWORK, "pretrained=false", "lr=0.01"]


def train(data, out, *arguments):
    return truestep("train", "segment", *arguments, "--data", data, "--out", out)


def prepared(data, folder, *keys):
    recipe = Segment(make_plan("segment", keys, data).settings, RunFiles(folder))
    recipe.read_data()
    recipe.prepare()
    recipe.restore()
    return recipe


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("data"), train=24, val=2, test=3)


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    run = tmp_path_factory.mktemp("runs") / "scenes"
    train(data, run, *TINY, "epochs=8")
    return run


def test_it_learns(run):
    result = summary(run)
    assert result["history"][-1]["loss"] < result["history"][0]["loss"] / 2
    assert all(result["eval"][f"iou/{name}"] > 0.6 for name in ("ground", "red", "green"))


def test_the_score_is_that_of_the_predicted_masks(data, run):
    truestep("predict", run, data / "test/images")
    found, truth = (
        np.stack([Image.open(folder / f"scene {n}{ending}.png") for n in range(3)])[:, 1:]
        for folder, ending in ((run / "predictions", "_mask"), (data / "test/masks", ""))
    )
    ious = [
        ((found == c) & (truth == c)).sum() / ((found == c) | (truth == c)).sum() for c in range(3)
    ]
    scores = summary(run)["eval"]
    assert scores["miou"] == pytest.approx(np.mean(ious))
    assert scores["iou/green"] == pytest.approx(ious[2])
    assert f"{scores['miou']:.4f}" in truestep("eval", run).out


def test_predict_overlays_pictures_of_any_size_and_of_one_name(run, tmp_path):
    picture, _ = scene(np.random.default_rng(7))
    save(picture.resize((123, 99)), tmp_path / "a/street.png")
    save(picture.convert("L"), tmp_path / "b/street.jpg")
    out = truestep("predict", run, tmp_path / "a/street.png", tmp_path / "b/street.jpg").out
    assert "red (#" in out.splitlines()[0]
    assert Image.open(run / "predictions/b_street_overlay.png").size == (40, 32)

    shown, mask, given = (
        np.array(Image.open(path).convert("RGB"), float)
        for path in (
            run / "predictions/street_overlay.png",
            run / "predictions/street_mask.png",
            tmp_path / "a/street.png",
        )
    )
    np.testing.assert_allclose(shown, (mask + given) / 2, atol=1)
    assert len(np.unique(mask.reshape(-1, 3), axis=0)) == 3


def test_the_report_has_the_scores_by_class_and_overlays(run):
    found, scores = findings(run), summary(run)["eval"]
    ious = {f"iou/{row[0]}": row[2] for row in found["Scores by class"]["rows"]}
    assert ious == pytest.approx({name: scores[name] for name in scores if "/" in name})
    assert np.sum(found["Confusion matrix"]["counts"]) == 3 * 31 * 40
    assert len(found["Overlays"]["pictures"]) == 3


def test_onnxruntime_alone_gives_the_runs_masks(data, run, tmp_path):
    truestep("export", run, tmp_path / "model.onnx")
    lines = truestep("predict", run, data / "test/images", "--json", "--out", tmp_path).out
    expected = [json.loads(line) for line in lines.splitlines()]
    classes, logits = onnx_alone(tmp_path / "model.onnx", [found["input"] for found in expected])
    masks = np.stack([Image.open(found["mask"]) for found in expected])
    assert classes == ["ground", "red", "green"] and np.array_equal(logits.argmax(1), masks)


def test_other_data_is_scored_whole(run, tmp_path):
    write_scenes(tmp_path, "images", "masks", all=3)
    assert "Scoring the 3 val pictures" in truestep("eval", run, "--data", tmp_path).text


def test_resume_is_exact(data, tmp_path):
    train(data, tmp_path / "whole", *TINY, "epochs=1")
    train(data, tmp_path / "cut", *TINY, "epochs=1", "--max-steps", 2)
    train(data, tmp_path / "cut", *TINY, "epochs=1")
    cut, whole = read_weights(tmp_path / "cut"), read_weights(tmp_path / "whole")
    torch.testing.assert_close(cut, whole, rtol=0, atol=0)


def test_an_earlier_run_starts_one_with_more_classes(run, tmp_path):
    data = write_scenes(tmp_path / "data")
    (data / "classes.txt").write_text("ground\nred\ngreen\nblue\n")
    assert "but the run has ground, red, green." in refusal("eval", run, "--data", data)
    train(data, tmp_path / "run", *NETWORK, f"pretrained={run}", "lr=1e-9", "--max-steps", 1)
    new, old = read_weights(tmp_path / "run"), read_weights(run)
    assert len(new["head.2.bias"]) == 4
    torch.testing.assert_close(new["head.0.0.weight"], old["head.0.0.weight"])


@pytest.mark.parametrize("level", ["O1", "O2", "O3"])
def test_pooling_runs_in_fp32_under_fp16(data, tmp_path, level):
    keys = (f"amp_level={level}", "amp_dtype=float16", "loss_scale=128")
    recipe = prepared(data, tmp_path, *TINY, *keys, "channels_last=true")  # No trial in fp32.
    network, dtypes = recipe.build_network(pretrained=False), {}
    for module in network.modules():
        if isinstance(module, nn.Conv2d | nn.AdaptiveAvgPool2d):
            module.register_forward_hook(
                lambda module, _, output: dtypes.setdefault(type(module), set()).add(output.dtype)
            )
    trainer = assemble(recipe, network)
    assert not trainer.step(next(iter(recipe.train_data()))).skipped
    assert np.isfinite(trainer.eval(recipe.validation_data())["loss"])
    assert dtypes == {nn.Conv2d: {torch.float16}, GridPooling: {torch.float32}}


def test_the_preset_is_the_published_network_loss_and_schedule(data, tmp_path):
    recipe = prepared(data, tmp_path, "preset=cityscapes")
    with torch.device("meta"):
        network = recipe.build_network(pretrained=False)
        images = torch.empty(2, 3, 512, 1024)
        shapes = [maps.shape[1:] for maps in network.backbone(images)]
    assert shapes == [(1024, 64, 128), (2048, 64, 128)]
    assert network.backbone.layer3[1].conv2.dilation == (2, 2)
    assert network.backbone.layer4[1].conv2.dilation == (4, 4)
    assert [level[0].output_size for level in network.pyramid.levels] == [1, 2, 3, 6]
    assert network.head[0][0].weight.shape == (512, 4096, 3, 3)

    torch.manual_seed(0)
    main, auxiliary = torch.randn(2, 1, 3, 4, 4)
    labels = torch.tensor([0, 1, 2, 255]).expand(1, 4, 4)
    plain = nn.CrossEntropyLoss(ignore_index=255)
    expected = plain(main, labels) + 0.4 * plain(auxiliary, labels)
    torch.testing.assert_close(recipe.build_loss()((main, auxiliary), labels), expected)
    assert recipe.build_schedule(10, 100)(75) == pytest.approx(0.01 * 0.25**0.9)


def test_rare_classes_weigh_more(data, tmp_path):
    ground, red, green = prepared(data, tmp_path, *TINY).build_loss().weight
    assert 3 * ground < green < red  # green squares hide parts of the red ones


def test_augmentation_moves_picture_and_mask_together():
    torch.manual_seed(0)
    settings = SegmentSettings(
        shorter_side=32, image_size=(36, 44), scales=[0.5, 2], color_jitter=0
    )
    picture, mask = scene(np.random.default_rng(0))
    padded = []
    for _ in range(20):
        image, labels = Augmentation(settings)(picture, torch.from_numpy(np.array(mask)))
        pixels, labels = np.array(image, float), labels.numpy()
        nearest = np.linalg.norm(pixels[:, :, None] - COLOURS, axis=-1).argmin(-1)
        assert labels.shape == (36, 44) and set(np.unique(labels)) <= {0, 1, 2, 255}
        assert (nearest == labels)[labels != 255].mean() > 0.93  # resizing blends the edges
        assert (labels[(pixels == 128).all(-1)] == 255).all()
        padded.append((labels == 255).mean() > 0.5)
    assert any(padded) and not all(padded)
