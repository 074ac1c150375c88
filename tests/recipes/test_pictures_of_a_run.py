"""What a run does about its pictures: bad ones, deep ones, and those that it holds out."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import truestep as ts
from support.command import refusal, summary, truestep
from support.picture_folders import TINY, write_classes, write_splits
from support.readers import opened, started
from truestep.checkpoint import read_weights


def spoil_inside(path):
    """Damage that only decoding shows: the header and the last bytes stay."""
    content = path.read_bytes()
    path.write_bytes(content[:45] + bytes(40) + content[85:])


def listed(run):
    lines = (run / "files/bad_pictures.jsonl").read_text().splitlines()
    return sorted(json.loads(line)["name"] for line in lines)


def test_each_kind_of_bad_picture_is_left_out_up_to_the_limit(tmp_path, caplog):
    red = write_splits(tmp_path, 27, 1) / "train/red"
    (red / "0.png").write_bytes((red / "0.png").read_bytes()[:100])
    (red / "1.png").write_text("<html>")
    os.mkfifo(red / "pipe.png")
    Image.new("L", (200_000, 1)).save(red / "strip.png")
    assert len(opened("classify", tmp_path).splits.train) == 79
    assert "4 of 86 pictures are bad" in caplog.text
    assert "pipe.png is not a regular file" in caplog.text
    assert "strip.png is 200,000 x 1 pixels" in caplog.text
    (red / "2.png").write_text("")
    with pytest.raises(ts.InputError, match=r"5 of 86 pictures.*max_bad_pictures=0\.05"):
        opened("classify", tmp_path)
    assert len(opened("classify", tmp_path, "max_bad_pictures=0.1").splits.train) == 78


@pytest.mark.parametrize("key", ["workers=1", "crop=pad"])
def test_a_run_resumes_exactly_after_its_bad_pictures_are_removed(tmp_path, key):
    data = write_splits(tmp_path / "data")
    bad = ["train/blue/1.png", "train/red/3.png", "val/red/0.png"]
    (data / bad[0]).write_text("<html>")
    spoil_inside(data / bad[1])
    spoil_inside(data / bad[2])
    command = ("train", "classify", *TINY, key, "epochs=2", "max_bad_pictures=0.1", "--data", data)
    truestep(*command, "--out", tmp_path / "whole")
    assert (
        "3 of 33 pictures are bad"
        in truestep(*command, "--out", tmp_path / "run", "--max-steps", 4).err
    )
    assert listed(tmp_path / "run") == bad
    for name in bad:
        (data / name).unlink()
    truestep(*command, "--out", tmp_path / "run")
    weights = [read_weights(tmp_path / run) for run in ("run", "whole")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert summary(tmp_path / "run")["eval"] == pytest.approx(summary(tmp_path / "whole")["eval"])
    confusion = json.loads((tmp_path / "whole/findings.json").read_text())["sections"][0]
    assert np.sum(confusion["counts"], 1).tolist() == [3, 3, 2]


def test_a_bad_picture_stays_left_out_under_another_path(tmp_path):
    data, files = write_splits(tmp_path / "data"), tmp_path / "run/files"
    (data / "train/red/1.png").write_text("<html>")
    (data / "train/red/2.png").write_text("")
    first = started("classify", data, files, "max_bad_pictures=0.2")
    (tmp_path / "new").mkdir()
    data = data.rename(tmp_path / "new/photos")
    (data / "train/red/1.png").rename(data / "train/red/renamed.png")
    (data / "train/red/3.png").write_text("")  # This one has been trained on, and keeps its place.
    moved = started("classify", data.parent, files, "max_bad_pictures=0.2")
    assert len(moved.splits.train) == len(first.splits.train)
    assert listed(files.parent) == [f"photos/train/red/{name}.png" for name in (2, 3, "renamed")]


def test_too_many_pictures_that_fail_in_training_stop_it(tmp_path):
    data = write_splits(tmp_path / "data")
    for name in ("train/blue/1.png", "train/red/3.png"):
        spoil_inside(data / name)
    message = refusal("train", "classify", *TINY, "--data", data, "--out", tmp_path / "run")
    assert "2 of 33 pictures are bad" in message


def test_the_holdout_follows_names(tmp_path):
    data = write_classes(tmp_path / "data", 30)
    first = started("classify", data, tmp_path / "files").splits
    (data / "blue/0.png").unlink()
    Path(first.val.paths[-1]).unlink()
    shutil.copy(data / "red/9.png", data / "red/new.png")
    assert started("classify", data, tmp_path / "files").splits.val.paths == first.val.paths[:-1]
    assert len({*opened("classify", data).splits.val.paths} - {*first.val.paths}) <= 2


@pytest.mark.parametrize(("dtype", "unit"), [(np.uint16, 4), (np.float32, 0.001)])
def test_deep_pictures_share_one_range(tmp_path, dtype, unit):
    ramp = np.arange(256).reshape(16, 16)
    for name, values in {"dark": ramp, "light": 4 * ramp}.items():
        for split in ("train", "val"):
            (folder := tmp_path / "data" / split / name).mkdir(parents=True)
            Image.fromarray((values * unit).astype(dtype)).save(folder / "a.tif")

    def levels(recipe):
        return [np.asarray(recipe.splits.train[index][0])[..., 0] for index in range(2)]

    dark, light = levels(started("classify", tmp_path / "data", tmp_path / "files"))
    assert np.array_equal(light, ramp) and np.abs(dark - ramp / 4).max() <= 0.5
    shutil.copy(folder.parent / "dark/a.tif", folder)
    shutil.copy(folder / "a.tif", tmp_path / "data/train/light")
    assert np.array_equal(
        levels(started("classify", tmp_path / "data", tmp_path / "files"))[0], dark
    )
    chosen = opened("classify", tmp_path / "data", f"pixel_range=[0,{255 * unit}]")
    assert np.array_equal(levels(chosen)[0], ramp)


def test_val_split_false_holds_out_pictures_beside_a_validation_folder(tmp_path):
    write_classes(tmp_path / "train", 10)
    write_classes(tmp_path / "val", 2)
    splits = opened("classify", tmp_path, "val_split=false").splits
    assert [Path(path).parents[1].name for path in splits.val.paths] == ["train"] * 3
