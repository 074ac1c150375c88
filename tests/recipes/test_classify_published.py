"""Published layouts give what class folders give, and files that disagree stop the run."""

import json
import re
import shlex
from pathlib import Path

import pytest
from PIL import Image

import truestep as ts
from support.readers import opened, started
from support.shards import write_parquet
from truestep.recipes.common import picture_index

CLASSES = ["Bengal", "great_dane", "pug"]
PETS = [(f"{CLASSES[n % 3]}_{n}", n % 3, ("train", "val", "test")[n // 9]) for n in range(27)]


def picture(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (4, 4)).save(path, "PNG")


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def lay_out(root, place, tables, splits="train val test"):
    """Write the pets of `splits` at `place`, with a row each in `tables`: {file: (head, row)}."""
    texts = {}
    for name, number, split in (pet for pet in PETS if pet[2] in splits):
        flags = [int(number == own) for own in range(3)]
        values = {"name": name, "label": CLASSES[number], "n": number, "split": split}
        values |= {"hot": flags, "id": number + 1, "serial": name.rpartition("_")[2]}
        values["Split"] = {"train": "Training", "val": "Validation", "test": "Test"}[split]
        values["trainval"] = split.replace("train", "trainval")
        picture(root / place.format(**values))
        for file, (head, row) in tables.items():
            texts.setdefault(file.format(**values), [head]).append(row.format(**values))
    for file, lines in texts.items():
        write(root / file, "\n".join([*filter(None, lines), ""]))
    return root


def read(data, *keys):
    return opened("classify", data, "model=cnn", "score_on=test", *keys).splits


def samples(splits):
    parts = [part for part in (splits.train, splits.val, splits.test) if part]
    pairs = (zip(part.paths, part.labels, strict=True) for part in parts)
    return splits.classes, [sorted((Path(p).stem, label) for p, label in own) for own in pairs]


def in_class_folders(root, splits="train val test"):
    place = "{split}/{label}/{name}.jpg" if " " in splits else "{label}/{name}.jpg"
    return samples(read(lay_out(root / "class folders", place, {}, splits)))


ROW = "file_name,label", "{name}.jpg,{label}"
HOT = "image,Bengal,great_dane,pug,UNK", "{name},{hot[0]}.0,{hot[1]}.0,{hot[2]}.0,0.0"
JSON = "", '{{"file_name": "{name}.jpg", "label": "{label}", "box": {{"x": [1]}}, "w": {serial}}}'
ROBOFLOW = "filename, Bengal, great_dane, pug", "{name}.jpg, {hot[0]}, {hot[1]}, {hot[2]}"
LAYOUTS = {
    "metadata.csv": ("{split}/{name}.jpg", {"{split}/metadata.csv": ROW}),
    "metadata.jsonl": ("data/{split}/{name}.jpg", {"data/{split}/metadata.jsonl": JSON}),
    "one metadata.csv": (
        "{split}/{name}.jpg",
        {"metadata.csv": (ROW[0], "{split}/{name}.jpg,{label}")},
    ),
    "roboflow": ("{split}/{name}.jpg", {"{split}/_classes.csv": ROBOFLOW}),
    "a table a split": ("images/{name}.jpg", {"{split}.csv": ROW}),
    "tables beside class folders": ("{label}/{name}.jpg", {"{split}.csv": ROW}),
    "a split column beside class folders": (
        "{label}/{name}.jpg",
        {"all.csv": ("id,split", "{name},{split}")},
    ),
    "lists with names": ("my pets/{name}.jpg", {"{split}.txt": ("", "my pets/{name}.jpg {label}")}),
    "lists with numbers": (
        "images/{label}/{name}.jpg",
        {"{split}_list.txt": ("", "images/{label}/{name}.jpg {n}")},
    ),
    "lists without labels": ("{label}/{name}.jpg", {"splits/{split}.txt": ("", "{label}/{name}")}),
    "lists and a table": (
        "images/{name}.jpg",
        {"{split}.txt": ("", "{name}"), "labels.csv": ROW},
    ),
    "isic 2018": (
        "ISIC2018_Task3_{Split}_Input/{name}.jpg",
        {"ISIC2018_Task3_{Split}_GroundTruth/ISIC2018_Task3_{Split}_GroundTruth.csv": HOT},
    ),
    "tables that agree with the folders": (
        "{split}/{label}/{name}.jpg",
        {
            "{split}.txt": ("", "{label}/{name}.jpg {n}"),
            "{split}/metadata.csv": ("file_name,text", "{label}/{name}.jpg,Pet {serial}"),
            "sizes.csv": ("file,width,height", "{name}.jpg,{id}00,{id}00"),
        },
    ),
}


@pytest.mark.parametrize(("place", "tables"), LAYOUTS.values(), ids=LAYOUTS)
def test_a_layout_gives_the_samples_and_splits_of_class_folders(tmp_path, place, tables):
    data = lay_out(tmp_path / "data", place, tables)
    write(data / "README.txt", "Pets.\n")
    assert samples(read(data)) == in_class_folders(tmp_path)


@pytest.mark.parametrize("layout", ["metadata.csv", "tables beside class folders"])
def test_val_split_false_holds_out_from_the_training_split_alone(tmp_path, layout):
    data = lay_out(tmp_path / "data", *LAYOUTS[layout])
    assert samples(read(data, "val_split=false")) == in_class_folders(tmp_path, "train")


def test_val_split_names_the_folder_of_a_table(tmp_path):
    splits = read(lay_out(tmp_path, *LAYOUTS["metadata.csv"]), "val_split=test")
    assert {Path(path).parent.name for path in splits.val.paths} == {"test"}


def test_food_101(tmp_path, caplog):
    lists = {"meta/{split}.txt": ("", "{label}/{name}")}
    data = lay_out(tmp_path / "data/food-101", "images/{label}/{name}.jpg", lists, "train test")
    for name in ("meta/classes.txt", "meta/labels.txt", "license_agreement.txt"):
        write(data / name, "\n".join(CLASSES))
    write(data / "meta/test.json", json.dumps({"pug": ["pug/pug_20"]}))
    with caplog.at_level("INFO", "truestep"):
        found = samples(read(data.parent))
    assert found == in_class_folders(tmp_path, "train test")
    assert "Read as test: 9 .jpg files in food-101/images/." in caplog.text
    assert re.search(r"Passed over: .*license_agreement\.txt", caplog.text)


def test_oxford_pets(tmp_path):
    row = "{name} {id} {hot[0]} 1"
    lists = {"annotations/{trainval}.txt": ("", row), "annotations/list.txt": ("#Image ID", row)}
    data = lay_out(tmp_path / "data", "images/{name}.jpg", lists, "train test")
    lay_out(data, "annotations/trimaps/{name}.png", {"annotations/xmls/{name}.xml": ("", "<a/>")})
    picture(data / "images/pug_99.jpg")
    write(data / "images/pug_2.mat", "")
    splits = read(data)
    assert samples(splits) == in_class_folders(tmp_path, "train test")
    assert all("/images/" in path for path in splits.train.paths)
    assert read(data, "label_column=3").classes == ["0", "1"]


def test_isic_2019_holds_out_what_class_folders_do_and_its_test_weights_are_no_classes(tmp_path):
    tables = {
        "ISIC_2019_{Split}_GroundTruth.csv": HOT,
        "ISIC_2019_{Split}_Metadata.csv": ("image,age,sex", "{name},{serial},f"),
    }
    place = "ISIC_2019_{Split}_Input/{name}.jpg"
    data = lay_out(tmp_path / "data", place, tables, "train")
    assert samples(read(data)) == in_class_folders(tmp_path / "one", "train")
    weighted = f"{HOT[0]},score_weight,validation_weight", f"{HOT[1]},1.0,{{hot[0]}}"
    lay_out(data, place, tables | {"ISIC_2019_{Split}_GroundTruth.csv": weighted}, "test")
    assert samples(read(data)) == in_class_folders(tmp_path, "train test")


@pytest.mark.parametrize("key", ["train.txt", "classes.txt"])
def test_the_numbers_of_a_flat_split_follow_the_training_list_or_the_class_list(tmp_path, key):
    data = lay_out(tmp_path / "data", "train/{label}/{name}.jpg", {}, "train")
    lay_out(data, "val/{name}.jpg", {}, "val")
    for split in ("train", "val") if key == "train.txt" else ("val",):
        rows = (f"{name}.jpg {2 - number}\n" for name, number, own in PETS if own == split)
        write(data / f"{split}.txt", "".join(rows))
    write(data / "classes.txt", "\n".join(CLASSES[::-1]) if key == "classes.txt" else "other")
    assert samples(read(data)) == in_class_folders(tmp_path, "train val")


def test_the_features_in_a_test_table_are_no_labels(tmp_path):
    train = {"train.csv": ("id,sex,target", "{name},s{hot[0]},{label}")}
    data = lay_out(tmp_path / "data", "{split}/{name}.jpg", train, "train")
    lay_out(data, "{split}/{name}.jpg", {"test.csv": ("id,sex", "{name},s{hot[0]}")}, "test")
    assert samples(read(data)) == in_class_folders(tmp_path, "train")


def test_a_class_may_have_the_heading_of_a_column_of_labels(tmp_path):
    tables = {"labels.csv": ("file,X,Y,Z", ROBOFLOW[1])}
    assert read(lay_out(tmp_path, "{name}.jpg", tables)).classes == ["X", "Y", "Z"]


def test_tables_of_numbers_do_not_name_pictures_that_are_numbered(tmp_path):
    lay_out(tmp_path, "{label}/{serial}.jpg", {"train_log.csv": ("epoch,lr", "{serial},0.{id}")})
    write(tmp_path / "names.csv", "id,label\n0,cat\n1,dog\n2,other dog\n")
    assert read(tmp_path).classes == CLASSES


def test_a_training_table_with_unclear_labels_does_not_yield_to_the_validation_table(tmp_path):
    lay_out(tmp_path, "{name}.jpg", {"train.csv": ("file,kind,by", "{name},{label},me")}, "train")
    with pytest.raises(ts.InputError, match=r"which column of .*train\.csv"):
        read(lay_out(tmp_path, "{name}.jpg", {"val.csv": ROW}, "val"))


def test_a_json_list_gives_several_labels_and_a_vector_is_refused(tmp_path):
    row = '{{"file_name": "{name}.jpg", "labels": ["{label}", "pet, tame"]}}'
    splits = read(lay_out(tmp_path, "{name}.jpg", {"metadata.jsonl": ("", row)}))
    assert splits.classes == ["Bengal", "great_dane", "pet, tame", "pug"]
    assert all(label.sum() == 2 and label[2] for label in splits.train.labels)
    row = '{{"file_name": "{name}.jpg", "labels": {hot}}}'
    with pytest.raises(ts.InputError, match="vector of 0 and 1"):
        read(lay_out(tmp_path, "{name}.jpg", {"metadata.jsonl": ("", row)}))


def test_a_missing_picture_is_not_taken_from_another_split(tmp_path):
    lay_out(tmp_path, "{split}/{name}.jpg", {"{split}/metadata.csv": ROW})
    (tmp_path / "test/pug_20.jpg").rename(tmp_path / "train/pug_20.jpg")
    assert all("/test/" in path for path in read(tmp_path).test.paths)
    assert len(read(tmp_path).train) == 9


def test_pictures_that_are_scored_are_not_trained_on(tmp_path, caplog):
    lay_out(tmp_path, "{name}.jpg", {"train.csv": ROW})
    lay_out(tmp_path, "{name}.jpg", {"val.csv": ROW}, "val")
    assert len(read(tmp_path).train) == 18
    assert "9 pictures are listed for training and also for scoring" in caplog.text
    assert len(read(tmp_path, "train_on_scored=true").train) == 27


@pytest.mark.parametrize(
    ("place", "tables", "key", "sizes"),
    [
        ("part_{hot[0]}/{name}.jpg", {"labels.csv": ROW}, "labels=", [24, 3]),
        (
            "part_{hot[0]}/{name}.jpg",
            {"part_{hot[0]}/metadata.csv": ROW},
            "labels=",
            [24, 3],
        ),
        ("part_{hot[0]}/{name}.jpg", {"{split}.csv": ROW}, "labels=", [9, 9, 9]),
        ("{split}/{name}.jpg", {"train.csv": ROW}, "train_split=", [24, 3]),
        ("{split}/{label}/{name}.jpg", {"val.txt": ("", "{name}")}, "ignore_files=", [9, 9, 9]),
        ("{name}.jpg", {"a.csv": ROW, "b.csv": (ROW[0], "{name},x{n}")}, "ignore_files=", [24, 3]),
        ("{name}.jpg", {"train_{hot[0]}.csv": ROW}, "ignore_files=", [16, 2]),
    ],
    ids=["batches", "tables in batches", "splits", "folders", "list", "two labels", "folds"],
)
def test_a_contradiction_stops_the_run_and_names_a_key_that_settles_it(
    tmp_path, place, tables, key, sizes
):
    with pytest.raises(ts.InputError) as refusal:
        read(lay_out(tmp_path, place, tables))
    typed = re.search(rf"'{key}.*?'|{key}(\.|\S+(?=\.))", str(refusal.value))[0]
    classes, parts = samples(read(tmp_path, *shlex.split(typed)))
    assert set(classes) <= set(CLASSES) and list(map(len, parts)) == sizes


@pytest.mark.parametrize(
    ("place", "tables", "key"),
    [
        ("{name}.jpg", {"a.csv": ("file,label,phase", "{name},{label},{split}")}, "phase"),
        ("{label}/{name}.jpg", {"a.csv": ("file,usage", "{name},Public{Split}")}, "usage"),
        ("{label}/{name}.jpg", {"split.txt": ("", "{name}.jpg {split}")}, "2"),
    ],
)
def test_a_column_of_splits_under_any_heading_is_not_pooled(tmp_path, place, tables, key):
    data = lay_out(tmp_path / "data", place, tables)
    with pytest.raises(ts.InputError, match=f"set split_column={key}\\."):
        read(data)
    assert samples(read(data, f"split_column={key}")) == in_class_folders(tmp_path)
    assert len(read(data, "split_column=false").train) == 24
    with pytest.raises(ts.InputError, match="has the column 'typo'"):
        read(data, "split_column=typo")


def test_a_column_of_flags_can_give_the_splits(tmp_path):
    data = lay_out(tmp_path / "data", "{label}/{name}.jpg", {}, "train test")
    rows = [f"{name},{int(split == 'train')}" for name, _, split in PETS if split != "val"]
    write(data / "a.csv", "\n".join(["file,is_training", *rows]))
    found = samples(read(data, "split_column=is_training"))
    assert found == in_class_folders(tmp_path, "train test")


def test_json_beside_class_folders_gives_the_splits(tmp_path):
    data = lay_out(tmp_path / "data", "{label}/{name}.jpg", {})
    lists = {split: [name for name, _, own in PETS if own == split] for *_, split in PETS}
    write(data / "splits.json", json.dumps(lists, indent=1))
    assert samples(read(data)) == in_class_folders(tmp_path)


@pytest.mark.parametrize("name", ["labels.json", "metadata.parquet"])
def test_labels_in_json_or_parquet_do_not_lose_to_folders(tmp_path, name):
    data = lay_out(tmp_path / "data", "part_{hot[0]}/{name}.jpg", {}, "train")
    labels = {f"{pet}.jpg": CLASSES[number] for pet, number, _ in PETS[:9]}
    if name == "labels.json":
        write(data / name, json.dumps(labels))
    else:
        write_parquet(data / name, [{"file_name": f, "label": own} for f, own in labels.items()])
    with pytest.raises(ts.InputError, match=f"set labels={name}"):
        read(data)
    assert samples(read(data, f"labels={name}")) == in_class_folders(tmp_path, "train")


@pytest.mark.parametrize(
    "test", [("file_name,source", "{name},web"), ("file_name,label,source", "{name},-1,web")]
)
def test_a_test_table_that_hides_its_labels_adds_no_class(tmp_path, test):
    train = "file_name,label,source", "{name},{label},web"
    data = lay_out(tmp_path / "data", "train/{name}.jpg", {"train/metadata.csv": train}, "train")
    lay_out(data, "test/{name}.jpg", {"test/metadata.csv": test}, "test")
    assert samples(read(data)) == in_class_folders(tmp_path, "train")


def test_a_class_without_a_column_of_flags_is_not_dropped(tmp_path):
    lay_out(tmp_path, "{name}.jpg", {"a.csv": ("image,A,B", "{name},{hot[0]},{hot[1]}")})
    with pytest.raises(ts.InputError, match=r"9 of a split's 27 .* set multi_label=true"):
        read(tmp_path)
    splits = read(tmp_path, "multi_label=true")
    assert len(splits.train) + len(splits.val) == 27


@pytest.mark.parametrize("place", ["test/{name}.jpg", "{label}/test_images/{name}.jpg"])
def test_a_folder_named_test_among_class_folders_is_not_trained_on(tmp_path, place):
    data = lay_out(tmp_path / "data", "{label}/{name}.jpg", {}, "train")
    with pytest.raises(ts.InputError, match=r"would be trained on\. With train_split=\. ") as error:
        read(lay_out(data, place, {}, "test"))
    key = shlex.split(str(error.value))[-1]
    assert samples(read(data, key)) == in_class_folders(tmp_path, "train")
    pooled = read(data, "train_split=.")
    assert len(pooled.train) + len(pooled.val) == 18


@pytest.mark.parametrize(
    ("place", "tables", "message", "key"),
    [
        ("val/{name}.jpg", {}, "val split of .* has no labels", "val_split=false"),
        ("{name}.jpg", {"val.csv": (ROW[0], "{name},")}, "has no labels", "val_split=false"),
        ("{name}.jpg", {"val.csv": (ROW[0], "{name},{n}")}, "Most val pictures", "val_split=false"),
        ("{name}.jpg", {"val.csv": (ROW[0], "")}, "has no rows", 'ignore_files=["val.csv"]'),
        ("train/{name}.HEIC", {}, "unread format", 'ignore_files=["*.HEIC"]'),
    ],
    ids=["no table", "blank labels", "other labels", "no rows", "heic"],
)
@pytest.mark.filterwarnings("ignore:.HEIC pictures")
def test_pictures_that_would_go_unused_or_mislabelled_stop_the_run(
    tmp_path, place, tables, message, key
):
    data = lay_out(tmp_path / "data", "train/{name}.jpg", {"train.csv": ROW}, "train")
    with pytest.raises(ts.InputError, match=f"{message}.*{re.escape(key)}"):
        read(lay_out(data, place, tables, "val"))
    assert samples(read(data, key)) == in_class_folders(tmp_path, "train")


def test_a_flat_val_folder_needs_labels_and_numbered_folders_keep_their_numbers(tmp_path):
    lay_out(tmp_path, "train/{n}/{name}.jpg", {}, "train")
    with pytest.raises(ts.InputError, match="val_split=false"):
        read(lay_out(tmp_path, "val/{name}.jpg", {}, "val"))
    lay_out(tmp_path, "train/{n}/{name}.jpg", {"labels.csv": (ROW[0], "{name},{id}")}, "train")
    with pytest.raises(ts.InputError, match="the class of its folder"):
        read(tmp_path, "val_split=false")


def test_captions_and_notes_beside_class_folders_stop_nothing(tmp_path):
    captions = {"metadata.csv": ("file_name,text", "{name}.jpg,a photo of a {label}")}
    lay_out(tmp_path, "{label}/{name}.jpg", captions)
    (tmp_path / "notes.csv").write_bytes("caf\xe9,open\n".encode("latin1"))
    assert read(tmp_path).classes == CLASSES
    (tmp_path / "notes.csv").write_bytes("pug_2,caf\xe9\n".encode("utf-16"))
    with pytest.raises(ts.InputError, match="may hold labels"):
        read(tmp_path)


def test_a_copy_of_the_data_inside_it_is_passed_over(tmp_path):
    for folder in (tmp_path, tmp_path / "copy"):
        lay_out(folder, "{split}/{label}/{name}.jpg", {})
    assert len(opened("classify", tmp_path, "model=cnn").splits.train) == 9


@pytest.mark.parametrize("cell", ["{name}", "images/{name}.jpg"])
def test_ignored_pictures_are_left_out_although_a_table_names_them(tmp_path, cell):
    lay_out(tmp_path, "images/{name}.jpg", {"a.csv": ("file,label", cell + ",{label}")})
    classes, parts = samples(read(tmp_path, "ignore_files=[pug_*]"))
    assert classes == CLASSES[:2] and sum(map(len, parts)) == 18


def test_a_second_folder_of_training_classes_stops_the_run(tmp_path):
    lay_out(tmp_path, "{split}/{label}/{name}.jpg", {})
    (tmp_path / "test").rename(tmp_path / "train_extra")
    with pytest.raises(ts.InputError, match="train_extra is named as a train split"):
        read(tmp_path)
    assert len(read(tmp_path, "train_split=train").train) == 9


@pytest.mark.parametrize(
    ("text", "message", "key"),
    [
        ("file,label\na.png,sea\nb.png,lion\nc.png,sea lion\nd.png,polar bear\n",
         "is 'sea lion' one label or several", "multi_label=false"),
        ("img_1,img_2,label\na.png,b.png,x\nb.png,c.png,y\nc.png,d.png,x\nd.png,a.png,y\n",
         "columns 1 and 2 of", "file_column=img_2"),
        ("file,label\na.png,x\nb.png,y\nc.png,x\nd.png,y\nSumme,4\n", ":6: 'Summe' is no", None),
        ("file,x,y2\na.png,1,0\nb.png,0,1\nc.png,?,0\nd.png,0,1\n", ":4: the column 'x'", None),
    ],
    ids=["space", "two columns of files", "total", "flag"],
)  # fmt: skip
def test_what_a_table_leaves_open_is_asked(tmp_path, text, message, key):
    for name in "abcde":
        picture(tmp_path / f"{name}.png")
    write(
        tmp_path / "labels.csv",
        text + (text.splitlines()[1].replace("a.", "e.") if key == "multi_label=false" else ""),
    )
    with pytest.raises(ts.InputError, match=message):
        read(tmp_path)
    assert not key or not read(tmp_path, key).multi_label


@pytest.mark.parametrize("in_table", [False, True])
def test_kinds_of_space_make_one_class_unless_the_run_began_with_two(tmp_path, in_table):
    data, names = tmp_path / "data", ["dog", "tabby cat", "tabby\xa0cat"]
    for n in range(9):
        picture(data / ("" if in_table else names[n % 3]) / f"p{n}.png")
    if in_table:
        write(data / "labels.csv", "".join(f"p{n}.png,{names[n % 3]}\n" for n in range(9)))
    splits = read(data)
    assert (splits.classes, sum(splits.train.labels + splits.val.labels)) == (names[:2], 6)
    write(tmp_path / "files/classes.txt", "\n".join(names))
    assert started("classify", data, tmp_path / "files", "model=cnn").classes == names


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["pets.zip"], "pets.zip is an archive, which is not read. Unpack it."),
        (["cifar/data_batch_1"], "CIFAR-10's Python version"),
        (["a/1.dcm", "b/2.dcm"], "a/1.dcm is a DICOM file"),
        (["1.png", "2.png", "labels.xlsx"], "labels.xlsx is a spreadsheet"),
        (["images/1.png", "labels.xlsx"], "labels.xlsx is a spreadsheet"),
        (["images/1.png", "masks/1.png"], "Train `segment`"),
        (["a/train/1.png", "a/test/2.png", "b/train/3.png", "b/test/4.png"], "holds splits"),
    ],
)
def test_a_refusal_names_the_format(tmp_path, files, message):
    for name in files:
        picture(tmp_path / name)
    with pytest.raises(ts.InputError, match=re.escape(message)):
        read(tmp_path)


def test_a_folder_of_other_files_or_of_runs_is_no_class(tmp_path):
    lay_out(tmp_path, "{label}/{name}.jpg", {"docs/{split}.md": ("", "{name}")})
    write(tmp_path / "runs/first/config.yaml", "recipe: classify\nformat_version: 2\n")
    picture(tmp_path / "runs/first/predictions/a.png")
    assert read(tmp_path).classes == CLASSES


def test_a_name_that_every_folder_has_is_found_without_a_search(tmp_path, monkeypatch):
    compared, best = [], picture_index.PictureIndex.best
    monkeypatch.setattr(
        picture_index.PictureIndex,
        "best",
        lambda self, found, *rest: compared.append(len(found)) or best(self, found, *rest),
    )
    lay_out(tmp_path, "images/{name}/0.jpg", {"labels.csv": (ROW[0], "{name}/0.jpg,{label}")})
    assert read(tmp_path).classes == CLASSES
    assert compared == [1] * len(PETS)
