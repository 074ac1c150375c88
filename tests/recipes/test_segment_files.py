"""Reading segmentation data: its layouts, untidy files, and what is refused."""

import shutil
import unicodedata
import zipfile

import numpy as np
import pytest
from PIL import Image

from support.command import refusal
from support.readers import read_layout
from support.shapes import save, write_scenes
from truestep.errors import InputError


@pytest.fixture
def data(tmp_path):
    return write_scenes(tmp_path / "data")


def contents(layout):
    masks = {name: [p.labels().tolist() for p in pairs] for name, pairs in layout.splits.items()}
    return masks, layout.classes, layout.training_pixels


def sizes(layout):
    return {name: len(pairs) for name, pairs in layout.splits.items()}


def test_splits_may_lie_inside_or_outside_the_folders(data, tmp_path):
    layout = read_layout(data)
    assert sizes(layout) == {"train": 8, "val": 2, "test": 3}
    assert sum(layout.training_pixels) == 8 * 31 * 40
    inside = write_scenes(tmp_path / "inside", "images/{}", "masks/{}")
    assert contents(read_layout(inside)) == contents(layout)


def test_without_a_validation_split(tmp_path, caplog):
    caplog.set_level("INFO", "truestep")
    layout = read_layout(write_scenes(tmp_path / "flat", "images", "masks", all=12))
    assert sizes(layout) == {"train": 10, "val": 2} and "held out: 2 of 12" in caplog.text
    assert not set(layout.splits["train"]) & set(layout.splits["val"])

    layout = read_layout(write_scenes(tmp_path / "two", train=3, test=2))
    assert layout.splits["val"] == layout.splits["test"] and "test serves" in caplog.text


def test_a_test_split_without_masks_is_left_out(data):
    shutil.rmtree(data / "test/masks")
    assert sizes(read_layout(data)) == {"train": 8, "val": 2}


def test_untidy_files_read_as_tidy_ones(data):
    tidy = contents(read_layout(data))
    images, masks = data / "train/images", data / "train/masks"
    (data / "classes.txt").unlink()
    (data / "Classes.TXT").write_bytes(b"\xef\xbb\xbfground \r\n\r\n red\r\ngreen\r\n\r\n")
    (data / "val").rename(data / "Valid")
    (data / "test/images").rename(data / "test/Images")
    (images / "scene 0.png").rename(images / "Scene 0.PNG")
    (images / "scene 1.png").rename(images / unicodedata.normalize("NFD", "scene 1é.png"))
    (masks / "scene 1.png").rename(masks / "scene 1é.png")

    palette = Image.open(masks / "scene 2.png").copy()
    palette.putpalette(list(range(255, -1, -1)) * 3)
    palette.save(masks / "scene 2.png")
    wide = np.array(Image.open(masks / "scene 3.png")).astype(np.uint16)
    Image.fromarray(wide).save(masks / "scene 3.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    sideways = Image.open(images / "scene 4.png").rotate(90, expand=True).convert("CMYK")
    sideways.save(images / "scene 4.JPG", exif=exif)
    (images / "scene 4.png").unlink()
    (data / "__MACOSX").mkdir()
    for litter in (images / ".DS_Store", images / "._scene 5.png", masks / "Thumbs.db"):
        litter.write_bytes(b"\0")
    assert contents(read_layout(data)) == tidy


def test_classes_are_counted_without_a_list(data):
    with pytest.raises(InputError, match=r"num_classes is 5, but .*classes\.txt has 3"):
        read_layout(data, "num_classes=5")
    (data / "classes.txt").unlink()
    assert read_layout(data).classes == ["0", "1", "2"]
    with pytest.warns(UserWarning, match="holds these classes: 3, 4"):
        assert len(read_layout(data, "num_classes=5").classes) == 5


def test_cityscapes_ids_become_its_19_training_classes(tmp_path):
    ids = np.array([[0, 7, 8, 9], [24, 26, 29, 33]], np.uint8)
    for split, city in (("train", "ulm"), ("train", "jena"), ("val", "lindau"), ("test", "bonn")):
        name = f"{split}/{city}/{city}_000000_000019"
        save(Image.new("RGB", (4, 2)), tmp_path / f"leftImg8bit/{name}_leftImg8bit.png")
        save(Image.fromarray(ids), tmp_path / f"gtFine/{name}_gtFine_labelIds.png")
        save(Image.new("RGBA", (4, 2)), tmp_path / f"gtFine/{name}_gtFine_color.png")
        save(Image.new("I;16", (4, 2), 26001), tmp_path / f"gtFine/{name}_gtFine_instanceIds.png")
    with pytest.warns(UserWarning, match="holds these classes: building, wall"):
        layout = read_layout(tmp_path)
    assert sizes(layout) == {"train": 2, "val": 1}
    assert len(layout.classes) == 19 and layout.classes[13] == "car"
    assert layout.splits["val"][0].labels().tolist() == [[255, 0, 1, 255], [11, 13, 255, 18]]


@pytest.mark.parametrize(
    "name, picture, cause",
    [
        ("val/images/lonely.png", Image.new("RGB", (40, 32)), "has no mask in"),
        ("val/masks/scene 1.png", Image.new("L", (20, 16)), "is 40x32 pixels, but its mask"),
        ("test/masks/scene 2.png", Image.new("L", (40, 32), 3), "holds the label 3, but"),
        ("train/masks/scene 1.png", Image.new("I;16", (40, 32), 300), "values from 300 to 300"),
        ("train/masks/scene 1.png", Image.new("RGB", (40, 32)), "of mode RGB"),
        ("train/images/scene 1.jpg", Image.new("RGB", (40, 32)), "have the same name"),
        ("train/images/scene 1.png", None, "not a picture"),
    ],
)
def test_a_bad_file_is_named_before_training(data, tmp_path, name, picture, cause):
    if picture is None:
        (data / name).write_text("not found")
    else:
        picture.save(data / name)
    message = refusal("train", "segment", "--data", data, "--out", tmp_path / "run")
    assert cause in message and str(data / name) in message
    assert not (tmp_path / "run").exists()


def test_class_numbers_in_a_jpeg_are_refused(data):
    mask = data / "train/masks/scene 0.png"
    Image.open(mask).save(mask.with_suffix(".jpg"))
    mask.unlink()
    with pytest.raises(InputError, match=r"scene 0\.jpg is a JPEG"):
        read_layout(data)


def test_black_and_white_masks_are_not_taken_for_one_class(data):
    for mask in (data / "train/masks").iterdir():
        Image.open(mask).point(lambda label: 255 * (label > 0)).save(mask)
    with pytest.raises(InputError, match="255 means 'ignore'"):
        read_layout(data)


def test_a_mask_without_a_picture_is_reported(data):
    (data / "train/images/scene 7.png").unlink()
    with pytest.raises(InputError, match=r"such as scene 7\.png.* max_bad_pictures=0\.13"):
        read_layout(data)
    with pytest.warns(UserWarning, match=r"scene 7\.png has no picture"):
        assert sizes(read_layout(data, "max_bad_pictures=0.13"))["train"] == 7


@pytest.mark.parametrize(
    "key, cause",
    [
        ("batch_size=9", "8 training pictures, fewer than batch_size=9"),
        ("batch_size=1", "batch_size"),
        ("class_weights=[1, 2]", "class_weights has 2 entries"),
        ("model=resnet81", "Did you mean 'resnet18'"),
        ("model=test_vit", "test_vit can't be built"),
        ("model=cnn", "cnn can't be built"),
    ],
)
def test_settings_that_do_not_fit_are_refused(data, tmp_path, key, cause):
    arguments = ("--data", data, "--out", tmp_path / "run")
    assert cause in refusal("train", "segment", "pretrained=false", key, *arguments)


def test_a_folder_of_another_kind_is_explained(tmp_path):
    with pytest.raises(InputError, match=r"has no images folder.*leftImg8bit"):
        read_layout(tmp_path)


def test_camvid_is_read_as_it_is(shared, tmp_path):
    with zipfile.ZipFile(shared / "data/camvid/camvid_160x120.zip") as archive:
        archive.extractall(tmp_path)
    layout = read_layout(tmp_path)
    assert sizes(layout) == {"train": 367, "val": 101, "test": 233} and len(layout.classes) == 11
