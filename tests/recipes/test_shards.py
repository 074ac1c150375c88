"""Parquet, tar shards and data sets on the Hub, beside the same pictures in loose files."""

import json
import os
import pickle
import re
import shutil
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from support.command import findings, refusal, summary, truestep
from support.hub import mock_hub
from support.picture_folders import COLOURS, TINY, write_classes, write_splits
from support.readers import opened, started
from support.shards import cell, write_parquet, write_tar
from truestep.errors import InputError
from truestep.recipes.common import hub
from truestep.recipes.common.shards import cache
from truestep.recipes.common.shards.parquet import ParquetShard

CLASSES = list(COLOURS)


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def loose(tmp_path):
    return write_splits(tmp_path / "loose")


def pictures(folder):
    return sorted(folder.glob("*/*.png"))


def as_parquet(stem, files):
    rows = [{"image": cell(file), "label": CLASSES.index(file.parent.name)} for file in files]
    return write_parquet(Path(f"{stem}.parquet"), rows, label=CLASSES)


def as_plain_parquet(stem, files):
    rows = [{"png": f.read_bytes(), "id": f.stem, "class": f.parent.name} for f in files]
    return write_parquet(Path(f"{stem}.parquet"), rows)


def as_links(stem, files):
    rows = [{"image": {"bytes": None, "path": str(f)}, "label": f.parent.name} for f in files]
    return write_parquet(Path(f"{stem}.parquet"), rows)


def as_tar(stem, files, suffix=".tar"):
    members = []
    for file in files:
        key = f"./{file.parent.name}/{file.stem}"
        members += [
            (f"{key}.cls", CLASSES.index(file.parent.name)),
            (f"{key}.png", file.read_bytes()),
        ]
    path = write_tar(Path(stem + suffix), members)
    path.with_name("classes.txt").write_text("\n".join(CLASSES))
    return path


def as_gzipped_tar(stem, files):
    return as_tar(stem, files, ".tar.gz")


def as_tar_with_json(stem, files):
    """As img2dataset writes it: with metadata in Parquet. Keys repeat, and formats are mixed."""
    members = []
    for number, file in enumerate(files):
        described = json.dumps({"label": file.parent.name, "width": 12, "exif": {}})
        name = f"{file.stem}.{'png' if number % 3 else 'jpg'}"
        members += [(name, file.read_bytes()), (f"{file.stem}.json", described)]
    write_parquet(Path(f"{stem}.parquet"), [{"key": file.stem} for file in files])
    return write_tar(Path(f"{stem}.tar"), [("README.txt", "Colours"), *members])


def pack(write, loose, folder="data"):
    """Number the training shards so that their order as text is wrong."""
    train = pictures(loose / "train")
    write(f"{folder}/train-2", train[:10])
    write(f"{folder}/train-10", train[10:])
    write(f"{folder}/validation-0", pictures(loose / "val"))
    return Path(folder)


def samples(recipe):
    splits = recipe.splits
    return splits.classes, [
        [(part[index][0].tobytes(), part[index][1]) for index in range(len(part))]
        for part in (splits.train, splits.val, splits.test or [])
    ]


def read(data, *keys):
    return samples(opened("classify", Path(data), *keys))


@pytest.mark.parametrize(
    "write", [as_parquet, as_plain_parquet, as_links, as_tar, as_gzipped_tar, as_tar_with_json]
)
def test_shards_give_the_samples_of_class_folders(write, loose):
    assert read(pack(write, loose)) == read("data") == read(loose)


@pytest.mark.parametrize("write", [as_parquet, as_tar])
def test_the_holdout_is_that_of_class_folders_and_follows_its_pictures(write, tmp_path):
    files = pictures(write_classes(tmp_path / "loose", 20))
    write("data/part-0", files[:25])
    write("data/part-1", files[25:])
    run = started("classify", Path("data"), tmp_path / "files")
    assert samples(run) == read(tmp_path / "loose")

    write("other/part-0", files[::-1])
    other = started("classify", Path("other"), tmp_path / "files")
    assert sorted(samples(other)[1][1]) == sorted(samples(run)[1][1])


def test_what_datasets_writes_is_read(loose):
    import datasets

    def split(folder):
        columns = {"image": list(map(cell, pictures(folder)))}
        columns["labels"] = [CLASSES.index(file.parent.name) for file in pictures(folder)]
        features = {"image": datasets.Image(), "labels": datasets.ClassLabel(names=CLASSES)}
        return datasets.Dataset.from_dict(columns, datasets.Features(features))

    splits = datasets.DatasetDict(train=split(loose / "train"), valid=split(loose / "val"))
    splits.save_to_disk("saved")
    for name, rows in splits.items():
        rows.to_parquet(f"data/{name}/0000.parquet")
    assert read("saved") == read("data") == read(loose)


def test_unlabelled_rows_are_neither_trained_on_nor_scored(loose):
    files = pictures(loose / "val")
    pack(as_parquet, loose)
    for name in ("test", "train-11"):
        rows = [{"image": cell(file), "label": -1} for file in files]
        write_parquet(Path(f"data/{name}.parquet"), rows, label=CLASSES)
    with pytest.raises(InputError, match=f"set {(key := 'max_bad_pictures=0.28')}"):
        read("data")
    assert read("data", "score_on=test", key) == read(loose)
    said = truestep("train", "classify", *TINY, key, "--data", "data", "--dry-run").text
    assert "Passed over (no labels): test.parquet" in said
    assert "9 of a split's 33 pictures have no label" in said
    assert "3 classes, 24 training and 9 validation pictures" in said


@pytest.mark.parametrize(
    ("cells", "keys", "classes", "labels"),
    [
        ([10, 9, 9], (), ["9", "10"], [1, 0, 0]),
        (
            [2.0, float("nan"), 0.0],
            ("num_classes=3", "max_bad_pictures=1"),
            ["0", "1", "2"],
            [2, 0],
        ),
        ([-1, 1, 1], (), ["-1", "1"], [0, 1, 1]),
        (["a\xa0b", "a b ", "c"], (), ["a b", "c"], [0, 0, 1]),
        ([[0, 1], [1, 0], [1, 0]], (), ["0", "1"], [1, 0, 0]),
        ([["a", "b"], [], ["b"]], (), ["a", "b"], [[1, 1], [0, 0], [0, 1]]),
        (["a|b", "a", "b"], ("label_separator='|'",), ["a", "b"], [[1, 1], [1, 0], [0, 1]]),
    ],
)
def test_labels_become_classes(cells, keys, classes, labels, loose):
    rows = [
        {"image": cell(f), "y": y} for f, y in zip(pictures(loose / "val"), cells, strict=False)
    ]
    for split in ("train", "val"):
        write_parquet(Path(f"data/{split}.parquet"), rows)
    found, (train, _, _) = read("data", *keys)
    assert (found, [torch.as_tensor(label).tolist() for _, label in train]) == (classes, labels)


@pytest.mark.parametrize("write", [as_parquet, as_plain_parquet, as_tar])
def test_a_table_beside_shards_must_give_their_labels(write, tmp_path):
    files = pictures(write_classes(tmp_path / "loose", 4))
    files = [file.rename(file.with_name(f"p{n}.png")) for n, file in enumerate(files)]
    write("data/train", files)
    expected, labels = read("data"), [CLASSES.index(file.parent.name) for file in files]

    def write_table(cells, prefix=""):
        rows = (f"{f.parent.name}/{prefix}{f.name},{c}" for f, c in zip(files, cells, strict=True))
        Path("data/labels.csv").write_text("\n".join(["file,label", *rows]))

    names = [CLASSES[label] for label in labels]
    for cells in (names, labels):
        write_table(cells)
        assert read("data") == expected
    renumbered = [] if write is as_plain_parquet else [[2 - label for label in labels]]
    for cells in ([*names[:-1], "blue"], *renumbered):
        write_table(cells)
        with pytest.raises(InputError, match=r"labels\.csv does not give .*ignore_files"):
            read("data")
    write_table(names, prefix="other_")
    with pytest.raises(InputError, match="its names are not those of the shards"):
        read("data")
    assert read("data", "ignore_files=[labels.csv]") == expected


def test_other_class_names_missing_shards_and_an_unlabelled_val_split_stop_the_run(loose):
    as_parquet("data/train-0-of-2", pictures(loose / "train"))
    write_parquet(Path("data/val.parquet"), [{"image": cell(pictures(loose / "val")[0])}])
    Path("data/classes.txt").write_text("\n".join(CLASSES[::-1]))
    keys = []
    for key in ("train_split=train", 'ignore_files=["classes.txt"]', "val_split=false"):
        with pytest.raises(InputError, match=re.escape(key)):
            read("data", *keys)
        keys.append(key)
    assert read("data", *keys) == read(loose / "train")


def test_keys_settle_columns_and_splits(loose):
    files = pictures(loose / "train")
    rows = [
        {"left": cell(f), "right": cell(files[0]), "fine": n // 8, "coarse": n // 12, "odd": n % 2}
        for n, f in enumerate(files)
    ]
    for name in ("small/train", "large/train", "extra"):
        write_parquet(Path(f"data/{name}.parquet"), rows, fine=CLASSES, coarse=["crane", "crane"])
    keys = []
    for key in ("train_split=large/train", "image_column=left", "label_column=fine"):
        with pytest.raises(InputError, match=key):
            read("data", *keys)
        keys.append(key)
    expected = read(loose)[1][0]
    assert read("data", *keys, "val_split=extra") == (CLASSES, [expected, expected, []])
    assert read("data", *keys[:2], "label_column=coarse")[0] == ["crane (0)", "crane (1)"]
    assert opened("classify", Path("data"), *keys[:2], "label_column=[coarse,odd]").multi_label
    with pytest.raises(InputError, match="label_column=fin is none of them"):
        read("data", *keys[:2], "label_column=fin")


@pytest.mark.parametrize(
    ("stems", "keys"),
    [
        (("in1k-train-0009", "in1k-train-0010", "in1k-validation-0000"), ()),
        (("train/0-a1f.snappy", "train/1-7bc.snappy", "dev/0-e44.snappy"), ()),
        (("train_data/train-0", "train_data/train-1", "train_data/val-0"), ()),
        (("a", "b", "test"), ("train_split=.",)),
        (("a", "b", "c"), ("train_split=.", "val_split=c")),
    ],
)
def test_the_files_names_give_the_splits(stems, keys, loose):
    train = pictures(loose / "train")
    for stem, files in zip(stems, (train[:9], train[9:], pictures(loose / "val")), strict=True):
        as_parquet(f"data/{stem}", files)
    assert read("data", *keys)[1][:2] == read(loose)[1][:2]


def test_each_rank_unpacks_another_shard_first_and_gets_the_same_order(loose, monkeypatch):
    expected, order, unpack = read(loose), [], ParquetShard._unpack
    monkeypatch.setattr(ParquetShard, "_unpack", lambda *a: order.append(a[0].path) or unpack(*a))
    monkeypatch.setattr("truestep.placement", lambda: SimpleNamespace(rank=1, world_size=2))
    assert read(pack(as_parquet, loose)) == expected and order[0].name == "train-10.parquet"


def test_an_archive_beside_class_folders_is_passed_over(loose):
    expected = read(loose)
    as_tar(f"{loose}/train/all", pictures(loose / "val")).with_name("classes.txt").unlink()
    (loose / "broken.tar.gz").write_text("half")
    assert read(loose) == expected
    as_parquet(f"{loose}/other", pictures(loose / "val"))
    with pytest.raises(InputError, match=r"other.parquet holds pictures, beside 33 loose ones"):
        read(loose)


def test_a_column_can_give_the_splits(loose):
    rows = [
        {"image": cell(file), "label": file.parent.name, "split": split}
        for split in ("val", "train")
        for file in pictures(loose / split)
    ]
    assert read(write_parquet(Path("all.parquet"), rows)) == read(loose)


def test_faulty_shards_are_refused_by_name(loose, monkeypatch):
    def message(data):
        return refusal("train", "classify", *TINY, "--data", data, "--dry-run")

    shard = pack(as_tar, loose, "tar") / "train-10.tar"
    with tarfile.open(shard) as archive:
        last = archive.getmembers()[-2]
    for size in (last.offset_data + 600, last.offset):  # inside a row, and between two
        os.truncate(shard, size)
        assert "train-10.tar is not a whole tar file" in message("tar")

    pack(as_parquet, loose)
    rows = [{"image": cell(file), "label": 0} for file in pictures(loose / "val")]
    shard = write_parquet(Path("data/validation-0.parquet"), rows, label=CLASSES[::-1])
    assert "validation-0.parquet numbers the classes in 'label' differently" in message("data")
    os.truncate(shard, 100)
    assert "validation-0.parquet can't be read" in message("data")
    assert "no column of encoded pictures" in message(write_parquet(Path("t.parquet"), [{"a": 1}]))
    write_tar(
        Path("zipped/all.tar"),
        [(f"{f.parent.name}/{f.name}", b"") for f in pictures(loose / "val")],
    )
    assert "all.tar is an archive" in message("zipped")
    monkeypatch.setattr(hub, "find_spec", lambda name: None)
    assert "truestep[datasets]" in message("data")


def test_pickles_in_a_shard_are_not_loaded(loose):
    class Planted:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    shard = pack(as_tar, loose) / "train-2.tar"
    with tarfile.open(shard) as archive:
        members = [(entry.name, archive.extractfile(entry).read()) for entry in archive]
    planted = [(f"./blue/0.{kind}", pickle.dumps(Planted())) for kind in ("pyd", "pth", "pickle")]
    write_tar(shard, planted + members)
    assert read("data") == read(loose) and not Path("ran").exists()


def test_the_cache_is_filled_once_and_follows_the_shard(loose, monkeypatch):
    files, calls = pictures(loose / "train"), []
    shard, unpack = as_parquet("data/train", files), ParquetShard._unpack
    monkeypatch.setattr(ParquetShard, "_unpack", lambda *a: calls.append(1) or unpack(*a))

    def stored(path):
        return [member.read_bytes() for _, member in ParquetShard(path, path).pictures("image", ())]

    cache.cache_folder().mkdir(parents=True)
    killed = cache._entry(shard, "image").with_suffix(".partial")
    killed.write_bytes(files[0].read_bytes()[:100])
    with ThreadPoolExecutor(4) as ranks:
        assert list(ranks.map(stored, [shard] * 4)) == [[f.read_bytes() for f in files]] * 4
    moved = Path("data").rename("moved") / shard.name
    assert stored(moved) and len(calls) == 1 and not killed.exists()

    assert stored(Path(shutil.copy(moved, "copy.parquet"))) == stored(moved)
    (only_copy,) = cache.cache_folder().glob("*.bin")
    os.truncate(only_copy, 10)
    assert stored(moved) == [file.read_bytes() for file in files]
    assert stored(as_parquet("moved/train", files[::-1]))[0] == files[-1].read_bytes()


def test_tar_shards_need_no_copy_and_parquet_says_where_its_copy_goes(loose, monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("HF_DATASETS_CACHE", "file/cache")
    assert read(pack(as_tar, loose, "tar")) == read(loose)
    with pytest.raises(InputError, match="Set HF_DATASETS_CACHE"):
        read(pack(as_parquet, loose))


@pytest.mark.parametrize("write", [as_parquet, as_plain_parquet, as_gzipped_tar])
def test_a_dry_run_leaves_large_data_packed_and_says_what_a_run_would_copy(
    write, loose, monkeypatch
):
    monkeypatch.setattr("truestep.recipes.common.shards.data.MOST_BYTES_IN_A_DRY_RUN", 100)
    shown = truestep(
        "train", "classify", *TINY, "crop=pad", "--data", pack(write, loose), "--dry-run"
    )
    assert "3 classes, 24 training and 9 validation pictures" in shown.text
    assert re.search(r"will unpack .* copy of about [\d.]+ kB in .*cache/truestep", shown.text)
    assert "were not checked" in shown.text and not list(Path("cache").rglob("*.bin"))


def test_nothing_is_unpacked_unless_all_fits_and_the_size_is_said_first(loose, monkeypatch, caplog):
    files = [*pictures(loose / "train"), *pictures(loose / "val")]
    size, data = sum(file.stat().st_size for file in files), pack(as_parquet, loose)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=size - 1))
        with pytest.raises(InputError, match=r"where only .* are free\. Set HF_DATASETS_CACHE"):
            read(data)
    assert not list(Path("cache").rglob("*.bin"))
    with caplog.at_level("INFO", "truestep"):
        assert read(data) == read(data)
    (said,) = re.findall(r"Unpacking .* about ([\d.]+) kB", caplog.text)
    assert size <= 1000 * float(said) <= 2 * size


def test_splits_in_any_column_in_a_list_or_in_a_tar_are_not_pooled(loose):
    files = {split: pictures(loose / split) for split in ("train", "val")}
    rows = [
        {"image": cell(file), "label": file.parent.name, "usage": split}
        for split in files
        for file in files[split]
    ]
    assert read(write_parquet(Path("one.parquet"), rows)) == read(loose)
    odd = [row | {"split": row["usage"].replace("train", "fit")} for row in rows]
    with pytest.raises(InputError, match="'fit', 'val' in their column 'split'"):
        read(write_parquet(Path("odd.parquet"), odd))
    as_parquet("listed/all", files["val"])
    Path("listed/test.txt").write_text("1.png\n")
    with pytest.raises(InputError, match=r"puts '1\.png' in test"):
        read("listed")
    members = [
        (f"{row['usage']}/{n}.{field}", value)
        for n, row in enumerate(rows)
        for field, value in (("png", row["image"]["bytes"]), ("cls", row["label"]))
    ]
    with pytest.raises(InputError, match=r"all\.tar/val is named as a split.*train_split=all$"):
        read(write_tar(Path("tar/all.tar"), members).parent)
    assert sum(map(len, read("tar", "train_split=all")[1])) == 33


def test_the_validation_split_is_that_of_the_chosen_subset(loose):
    pack(as_parquet, loose, "data/small")
    for split in ("train", "validation"):
        as_parquet(f"data/other/{split}", pictures(loose / "val")[::2])
    assert read("data", "train_split=small/train") == read(loose)


def weights(run):
    truestep("export", run, f"{run}.safetensors")
    return {name: tensor.tolist() for name, tensor in load_file(f"{run}.safetensors").items()}


def test_a_resumed_run_on_shards_equals_an_unbroken_run_on_folders(loose):
    (loose / "train/red/3.png").write_bytes((loose / "train/red/3.png").read_bytes()[:90])
    train = "train", "classify", *TINY, "epochs=2"
    truestep(*train, "--data", loose, "--out", "whole")
    for write, workers in ((as_parquet, 2), (as_tar, 0)):
        run, data = write.__name__, pack(write, loose, f"{write.__name__}_data")
        keys = f"workers={workers}", "--data", data, "--out", run
        assert "1 of 33 pictures are bad" in truestep(*train, *keys, "--max-steps", 4).text
        shutil.rmtree("cache")
        truestep("resume", run, "--data", data.rename(f"{run}_moved"))
        assert weights(run) == weights("whole")
        assert summary(Path(run))["eval"] == summary(Path("whole"))["eval"]
        assert "train-10." in findings(Path(run))["Bad pictures"]["rows"][0][0]
    scores = truestep("eval", "whole", "--data", "as_parquet_moved/validation-0.parquet", "--json")
    assert json.loads(scores.out) == summary(Path("whole"))["eval"]


def test_a_name_on_the_hub_is_read_at_one_commit_and_without_a_network(loose, tmp_path):
    pack(as_parquet, loose, "repo/small")
    pack(as_tar, loose, "tars")
    as_parquet("repo/small/extra-0", pictures(loose / "val"))
    as_parquet("repo/large/train-0", pictures(loose / "val"))
    splits = [{"split": s, "path": f"small/{s}-*"} for s in ("train", "validation", "extra")]
    configs = [{"config_name": "small", "data_files": splits}]
    configs += [{"config_name": "large", "data_files": "large/*"}]
    Path("repo/README.md").write_text(f"---\n{json.dumps({'configs': configs})}\n---\n")
    classes, splits = read(loose)
    expected = classes, list(map(sorted, splits))

    def rows(name, run=None):
        found, splits = samples(
            started("classify", Path(name), tmp_path / (run or name[3:] + ".run"))
        )
        return found, list(map(sorted, splits))

    with mock_hub(tmp_path / "cache") as server:
        for name in ("repo", "tars", "loose"):
            server.push(f"me/{name}", tmp_path / name)
        assert rows("me/repo:small", "run") == rows("me/loose") == rows("me/tars") == expected
        assert not any("extra" in name or "large" in name for name in server.downloads)
        for name, said in {"me/repo": "--data me/repo:small", "me/typo": "Check --data"}.items():
            assert said in refusal("train", "classify", "--data", name, "--dry-run")

        as_parquet("repo/small/train-11", pictures(loose / "val"))
        server.push("me/repo", tmp_path / "repo")
        assert rows("me/repo:small", "run") == expected
        newer = rows("me/repo:small", "new run")
        assert len(newer[1][0]) == 33
        server.is_down = True
        assert rows("me/tars") == rows("me/repo:small", "run") == expected
        assert rows("me/repo:small", "third") == newer
