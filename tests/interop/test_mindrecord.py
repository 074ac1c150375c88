import pickle
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from support.foreign_files import REFERENCE, reference, write_image_records
from truestep.errors import InputError
from truestep.interop import MindRecordDataset

DATASETS = reference("mindrecord.json")["datasets"]


@pytest.fixture
def files(tmp_path):
    return shutil.copytree(
        REFERENCE / "files", tmp_path / "my data #1?", copy_function=shutil.copyfile
    )


@pytest.mark.parametrize("case", DATASETS, ids=lambda case: case["files"][0])
def test_every_row_matches(case):
    dataset = MindRecordDataset(REFERENCE / case["files"][-1])
    assert dataset.schema == case["schema"]
    for row, expected in zip(dataset, case["rows"], strict=True):
        assert row.keys() == expected.keys()
        for name, field in case["schema"].items():
            if "shape" in field:
                wanted = np.array(expected[name], field["type"])
                np.testing.assert_array_equal(row[name], wanted, strict=True)
            elif field["type"] == "bytes":
                assert row[name] == bytes(expected[name])
            else:
                assert row[name] == pytest.approx(expected[name])


def test_indexing_and_a_list_of_shards(files):
    ids = [row["id"] for row in DATASETS[-1]["rows"]]
    dataset = MindRecordDataset(files / "mixed.mindrecord0")
    assert [dataset[index]["id"] for index in (-1, np.int64(4), 0)] == [ids[-1], ids[4], ids[0]]
    with pytest.raises(IndexError):
        dataset[len(ids)]
    assert [row["id"] for row in MindRecordDataset([files / "mixed.mindrecord1"])] == ids[4:]


def test_loader_workers_read_the_same_rows():
    dataset = MindRecordDataset(REFERENCE / "files/gru.mindrecord")
    loader = DataLoader(pickle.loads(pickle.dumps(dataset)), batch_size=16, num_workers=2)
    rows = torch.cat([batch["target_ids"] for batch in loader])
    assert rows.tolist() == [row["target_ids"] for row in DATASETS[0]["rows"]]


def test_many_pages_and_a_renamed_file(tmp_path):
    rows = [(n, bytes([n % 256]) * (n % 50)) for n in range(500)]
    write_image_records(tmp_path / "a.mindrecord", rows, page_size=1024)
    for suffix in ("", ".db"):
        (tmp_path / f"a.mindrecord{suffix}").rename(tmp_path / f"b.mindrecord{suffix}")
    dataset = MindRecordDataset(tmp_path / "b.mindrecord")
    assert [(row["label"], row["data"]) for row in dataset] == rows


@pytest.mark.parametrize("name", ["mixed.mindrecord1", "mixed.mindrecord1.db"])
def test_a_missing_shard_or_index_is_named(name, files):
    (files / name).unlink()
    with pytest.raises(InputError, match=f"{name}: this .* is missing"):
        MindRecordDataset(files / "mixed.mindrecord0")


def test_files_that_do_not_belong_together(files):
    with pytest.raises(InputError, match="fields differ"):
        MindRecordDataset([files / "gru.mindrecord", files / "one_blob.mindrecord"])
    for suffix in ("", ".db"):
        shutil.copy(files / f"mixed.mindrecord0{suffix}", files / f"mixed.mindrecord1{suffix}")
    with pytest.raises(InputError, match="is not shard 1"):
        MindRecordDataset(files / "mixed.mindrecord0")


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ("UPDATE INDEXES SET PAGE_OFFSET_BLOB_END = 1e15 WHERE ROW_ID = 3", "points outside"),
        ("DELETE FROM INDEXES WHERE ROW_ID = 3", "does not list the 150 rows"),
        ("DROP TABLE INDEXES; CREATE VIEW INDEXES AS SELECT 1", "no table INDEXES"),
    ],
)
def test_a_wrong_index(change, fault, files):
    with closing(sqlite3.connect(files / "gru.mindrecord.db")) as database:
        database.executescript(change)
    with pytest.raises(InputError, match=f"gru.mindrecord.db.*{fault}"):
        MindRecordDataset(files / "gru.mindrecord")
