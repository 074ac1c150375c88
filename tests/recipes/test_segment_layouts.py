"""Published layouts of segmentation data give the samples and splits of the plain layout."""

import json
import re
import shutil

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_tools

from support.command import refusal, truestep
from support.readers import read_layout, started, unread
from support.shapes import save, write_scenes
from truestep.errors import InputError
from truestep.recipes.runner.plan import make_plan

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")

NUMBERS = {"train": [1, 10, 2, 3], "val": [4, 5], "test": [6]}
NAMES = ["background", "cat", "dog"]
COLOURS = np.array([[0, 0, 0], [0, 255, 255], [255, 255, 255]], np.uint8)


def boxes(number):
    """(label, left, top, right, bottom) of a large rectangle, and of a small one over it."""
    return [(1, number, 2, number + 20, 22), (2, number + 10, 12, number + 18, 20)]


def labels(number):
    drawn = np.zeros((24, 32), np.uint8)
    for label, left, top, right, bottom in boxes(number):
        drawn[top:bottom, left:right] = label
    return drawn


def write(root, images, masks=None, values=(0, 1, 2), splits=NUMBERS, **options):
    for split in splits:
        for n in NUMBERS[split]:
            save(Image.new("L", (32, 24), 20 * n), root / images.format(split=split, n=n))
            if masks:
                mask = Image.fromarray(np.array(values, np.uint8)[labels(n)])
                save(mask, root / masks.format(split=split, n=n), **options)
    return root


def samples(root, *keys):
    """The classes, and each split's pictures (by their grey level) with their labels, in order."""
    data = read_layout(root, *keys)
    return data.classes, {
        split: [(Image.open(p.image).getpixel((0, 0)), p.labels().tolist()) for p in pairs]
        for split, pairs in data.splits.items()
    }


def plain(root, values=(0, 1, 2), names=NAMES, splits=NUMBERS):
    root = write(root / "plain", "{split}/images/{n}.png", "{split}/masks/{n}.png", values, splits)
    (root / "classes.txt").write_text("\n".join(names))
    return samples(root)


def unsplit(read):
    classes, splits = read
    return classes, sorted(splits["train"] + splits["val"])


@pytest.mark.parametrize("ending", ["", "_instance_color_RGB"])
def test_mmsegmentation(tmp_path, ending):
    root = write(tmp_path / "a", "img_dir/{split}/{n}.jpg", f"ann_dir/{{split}}/{{n}}{ending}.png")
    (root / "classes.txt").write_text("\n".join(NAMES))
    assert samples(root) == plain(tmp_path)


@pytest.mark.parametrize(
    ("place", "name", "header", "line"),
    [
        ("splits", "splits/{split}.txt", "", "{n}"),
        (".", "{split}.txt", "", "img_dir/{n}.jpg ann_dir/{n}.png"),
        (".", "{split}.csv", "row,file\n", "1,{n}.jpg"),
        ("all.csv", "all.csv", "Id;Split\n", "{n};{split}"),
    ],
)
def test_lists_of_splits_stop_the_run_until_a_key_settles_it(tmp_path, place, name, header, line):
    root = write(tmp_path / "a", "img_dir/{n}.jpg", "ann_dir/{n}.png")
    (root / "classes.txt").write_text("\n".join(NAMES))
    (root / "splits").mkdir()
    for split, numbers in NUMBERS.items():
        with (root / name.format(split=split)).open("a") as file:
            file.write(header + "".join(line.format(n=n, split=split) + "\n" for n in numbers))
    with pytest.raises(InputError, match=r"but that would be read as train.*splits_from"):
        samples(root)
    assert samples(root, f"splits_from={place}") == plain(tmp_path)
    assert len(unsplit(samples(root, f"ignore_files=['{name.format(split='*')}']"))[1]) == 7
    (root / "img_dir/5.jpg").unlink()
    (root / "ann_dir/5.png").unlink()
    with pytest.raises(InputError, match=r":\d+: .* names no picture"):
        samples(root, f"splits_from={place}")


@pytest.mark.parametrize("quality", [60, 95])
def test_kvasirs_black_and_white_jpeg_masks(tmp_path, quality):
    white = [(0, 0, 0), (255, 255, 255), (0, 0, 0)]
    root = write(
        tmp_path / "a", "images/{n}.jpg", "masks/{n}.jpg", white, ["train"], quality=quality
    )
    (root / "kavsir_bboxes.json").write_text("{}")
    assert len(np.unique(Image.open(root / "masks/1.jpg"))) > 2
    expected = plain(tmp_path, (0, 1, 0), ["background", "object"], ["train"])
    assert unsplit(samples(root)) == unsplit(expected)


@pytest.mark.parametrize(
    "values", [(0, 1, 2), (0, 128, 255), [(0, 0, 0), (255, 255, 0), (255,) * 3]]
)
def test_jpeg_masks_of_more_classes_are_not_rounded_to_two(tmp_path, values):
    with pytest.raises(InputError, match="is a JPEG, which blurs"):
        samples(write(tmp_path, "images/{n}.jpg", "masks/{n}.jpg", values))


def test_deepglobe(tmp_path, caplog):
    caplog.set_level("INFO", "truestep")
    root, inexact = tmp_path / "a", np.abs(COLOURS.astype(int) - [3, 0, 9])
    write(root, "train/{n}_sat.jpg", "train/{n}_mask.png", inexact, ["train"])
    write(root, "valid/{n}_sat.jpg", splits=["val"])
    write(root, "test/{n}_sat.jpg", splits=["test"])
    rows = [f"{name},{r},{g},{b}" for name, (r, g, b) in zip(NAMES, COLOURS, strict=True)]
    (root / "class_dict.csv").write_text("\n".join(["name,r,g,b", *rows]))
    rows = [f"{n},train,train/{n}_sat.jpg,train/{n}_mask.png" for n in NUMBERS["train"]]
    rows += ["4,valid,valid/4_sat.jpg,", "6,test,test/6_sat.jpg,"]
    table = "\n".join(["image_id,split,sat_image_path,mask_path", *rows])
    (root / "metadata.csv").write_text(table)
    expected = plain(tmp_path, splits=["train"])
    assert unsplit(samples(root)) == unsplit(expected)
    assert re.search(r"Passed over \(no masks\): .*valid/4_sat.jpg", caplog.text)

    (root / "metadata.csv").write_text(table.replace("2,train", "2,valid"))
    with pytest.raises(InputError, match=r"metadata\.csv puts '2_sat\.jpg' in val"):
        samples(root)
    assert samples(root, "splits_from=metadata.csv")[1]["val"] == [(40, labels(2).tolist())]
    Image.new("RGB", (32, 24), (128, 64, 0)).save(root / "train/1_mask.png")
    with pytest.raises(InputError, match="colour is that of no class"):
        samples(root, "ignore_files=[metadata.csv]")


def outline(box, form):
    _, left, top, right, bottom = box
    if form == "polygon":
        return [[left, top, right, top, right, bottom, left, bottom], [0, 0, 1, 1]]
    inside = np.zeros((24, 32), np.uint8, order="F")
    inside[top:bottom, left:right] = 1
    if form == "compressed":
        return {"size": [24, 32], "counts": coco_tools.encode(inside)["counts"].decode()}
    changes = np.flatnonzero(np.diff(inside.ravel("F"))) + 1
    return {"size": [24, 32], "counts": np.diff([0, *changes, inside.size]).tolist()}


def write_coco(path, numbers, form="polygon", ids=(3, 17), parent=(), name="{n}.jpg"):
    content = {
        "images": [
            {"id": n, "file_name": name.format(n=n), "width": 32, "height": 24} for n in numbers
        ],
        "annotations": [
            {"image_id": n, "category_id": ids[box[0] - 1], "segmentation": outline(box, form)}
            | {"iscrowd": int(form == "crowd"), "bbox": [0, 0, 2, 2]}
            for n in numbers
            for box in reversed(boxes(n))
        ],
        "categories": [
            {"id": ids[1], "name": "dog", "supercategory": "pets"},
            {"id": ids[0], "name": "cat", "supercategory": "pets"},
            *parent,
        ],
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))
    return content


@pytest.mark.parametrize(
    ("images", "form"),
    [("", "polygon"), ("images/", "compressed"), ("", "crowd")],
)
def test_coco_as_it_is_published(tmp_path, images, form):
    root = write(tmp_path / "a/coco", images + "{split}2017/{n}.jpg")
    for split in ("train", "val"):
        for task in ("instances", "person_keypoints"):
            write_coco(root / f"annotations/{task}_{split}2017.json", NUMBERS[split][::-1], form)
    assert samples(root.parent) == plain(tmp_path, splits=["train", "val"])


def test_roboflows_coco(tmp_path):
    root = write(tmp_path / "a", "{split}/{n}.jpg")
    parent = [{"id": 0, "name": "pets", "supercategory": "none"}]
    for split, numbers in NUMBERS.items():
        ids = (1, 2) if split == "train" else (2, 1)
        write_coco(root / split / "_annotations.coco.json", numbers, ids=ids, parent=parent)
    (root / "val").rename(root / "valid")
    assert samples(root) == plain(tmp_path)

    run = started("segment", root, tmp_path / "files", "pretrained=false", "batch_size=2")
    assert run.validation_data().dataset[0][1].tolist() == labels(4).tolist()
    other = unread("segment", "batch_size=2", data=root / "valid", files=run.files)
    other.scores_other_data = True
    other.read_data()
    assert other.dataset.splits["val"][0].labels().tolist() == labels(4).tolist()


def test_one_coco_file_is_held_out_from_and_may_be_named(tmp_path):
    root = write(tmp_path / "a", "images/{n}.jpg", splits=["train"])
    write_coco(root / "result.json", NUMBERS["train"], name="C:\\export\\{n}.jpg")
    expected = unsplit(plain(tmp_path, splits=["train"]))
    assert unsplit(samples(root)) == expected
    (root / "annotations").mkdir()
    (root / "result.json").rename(root / "annotations/val.json")
    with pytest.raises(InputError, match="none for training"):
        samples(root)
    assert unsplit(samples(root / "annotations/val.json")) == expected


def test_coco_leaves_out_boxes_and_pictures_that_are_scored(tmp_path, caplog):
    root = write(tmp_path, "images/{n}.jpg")
    write_coco(root / "train.json", [1, 2, 4])
    content = write_coco(root / "val.json", [4])
    content["annotations"].append({"image_id": 4, "category_id": 3, "bbox": [0, 0, 6, 4]})
    (root / "val.json").write_text(json.dumps(content))
    expected = labels(4)
    expected[:4, :6][expected[:4, :6] == 0] = 255
    splits = samples(root)[1]
    assert len(splits["train"]) == 2 and splits["val"] == [(80, expected.tolist())]
    assert "a box but no outline" in caplog.text and "are scored too" in caplog.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"category_id": 9}, "entry 0 of its annotations is faulty (the file lists no category_id"),
        ({"segmentation": [[0, 0, 1e9, 0, 5, 5]]}, "in or near the picture"),
        ({"segmentation": {"size": [24, 32], "counts": [5, 10**6]}}, "don't add up"),
        ({"segmentation": {"size": [24, 32], "counts": "0oooo0"}}, "mask of another size"),
        ({"segmentation": {"size": [24, 32], "counts": "0o"}}, "not COCO's run lengths"),
        ({"segmentation": {"size": [32, 24], "counts": "0"}}, "has the size [32, 24]"),
        ({"segmentation": []}, "Boxes alone can't train"),
    ],
)
def test_a_faulty_annotation_is_named(tmp_path, change, message):
    content = write_coco(write(tmp_path, "{n}.jpg") / "labels.json", [1, 2, 3])
    content["annotations"] = [entry | change for entry in content["annotations"]]
    (tmp_path / "labels.json").write_text(json.dumps(content))
    with pytest.raises(InputError, match=re.escape(message)):
        samples(tmp_path)


@pytest.mark.parametrize(
    ("images", "other", "message"),
    [
        ("{split}/images/{n}.jpg", "train/labels/1.txt", "YOLO's .txt labels"),
        ("images/{split}/{n}.jpg", "labels/train/1.txt", "YOLO's .txt labels"),
        ("JPEGImages/{n}.jpg", "Annotations/1.xml", "VOC's boxes"),
        ("{n}.jpg", "1.json", "LabelMe"),
        ("images/{n}.jpg", "masks.zip", "masks.zip is a"),
    ],
)
def test_a_refusal_names_the_format_that_it_saw(tmp_path, images, other, message):
    (write(tmp_path, images) / other).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / other).write_text("{}")
    with pytest.raises(InputError, match=re.escape(message)):
        samples(tmp_path)


@pytest.mark.parametrize(
    ("images", "masks", "folder"),
    [
        ("val/images/{n}.png", None, "val"),
        ("images/test/{n}.png", "masks/test/{n}.png", "images/test"),
    ],
)
def test_a_split_is_neither_trained_on_nor_dropped_in_silence(tmp_path, images, masks, folder):
    write(tmp_path, "images/{n}.png", "masks/{n}.png", splits=["train"])
    write(tmp_path, images, masks, splits=["val"])
    with pytest.raises(InputError, match=re.escape(f'ignore_files=["{folder}"]')):
        samples(tmp_path)
    assert len(unsplit(samples(tmp_path, "ignore_files=[val,test]"))[1]) == 4


def test_a_dry_run_of_a_started_run_reads_the_data_as_its_resume_would(tmp_path):
    data, run = write_scenes(tmp_path / "data", "images", "masks", all=10), tmp_path / "run"
    keys = "model=test_resnet", "pretrained=false"
    started("segment", data, run / "files", *keys)
    (run / "config.yaml").write_text(make_plan("segment", keys, data).to_yaml())
    write_scenes(data, "images/more", "masks/more", all=20)
    before = {path: path.read_bytes() for path in run.rglob("*.*")}
    assert "Pictures: 29 train, 1 val." in truestep("resume", run, "--dry-run").out
    assert {path: path.read_bytes() for path in run.rglob("*.*")} == before
    (data / "val.txt").write_text("scene 15\n")
    other = shutil.copytree(data, tmp_path / "other")
    for more in (["--dry-run"], ["--data", other], ["--data", other, "--dry-run"]):
        assert "val.txt puts 'scene 15' in val" in refusal("resume", run, *more)


def test_vocs_lists_may_not_overlap_or_be_empty(tmp_path):
    write(tmp_path, "JPEGImages/{n}.jpg", "SegmentationClass/{n}.png")
    (tmp_path / "classes.txt").write_text("\n".join(NAMES))
    (lists := tmp_path / "ImageSets/Segmentation").mkdir(parents=True)
    (lists / "train.txt").write_text("1\n2\n3\n4\n")
    (lists / "val.txt").write_text("")
    with pytest.raises(InputError, match=r"val\.txt has no rows"):
        samples(tmp_path)
    (lists / "val.txt").write_text("4\n5\n")
    with pytest.raises(InputError, match=r"'4' both .* splits_from=ImageSets/Segmentation"):
        samples(tmp_path)
    assert len(samples(tmp_path, "splits_from=ImageSets/Segmentation")[1]["train"]) == 3


@pytest.mark.parametrize("form", ["val_list.txt", "splits.json", "meta.csv"])
def test_the_key_that_a_list_of_splits_asks_for_reads_it(tmp_path, form):
    root = write(tmp_path / "a", "images/p{n}.png", "masks/p{n}.png")
    (root / "classes.txt").write_text("\n".join(NAMES))
    names = {split: [f"p{n}.png" for n in own] for split, own in NUMBERS.items()}
    if form == "val_list.txt":
        for split, own in names.items():
            (root / f"{split}_list.txt").write_text("".join(f"images/{n} masks/{n}\n" for n in own))
    elif form == "splits.json":
        (root / form).write_text(json.dumps(names, indent=1))
    else:
        rows = [f"{name},{split}" for split, own in names.items() for name in own]
        (root / form).write_text("\n".join(["file,set", *rows]))
    with pytest.raises(InputError) as error:
        samples(root)
    assert samples(root, re.search(r"splits_from=\S+", str(error.value))[0]) == plain(tmp_path)


def test_one_coco_file_does_not_pool_the_folders_of_splits(tmp_path):
    write(tmp_path, "images/{split}/{n}.png")
    numbers = [n for own in NUMBERS.values() for n in own]
    shape = {"category_id": 1, "segmentation": [[0, 0, 9, 0, 9, 9]]}
    content = {
        "images": [{"id": n, "file_name": f"{n}.png", "height": 24, "width": 32} for n in numbers],
        "annotations": [shape | {"image_id": n} for n in numbers],
        "categories": [{"id": 1, "name": "cat"}],
    }
    (tmp_path / "all.json").write_text(json.dumps(content))
    with pytest.raises(InputError, match="test is named as a split that is scored"):
        samples(tmp_path)
    _, found = unsplit(samples(tmp_path, "ignore_files=[val,test]"))
    assert [grey for grey, _ in found] == [20 * n for n in sorted(NUMBERS["train"])]
