"""Runs, data and base models that have moved, and others that only look like them."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from support.command import refusal, summary, truestep
from support.picture_folders import TINY, write_classes


def scores(*arguments):
    return json.loads(truestep("eval", *arguments, "--json").out)


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(out, *keys, data="data", status=0):
    command = "train", "classify", *TINY, "epochs=1", "--data", data, "--out", out
    return truestep(*command, *keys, status=status)


def write_idx(folder, seed):
    folder.mkdir()
    pixels = np.random.default_rng(seed).integers(0, 255, (20, 8, 8), np.uint8)
    sizes = np.array([0x803, 20, 8, 8], ">i4")
    (folder / "train-images-idx3-ubyte").write_bytes(sizes.tobytes() + pixels.tobytes())
    labels = np.array([0x801, 20], ">i4").tobytes() + bytes([0, 1] * 10)
    (folder / "train-labels-idx1-ubyte").write_bytes(labels)


def write_pictures(folder, seed):
    write_classes(folder, 8, seed=seed)


@pytest.mark.parametrize("write", [write_pictures, write_idx])
def test_moved_data_keeps_its_holdout_and_a_namesake_is_scored_whole(write, tmp_path):
    write(tmp_path / "data", seed=0)
    write(tmp_path / "namesake", seed=1)
    train("run")
    shutil.move("data", "moved")
    shutil.move("run", "there")
    if write is write_pictures:
        Image.new("RGB", (8, 8)).save("moved/red/added.png")
        (tmp_path / "moved/red/5.png").write_bytes((tmp_path / "namesake/red/5.png").read_bytes())
    assert scores("there", "--data", "moved") == summary(tmp_path / "there")["eval"]
    before = summary(tmp_path / "there")
    truestep("resume", "there", "--data", "moved")
    assert scores("there") == before["eval"] and summary(tmp_path / "there") == before
    assert "not changed: data" in truestep("resume", "there", "--data", "namesake").err
    assert " 0 training" in truestep("eval", "there", "--data", "namesake").err


@pytest.mark.parametrize("new_name", ["train/{label}/img_{number}.png", "{label}/{next}.png"])
def test_renamed_pictures_keep_their_holdout(new_name, tmp_path):
    write_pictures(tmp_path / "data", seed=0)
    train("run")
    held = json.loads((tmp_path / "run/files/holdout.json").read_text())
    for path in (tmp_path / "data").glob("*/*.png"):
        label, number = path.parent.name, int(path.stem)
        copy = (
            tmp_path / "copy" / new_name.format(label=label, number=number, next=(number + 1) % 8)
        )
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)
        if f"{label}/{path.name}" in held or number == 0:
            (tmp_path / "few" / label).mkdir(parents=True, exist_ok=True)
            shutil.copy(path, tmp_path / "few" / label / f"x{path.name}")
    assert scores("run", "--data", "copy") == pytest.approx(summary(tmp_path / "run")["eval"])
    assert "has trained on some of this data" in truestep("eval", "run", "--data", "few").err
    truestep("resume", "run", "epochs=2", "--data", "copy")
    assert scores("run", "--data", "data") == pytest.approx(summary(tmp_path / "run")["eval"])
    shutil.rmtree("copy")
    assert "held out, so others" not in truestep("resume", "run", "epochs=3", "--data", "data").err


def test_a_moved_base_is_accepted_and_another_is_refused(tmp_path):
    write_pictures(tmp_path / "data", seed=0)
    train("base")
    train("other", "seed=1")
    frozen = "freeze_backbone=true", "checkpoint.trainable_only=true", "--max-steps", 1
    train("head", "pretrained=base", *frozen)
    train("whole", "pretrained=base", "--max-steps", 1)
    shutil.move("base", "moved")
    assert "Check pretrained=PATH" in refusal("eval", "head")
    truestep("export", "moved", "moved.safetensors")
    for base in ("moved", "moved.safetensors"):
        assert scores("head", f"pretrained={base}") == summary(tmp_path / "head")["eval"]
    assert "same contents" in train("whole", "pretrained=other", status=2).err
    assert "Changed pretrained" in train("whole", "pretrained=moved").err

    shutil.move("other", "base")
    for command, *rest in (["eval"], ["predict", "data/red/0.png"], ["export", "w.safetensors"]):
        assert "not the one it was trained with" in refusal(command, "head", *rest)
    assert not (tmp_path / "w.safetensors").exists()
