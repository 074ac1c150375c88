"""Pictures and masks in Parquet, in tar shards and on the Hub, beside the plain layout."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from support.command import findings, summary, truestep
from support.hub import mock_hub
from support.readers import opened
from support.shards import cell, write_parquet, write_tar
from truestep.errors import InputError

KEYS = "pretrained=false", "batch_size=2"
NAMES = ["sky", "road", "tree"]
NETWORK = """
from torch import nn

def Net(num_classes):
    return nn.Conv2d(3, num_classes, 1)
"""


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))


def write_plain(folder, count, seed=0):
    """Return the (picture, mask) files. The pictures are too large to be read in one piece."""
    random, pairs = np.random.default_rng(seed), []
    for number in range(count):
        pairs.append((folder / f"images/{number:02}.jpg", folder / f"masks/{number:02}.png"))
        arrays = random.integers(0, 255, (150, 160, 3)), random.integers(0, 3, (150, 160))
        for path, pixels in zip(pairs[-1], arrays, strict=True):
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.astype(np.uint8)).save(path, quality=95)
    Path("plain/classes.txt").write_text("\n".join(NAMES))
    return pairs


def as_parquet(stem, pairs):
    rows = [{"label": mask and cell(mask), "pixel_values": cell(image)} for image, mask in pairs]
    path = write_parquet(Path(f"{stem}.parquet"), rows)
    path.with_name("id2label.json").write_text(json.dumps(dict(enumerate(NAMES))))


def as_tar(stem, pairs):
    files = [(file.name, file.read_bytes()) for pair in pairs for file in pair if file]
    write_tar(Path(f"{stem}.tar"), files).with_name("classes.txt").write_text("\n".join(NAMES))


def read(data, *keys):
    recipe = opened("segment", Path(data), *KEYS, *keys)
    return recipe.dataset.classes, {
        split: [(recipe.reader.open(p.image).tobytes(), p.labels().tobytes()) for p in pairs]
        for split, pairs in recipe.dataset.splits.items()
    }


@pytest.mark.parametrize("write", [as_parquet, as_tar])
def test_shards_give_the_samples_and_the_holdout_of_the_plain_layout(write):
    pairs = write_plain(Path("plain"), 12)
    write("data/0", pairs[:5])
    write("data/1", pairs[5:])
    write("data/test", [(image, None) for image, _ in pairs[:2]])
    assert read("data") == read("plain")


@pytest.mark.parametrize("write", [as_parquet, as_tar])
def test_a_table_beside_shards_must_give_their_masks_and_classes(write):
    write("data/train", write_plain(Path("plain"), 4))
    Path("data/id2label.json").write_text(json.dumps(dict(enumerate(NAMES))))
    expected, table = read("data"), Path("data/metadata.csv")
    table.write_text("image,mask\nimages/00.jpg,masks/00.png\nimages/01.jpg,masks/01.png\n")
    assert read("data") == expected
    for text in ("image,mask\n00.jpg,01.png\n01.jpg,00.png", "ImageId,EncodedPixels\n00.jpg,1 5"):
        table.write_text(text)
        with pytest.raises(InputError, match=r"metadata\.csv gives '00\.jpg' a mask besides"):
            read("data")
    Path("data/classes.txt").write_text("\n".join(NAMES[::-1]))
    with pytest.raises(InputError, match=r"classes\.txt names other classes than id2label"):
        read("data", "ignore_files=[metadata.csv]")
    assert read("data", "ignore_files=[metadata.csv,classes.txt]") == expected


def test_keys_settle_the_columns():
    pairs = write_plain(Path("plain"), 4)
    rows = [{"a": cell(image), "b": cell(image), "c": cell(mask)} for image, mask in pairs]
    shard = write_parquet(Path("all.parquet"), rows)
    with pytest.raises(InputError, match="image_column must say"):
        read(shard)
    with pytest.raises(InputError, match="mask_column must say"):
        read(shard, "image_column=b")
    assert read(shard, "image_column=b", "mask_column=c")[1] == read("plain")[1]
    with pytest.raises(InputError, match="use the recipe classify"):
        read(write_parquet(shard, [{"image": cell(pairs[0][0]), "label": 1}]))


def test_a_resumed_run_on_the_hub_equals_an_unbroken_run_on_the_plain_layout(tmp_path):
    train, val = write_plain(Path("plain/train"), 7), write_plain(Path("plain/val"), 2, seed=1)
    train[3][0].write_bytes(train[3][0].read_bytes()[:-3000])
    as_parquet("repo/train", train)
    as_parquet("repo/validation", val)
    Path("net.py").write_text(NETWORK)
    command = "train", "segment", "model=net.py:Net", "batch_size=2", "image_size=16", "epochs=2"
    truestep(*command, "max_bad_pictures=0.2", "--data", "plain", "--out", "whole")
    with mock_hub(tmp_path / "cache") as hub:
        hub.push("me/streets", Path("repo"))
        keys = "max_bad_pictures=0.2", "--data", "me/streets", "--out", "run"
        truestep(*command, *keys, "--max-steps", 4)
        hub.is_down = True
        truestep("resume", "run", "--trust-code")
    assert summary(Path("run"))["eval"] == summary(Path("whole"))["eval"]
    assert (
        "train.parquet/pixel_values/03.jpg" in findings(Path("run"))["Bad pictures"]["rows"][0][0]
    )


def test_a_dry_run_leaves_large_data_packed(monkeypatch):
    monkeypatch.setattr("truestep.recipes.common.shards.data.MOST_BYTES_IN_A_DRY_RUN", 100)
    Path("net.py").write_text(NETWORK)
    as_parquet("data/train", write_plain(Path("plain"), 3))
    shown = truestep("train", "segment", *KEYS, "model=net.py:Net", "--data", "data", "--dry-run")
    assert "rows: 3 train" in shown.text and "were not checked" in shown.text
    assert not list(Path("cache").rglob("*.bin"))
