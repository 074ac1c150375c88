"""Masks that hold other values than class numbers, and the layouts of published data sets."""

import re

import numpy as np
import pytest
from PIL import Image

from support.readers import read_layout, started
from support.shapes import save, write_scenes
from truestep.errors import InputError

LABELS = np.array([[0, 1, 1, 2], [0, 0, 2, 2]], np.uint8)
RGB = [(0, 0, 0), (128, 0, 0), (0, 128, 64)]


def write(root, values, images="{}/images/{}.png", masks="{}/masks/{}.png", listing=None):
    mask = Image.fromarray(np.array(values, np.uint8)[LABELS])
    for split, name in (("train", "a"), ("train", "b"), ("val", "c")):
        save(Image.new("RGB", (4, 2)), root / images.format(split, name))
        save(mask, root / masks.format(split, name))
    if listing:
        (root / "classes.txt").write_text(listing)
    return root


def contents(root, *keys):
    """The class's name at each of the three values of the masks."""
    layout = read_layout(root, *keys)
    assert [len(layout.splits[split]) for split in ("train", "val")] == [2, 1]
    labels, names = layout.splits["val"][0].labels(), dict(enumerate(layout.classes))
    return [names.get(labels[value == LABELS][0]) for value in range(3)], len(names)


@pytest.mark.parametrize(
    ("values", "listing", "keys", "names", "count"),
    [
        ([0, 255, 255], None, [], ["background", "object", "object"], 2),
        ([0, 255, 255], "crack", [], ["background", "crack", "crack"], 2),
        ([0, 128, 255], "sea\nsand\nsky", [], ["sea", "sand", "sky"], 3),
        ([0, 128, 255], "sea\nsand", [], ["sea", "sand", None], 2),
        ([0, 128, 255], None, ["mask_values=[0,128,255]"], ["0", "128", "255"], 3),
        ([10, 3, 255], "10 bicyclist\n3 road\n255 void", [], ["bicyclist", "road", None], 2),
        ([2, 1, 0], "id,name\n1,car\n2,bus", ["ignore_values=[0]"], ["bus", "car", None], 2),
        (RGB, None, [], ["0", "#800000", "#008040"], 3),
        (RGB, "128 0 0\tcar\n0 128 64\ttree\n0 0 0\tVoid", [], [None, "car", "tree"], 2),
        (RGB, "name,r,g,b\nsky,0,0,0\ncar,128,0,0\ntree,0,128,64", [], ["sky", "car", "tree"], 3),
        (RGB, "c\nb\na", ["mask_values=['#008040',[128,0,0],0]"], ["a", "b", "c"], 3),
        ([(0, 0, 0), (1, 1, 1), (2, 2, 2)], "a\n3 wheeler\nc", [], ["a", "3 wheeler", "c"], 3),
    ],
)
def test_stored_values_become_the_classes_they_mean(tmp_path, values, listing, keys, names, count):
    assert contents(write(tmp_path, values, listing=listing), *keys) == (names, count)


@pytest.mark.parametrize(
    ("values", "listing", "message"),
    [
        ([0, 128, 255], None, "mask_values=[0,128,255]"),
        (RGB, "sky\ncar\ntree", "mask_values=[0,'#008040','#800000']"),
        ([0, 1, 2], "1 car\n2 bus", "holds the label 0"),
    ],
)
def test_values_that_could_mean_several_things_name_the_key(tmp_path, values, listing, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read_layout(write(tmp_path, values, listing=listing))


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("{}/images/{}.png", "{}/masks/{}_mask.png"),
        ("{}/{}.jpg", "{}/{}_mask.png"),
        ("{}/{}.png", "{}_labels/{}_L.png"),
        ("{}_set/img/{}.png", "{}_set/labels/{}.png"),
    ],
)
def test_masks_are_found_by_their_names(tmp_path, images, masks):
    assert contents(write(tmp_path, [0, 1, 2], images, masks)) == (["0", "1", "2"], 3)


@pytest.mark.filterwarnings("ignore:No training mask")
def test_segnets_camvid(tmp_path):
    write(tmp_path, [0, 10, 11], "CamVid/{}/{}.png", "CamVid/{}annot/{}.png")
    assert contents(tmp_path) == (["sky", "bicyclist", None], 11)


@pytest.mark.filterwarnings("ignore:No training mask")
def test_voc(tmp_path):
    root = tmp_path / "VOCdevkit/VOC2012"
    write(root, [0, 15, 255], "JPEGImages/{1}.jpg", "SegmentationClass/{1}.png")
    for path in (root / "SegmentationClass").iterdir():
        mask = Image.open(path).copy()
        mask.putpalette([channel for index in range(256) for channel in (index, 0, 128)])
        mask.save(path)
    save(Image.new("RGB", (4, 2)), root / "JPEGImages/only_boxes.jpg")
    (root / "ImageSets/Segmentation").mkdir(parents=True)
    (root / "ImageSets/Segmentation/train.txt").write_text("a\nb\n")
    (root / "ImageSets/Segmentation/val.txt").write_text("c\n")
    assert contents(tmp_path) == (["background", "person", None], 21)


def test_a_started_run_keeps_its_holdout_and_the_places_of_bad_pairs(tmp_path):
    data = write_scenes(tmp_path / "data", "images", "masks", all=42)
    first = started("segment", data, tmp_path / "files").dataset.splits
    damaged = first["train"][5]
    damaged.mask.write_text("<html>")
    recipe = started("segment", data, tmp_path / "files")
    assert recipe.train_data().dataset[5][1].shape == (144, 144)
    damaged.image.unlink()
    damaged.mask.unlink()
    assert started("segment", data, tmp_path / "files").dataset.splits == first
    first["train"][0].image.unlink()
    with pytest.warns(UserWarning, match="has no picture"):
        assert started("segment", data, tmp_path / "files").dataset.splits["val"] == first["val"]


def test_a_table_of_colours_as_a_spreadsheet_saves_it(tmp_path):
    rows = [
        "My classes;;;;",
        "B;G;R;Name;note",
        "0;0;0;sky;",
        "0;0;128;car;x",
        ";;;;",
        "64;128;0;tree;",
    ]
    (write(tmp_path, RGB) / "class_dict.csv").write_text("\r\n".join(rows), encoding="utf-8-sig")
    assert contents(tmp_path) == (["sky", "car", "tree"], 3)


def test_blurred_black_and_white_masks_are_not_taken_for_255_classes(tmp_path):
    write(tmp_path, [0, 255, 255])
    Image.new("RGB", (256, 256)).save(tmp_path / "train/images/a.png")
    Image.linear_gradient("L").save(tmp_path / "train/masks/a.png")
    with pytest.raises(InputError, match=r"256 different values.*blurred"):
        read_layout(tmp_path)
