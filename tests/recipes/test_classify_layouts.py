"""Classification data as it is published: split folders, tables of labels and flat folders."""

import re
import shutil
from pathlib import Path

import pytest
from PIL import Image

import truestep as ts
from support.picture_folders import COLOURS, write_classes, write_splits
from support.readers import opened

LABELS = {f"p{n}.png": ("cat", "dog", "éland")[n % 3] for n in range(12)}


def read(data, *overrides):
    return opened("classify", data, "model=cnn", *overrides).splits


def named(splits, *parts):
    """Each file's name with its class, or with the set of its classes."""
    found = {}
    for part in parts or (splits.train, splits.val):
        for path, label in zip(part.paths, part.labels, strict=True):
            several = splits.multi_label and {splits.classes[i] for i in label.nonzero()}
            found[Path(path).name] = several if splits.multi_label else splits.classes[label]
    return found


def write_pictures(folder, names=LABELS):
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        Image.new("RGB", (4, 4)).save(folder / name, "PNG")
    return folder


def table(header, row, labels=LABELS, end="\n"):
    rows = (
        row.format(name=n, stem=n[:-4], label=label, i=i)
        for i, (n, label) in enumerate(labels.items())
    )
    return end.join([*([header] if header else []), *rows, ""])


@pytest.mark.parametrize(
    ("train", "val"),
    [
        ("training_set", "test_set"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("train_images", "val_images"),
        ("TrainData", "TestData"),
        ("train", "eval"),
        ("train", "dev"),
    ],
)
def test_split_folders_are_recognised_and_the_classes_shown(tmp_path, caplog, train, val):
    write_classes(tmp_path / train, 2)
    write_classes(tmp_path / val, 1)
    write_pictures(tmp_path / "seg_pred")
    with caplog.at_level("INFO", "truestep"):
        assert read(tmp_path).classes == list(COLOURS)
    assert "blue 2 + 1, green 2 + 1, red 2 + 1" in caplog.text


def test_folders_that_may_be_splits_are_asked_about(tmp_path):
    write_classes(tmp_path / "first", 2)
    write_classes(tmp_path / "second", 1)
    with pytest.raises(ts.InputError, match=r"look like splits.*train_split=NAME"):
        read(tmp_path)
    assert len(read(tmp_path, "train_split=first", "val_split=second").val) == 3
    assert read(tmp_path, "train_split=.").classes == ["first", "second"]


def test_classes_that_mention_a_split_stay_classes(tmp_path):
    write_classes(tmp_path, 2, dict.fromkeys(["bullet train", "bus", "test tube"], (40, 40, 40)))
    assert read(tmp_path).classes == ["bullet train", "bus", "test tube"]


def test_val_may_lack_a_class_and_test_its_labels(tmp_path, caplog):
    shutil.rmtree(write_splits(tmp_path, 2, 1) / "val/green")
    write_pictures(tmp_path / "test")
    assert read(tmp_path, "score_on=test").val.labels == [0, 2]
    assert "No validation picture has these classes: 'green'" in caplog.text
    shutil.rmtree(tmp_path / "val")
    splits = read(tmp_path)
    assert (len(splits.train), len(splits.val)) == (3, 3)


def test_pictures_without_an_extension_are_read(tmp_path):
    write_splits(tmp_path, 1, 1)
    for name in ("photo", "IMG 2020.05.17"):
        Image.new("RGB", (4, 4)).save(tmp_path / "train/red" / name, "JPEG")
    (tmp_path / "train/red/README").write_text("red ones")
    assert {"photo", "IMG 2020.05.17", "0.png"} == named(read(tmp_path)).keys()


@pytest.mark.parametrize(
    ("file", "folder", "text"),
    [
        ("labels.csv", "", table("file,label", "{name},{label}")),
        ("labels.tsv", "images", table("label\tpath", "{label}\timages/{name}")),
        ("Labels.CSV", "images", "\ufeff" + table("Image;Class", '"{name}"; {label} ', end="\r\n")),
        ("labels.csv", "images", table("", "{name},{label}")),
        ("labels.csv", "images/batch", table(",id,breed,age", "{i},{stem},{label},{i}")),
        ("train.csv", "train", table("Datei,Tier", "C:\\me\\train\\{name},{label}")),
        ("labels.csv", "", "My pets,\n,\n" + table("file,label", "{name},{label}") + ",\nEnd,\n"),
    ],
    ids=["beside", "tsv", "excel", "no header", "pandas", "windows paths", "title and note"],
)
def test_a_table_as_spreadsheets_save_it(tmp_path, file, folder, text):
    write_pictures(tmp_path / folder)
    (tmp_path / file).write_bytes(text.encode())
    assert named(read(tmp_path)) == named(read(tmp_path / file)) == LABELS


def test_kaggles_layout_with_numbered_files_and_labels(tmp_path):
    labels = {f"{n}.png": "1.0" if n % 2 else "0" for n in range(8)}
    write_pictures(tmp_path / "train", labels)
    write_pictures(tmp_path / "test", labels)
    (tmp_path / "train.csv").write_text(table("id,target", "{stem},{label}", labels))
    (tmp_path / "test.csv").write_text(table("id", "{stem}", labels))
    (tmp_path / "sample_submission.csv").write_text(table("id,target", "{stem},0", labels))
    (tmp_path / "classes.txt").write_text("even\nodd\n")
    splits = read(tmp_path)
    assert named(splits) == {f"{n}.png": ("even", "odd")[n % 2] for n in range(8)}
    assert all("/train/" in path for path in (*splits.train.paths, *splits.val.paths))


def test_a_column_or_a_second_table_gives_the_split(tmp_path):
    write_pictures(tmp_path)
    rows = [f"{name},{label}" for name, label in LABELS.items()]
    marked = [f"{row},{'Train' if i < 9 else 'valid'}" for i, row in enumerate(rows)]
    (tmp_path / "all.csv").write_text("\n".join(["file,label,split", *marked]))
    splits = read(tmp_path)
    assert list(named(splits, splits.val)) == list(LABELS)[9:]
    (tmp_path / "all.csv").unlink()
    (tmp_path / "train.csv").write_text("\n".join(rows[:9]))
    (tmp_path / "val.csv").write_text("\n".join(rows[9:]))
    assert read(tmp_path).val.paths == splits.val.paths


@pytest.mark.parametrize(
    "text",
    [
        "file,label\np0.png,cat\np1.png,dog\np2.png,cat;dog\np3.png,\n",
        'file,label\np0.png,cat\np1.png,dog\np2.png,"cat, dog"\np3.png,\n',
        "file,tags\np0.png,cat\np1.png,dog\np2.png,dog cat\np3.png,\n",
        "file,cat,dog\np0.png,1,0\np1.png,0,1\np2.png,1,1\np3.png,0,0\n",
    ],
    ids=["semicolon", "comma", "space", "columns"],
)
def test_several_labels_a_picture(tmp_path, text):
    (write_pictures(tmp_path, list(LABELS)[:4]) / "labels.csv").write_text(text)
    expected = {"p0.png": {"cat"}, "p1.png": {"dog"}, "p2.png": {"cat", "dog"}, "p3.png": set()}
    assert named(read(tmp_path)) == expected


def test_a_label_may_hold_spaces_and_commas(tmp_path):
    labels = dict(
        zip(LABELS, ["hot dog", "dog", "sled dog", "tench, Tinca tinca"] * 3, strict=True)
    )
    (write_pictures(tmp_path) / "labels.csv").write_text(
        table("file,labels", '{name},"{label}"', labels)
    )
    assert named(read(tmp_path)) == labels


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (table("file,kind,owner", "{name},{label},me"), "label_column=NAME"),
        (
            table("file,label", "{name},{label}") + "p0.png,dog\n",
            ":14: p0.png already has the label",
        ),
        (table("file,label", "{name},{label}") + "p0.png,cat,dog\n", ":14: the row has more cells"),
        (table("file,label", "other{name},{label}"), "must have a column that names pictures"),
        (table("file,label", "{name},{label}") + "lost.png,cat\n", "lost.png does not exist"),
    ],
    ids=["two columns", "two labels", "ragged", "other files", "missing file"],
)
def test_an_ambiguous_table_is_refused(tmp_path, text, message):
    (write_pictures(tmp_path) / "labels.csv").write_text(text)
    with pytest.raises(ts.InputError, match=re.escape(message)):
        read(tmp_path)


def test_folders_of_runs_or_of_unlabelled_pictures_are_no_classes(tmp_path):
    write_pictures(tmp_path / "images")
    write_pictures(tmp_path / "test", ["unknown.png"])
    (tmp_path / "runs").mkdir()
    (tmp_path / "labels.csv").write_text(table("file,label", "{name},{label}"))
    assert named(read(tmp_path)) == LABELS


def test_a_table_that_contradicts_class_folders_stops_the_run(tmp_path):
    write_pictures(tmp_path / "a", list(LABELS)[:6])
    write_pictures(tmp_path / "b", list(LABELS)[6:])
    (tmp_path / "more.csv").write_text(table("file,kind,owner", "{name},{label},me"))
    with pytest.raises(
        ts.InputError, match=r"labels=more\.csv and label_column=NAME.*ignore_files"
    ):
        read(tmp_path)
    assert read(tmp_path, "ignore_files=[more.csv]").classes == ["a", "b"]
    assert named(read(tmp_path, "labels=more.csv", "label_column=kind")) == LABELS


@pytest.mark.parametrize(
    ("file", "folder", "text"),
    [
        ("LOC_val_solution.csv", "", "ImageId,PredictionString\nv2,blue 1 2 3 4\nv1,red 0 0 1 1"),
        ("val.txt", "", "v1.JPEG 2\nv2.JPEG 0\n"),
        ("val/val_annotations.txt", "images", "v1.JPEG\tred\t0\t1\nv2.JPEG\tblue\t2\t1\n"),
        ("imagenet_2012_validation_synset_labels.txt", "", "red\nblue\n"),
    ],
)
def test_imagenets_flat_val(tmp_path, file, folder, text):
    write_classes(tmp_path / "train", 2)
    write_pictures(tmp_path / "val" / folder, ["v1.JPEG", "v2.JPEG"])
    (tmp_path / file).write_text(text)
    splits = read(tmp_path)
    assert named(splits, splits.val) == {"v1.JPEG": "red", "v2.JPEG": "blue"}
    (tmp_path / file).write_text("v1.JPEG,red\nv2.JPEG,bleu\n")
    with pytest.raises(ts.InputError, match=":2: 'bleu' is no class"):
        read(tmp_path)
