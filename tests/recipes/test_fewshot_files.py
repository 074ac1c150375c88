"""Reading few-shot data: its three forms, untidy folders, and what is refused."""

import os
import pickle
import shutil
import unicodedata

import numpy as np
import pytest
import torch
from PIL import Image

from support.command import refusal
from support.readers import opened, read_fewshot, unread
from support.shapes import clusters, glyphs, save, write_embeddings, write_glyphs
from truestep.errors import InputError
from truestep.recipes.common.files import RunFiles
from truestep.recipes.fewshot import sources


def stacked(split):
    return torch.stack(list(split.classes.values()))


def test_embeddings_are_grouped_by_class_at_any_level_of_the_published_tree(tmp_path):
    vectors = {split: clusters(4, seed=n) for n, split in enumerate(sources.SPLITS)}
    for split, own in vectors.items():
        write_embeddings(tmp_path / "miniImageNet/center", split, own)
    for level in ("", "miniImageNet", "miniImageNet/center"):
        for split, found in read_fewshot(tmp_path / level, 28).items():
            np.testing.assert_array_equal(stacked(found), vectors[split])

    write_embeddings(tmp_path / "miniImageNet/multiview", "train", vectors["train"])
    with pytest.raises(InputError, match=r"several sets.*center.*multiview"):
        read_fewshot(tmp_path, 28)


class Command:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (str(self.marker),)


def test_a_pickle_runs_no_code(tmp_path):
    (tmp_path / "train_embeddings.pkl").write_bytes(pickle.dumps(Command(tmp_path / "made")))
    with pytest.raises(InputError, match=r"train_embeddings\.pkl"):
        read_fewshot(tmp_path, 28)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    "content, cause",
    [
        ([1, 2], "must hold a dict"),
        ({"keys": ["a-b-c"]}, "must hold a dict"),
        ({"keys": ["a-b-c"], "embeddings": np.ones((2, 3))}, "1 keys for 2 embeddings"),
        ({"keys": ["cat.jpg"], "embeddings": np.ones((1, 3))}, "key 0 is 'cat.jpg'"),
        ({"keys": ["a-b-c"], "embeddings": np.ones(3)}, r"shape \(3,\)"),
        ({"keys": ["a-b-c"], "embeddings": np.array([["x"]])}, "array of numbers"),
        ({"keys": ["a-b-c"] * 2, "embeddings": np.array([[1], [np.nan]])}, "row 1 is not finite"),
    ],
)
def test_bad_embeddings_are_named(tmp_path, content, cause):
    (tmp_path / "train_embeddings.pkl").write_bytes(pickle.dumps(content))
    with pytest.raises(InputError, match=rf"train_embeddings\.pkl.*{cause}"):
        read_fewshot(tmp_path, 28)


def test_splits_must_have_one_width(tmp_path):
    write_embeddings(tmp_path, "train", clusters(4, width=12))
    write_embeddings(tmp_path, "val", clusters(4, width=8))
    with pytest.raises(InputError, match=r"val_embeddings\.pkl holds vectors of 8 .* of 12"):
        read_fewshot(tmp_path, 28)


@pytest.mark.parametrize("size", [16, 10])
def test_an_archive_and_folders_give_the_same_pixels(tmp_path, size):
    images = glyphs(5)
    np.savez(tmp_path / "glyphs.npz", train=images[:3], test=images[3:])
    write_glyphs(tmp_path / "folders/Train", images[:3])
    write_glyphs(tmp_path / "folders/valid", images[3:], "new")
    archive, folders = read_fewshot(tmp_path, size), read_fewshot(tmp_path / "folders", size)
    for split in sources.SPLITS:
        assert torch.equal(stacked(archive[split]), stacked(folders[split]))
    assert stacked(archive["val"]).shape == (2, 6, 3, size, size)


@pytest.mark.parametrize(
    "arrays, cause",
    [
        ({"images": glyphs(2)}, "no array named 'train'"),
        ({"train": glyphs(2), "valid": glyphs(2)}, "'valid', which would not be read as the val"),
        ({"train": glyphs(2) / 255}, "is float64 of shape"),
        ({"train": glyphs(2)[0]}, r"shape \(6, 16, 16\)"),
        ({"train": np.array([{}])}, "can't be read"),
        ({"train": glyphs(2), "train_classes": ["a", "a"]}, "2 different names"),
    ],
)
def test_bad_archives_are_named(tmp_path, arrays, cause):
    np.savez(tmp_path / "glyphs.npz", **arrays)
    with pytest.raises(InputError, match=rf"glyphs\.npz.*{cause}"):
        read_fewshot(tmp_path / "glyphs.npz", 16)


def test_cut_and_oversized_archives_are_refused(tmp_path, monkeypatch):
    path = tmp_path / "glyphs.npz"
    np.savez(path, train=glyphs(2))
    monkeypatch.setattr(sources, "MAX_ARRAY_BYTES", 1000)
    with pytest.raises(InputError, match="more than the limit"):
        read_fewshot(path, 16)
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(InputError, match="can't be read"):
        read_fewshot(path, 16)


def test_untidy_folders_read_as_tidy_ones(tmp_path):
    (images,) = glyphs(1, examples=4)
    own = tmp_path / unicodedata.normalize("NFD", "café au lait")
    exif = Image.Exif()
    exif[0x0112] = 6
    save(Image.fromarray(images[0]).convert("RGBA"), own / "0.PNG")
    save(Image.fromarray(images[1]).convert("P"), own / "1 é.png")
    save(Image.fromarray(images[2]).convert("CMYK"), own / "2.TIF")
    save(Image.fromarray(np.rot90(images[3])), own / "3.png", exif=exif)
    (tmp_path / "__MACOSX").mkdir()
    for litter in (tmp_path / ".DS_Store", own / "._0.PNG", own / "Thumbs.db"):
        litter.write_bytes(b"\0")
    classes = read_fewshot(tmp_path, 16)["train"].classes
    assert list(classes) == ["café au lait"]
    np.testing.assert_array_equal(classes["café au lait"], np.stack([images] * 3, axis=1))


def test_without_splits_whole_classes_are_held_out(tmp_path, caplog):
    caplog.set_level("INFO", "truestep")
    splits = read_fewshot(write_glyphs(tmp_path, glyphs(10, examples=1)), 16)
    assert [len(split.classes) for split in splits.values()] == [6, 2, 2]
    assert len({name for split in splits.values() for name in split.classes}) == 10
    assert "is not split" in caplog.text


def test_classes_in_two_splits_stop_the_run(tmp_path):
    for split in ("train", "test"):
        write_glyphs(tmp_path / split, glyphs(2, examples=2))
    with pytest.raises(InputError, match=r"shares 2 classes .* train_on_scored=true"):
        read_fewshot(tmp_path, 16)
    opened("fewshot", tmp_path, "ways=2", "queries=1", "train_on_scored=true")


@pytest.mark.parametrize(
    "keys, cause",
    [
        (["ways=3", "queries=5"], "the class 'new 01' has 5 examples, but a task needs 6"),
        (["ways=4", "queries=2"], "has 3 classes, but a task needs ways=4"),
    ],
)
def test_too_few_examples_are_named_before_training(tmp_path, keys, cause):
    data = tmp_path / "data"
    write_glyphs(data / "train", glyphs(4))
    (write_glyphs(data / "test", glyphs(3), "new") / "new 01/0.png").unlink()
    message = refusal("train", "fewshot", *keys, "--data", data, "--out", tmp_path / "run")
    assert cause in message and str(data / "test") in message
    assert not (tmp_path / "run").exists()


def test_omniglot_is_read_as_it_is(shared):
    splits = read_fewshot(shared / "data/omniglot", 28)
    assert [len(split.classes) for split in splits.values()] == [806, 158, 659]
    assert splits["val"].classes["Balinese/character01"].shape == (20, 3, 28, 28)


def test_a_started_run_keeps_its_classes_apart_and_leaves_out_a_bad_picture(tmp_path):
    data, files = (
        write_glyphs(tmp_path / "data", glyphs(11, examples=3)),
        RunFiles(tmp_path / "files"),
    )
    (data / "class 01/0.png").write_text("<html>")
    keys = ("ways=2", "queries=1")
    first = unread("fewshot", *keys, data=data, files=files)
    first.read_data()
    first.holdout.keep()
    assert len(first.splits["train"].classes["class 01"]) == 2
    shutil.rmtree(data / "class 00")
    later = unread("fewshot", *keys, data=data, files=files)
    later.read_data()
    assert (
        list(later.splits["test"].classes)
        == list(first.splits["test"].classes)
        == ["class 04", "class 09"]
    )


def test_a_split_that_would_be_passed_over_stops_the_run(tmp_path):
    write_embeddings(tmp_path / "vectors", "train", clusters(5))
    write_embeddings(tmp_path / "vectors", "valid", clusters(5))
    with pytest.raises(InputError, match=r"valid_embeddings\.pkl is named as the val split"):
        read_fewshot(tmp_path / "vectors", 16)

    write_glyphs(tmp_path / "pictures", glyphs(5, 1))
    (tmp_path / "pictures/test.csv").write_text("filename,label\n0.png,class 04\n")
    with pytest.raises(InputError, match=r"test\.csv puts '0\.png' in test.*ignore_files"):
        read_fewshot(tmp_path / "pictures", 16)
