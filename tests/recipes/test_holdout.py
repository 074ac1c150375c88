"""Pictures that are no files of their own keep their holdout in any order."""

import io
import json
import zlib

import numpy as np
import pytest
from PIL import Image

from support.command import summary, truestep
from support.foreign_files import write_image_records
from support.picture_folders import TINY
from support.readers import started, unread
from truestep.recipes.common.files import RunFiles
from truestep.recipes.common.holdout import Holdout

COUNT = 400
PIXELS = np.random.default_rng(0).integers(0, 255, (COUNT, 4, 4), np.uint8)
DATASET = """
import numpy as np

def build(root, split):
    if split == "train":
        return list(zip(np.load(root / "pixels.npy"), np.load(root / "labels.npy")))
"""


def write_idx(folder, rows):
    sizes = np.array([0x803, len(rows), 4, 4], ">i4").tobytes()
    (folder / "train-images-idx3-ubyte").write_bytes(sizes + PIXELS[rows].tobytes())
    labels = np.array([0x801, len(rows)], ">i4").tobytes() + bytes(row % 2 for row in rows)
    (folder / "train-labels-idx1-ubyte").write_bytes(labels)
    return ()


def write_records(folder, rows):
    def encoded(row):
        Image.fromarray(PIXELS[row]).save(file := io.BytesIO(), "PNG")
        return file.getvalue()

    write_image_records(folder / "train.mindrecord", [(row % 2, encoded(row)) for row in rows])
    return ()


def write_dataset(folder, rows):
    np.save(folder / "pixels.npy", PIXELS[rows])
    np.save(folder / "labels.npy", np.array(rows) % 2)
    (folder.parent / "mine.py").write_text(DATASET)
    return (f"dataset={folder.parent / 'mine.py'}:build",)


def scored(recipe):
    return sorted(picture.tobytes() for picture, _ in map(recipe.splits.val.__getitem__, range(40)))


@pytest.mark.parametrize("write", [write_idx, write_records, write_dataset])
def test_reordered_rows_keep_their_holdout(write, tmp_path):
    (tmp_path / "data").mkdir()
    keys = write(tmp_path / "data", list(range(COUNT)))
    run = started("classify", tmp_path / "data", tmp_path / "files", *keys)
    held = list(map(int, run.files.read_json("holdout_signatures.json")))
    swapped, trained = list(range(COUNT)), min(set(range(COUNT)) - set(held))
    swapped[held[-1]], swapped[trained] = trained, held[-1]

    for name, rows in {"reversed": list(range(COUNT))[::-1], "swapped": swapped}.items():
        (tmp_path / name).mkdir()
        write(tmp_path / name, rows)
        other = unread("classify", *keys, data=tmp_path / name, files=run.files)
        other.scores_other_data = True
        other.read_data()
        assert len(other.splits.val) == 40 and scored(other) == scored(run)


def test_a_released_run_takes_the_signatures_from_its_training_data(tmp_path):
    for name, rows in {"data": range(COUNT), "reversed": range(COUNT)[::-1]}.items():
        (tmp_path / name).mkdir()
        write_idx(tmp_path / name, list(rows))
    run = tmp_path / "run"
    truestep(
        "train", "classify", *TINY, "--data", tmp_path / "data", "--out", run, "--max-steps", 1
    )
    held = json.loads((run / "files/holdout.json").read_text())
    released = sorted(range(COUNT), key=lambda row: zlib.crc32(b"%d" % row))[:40]
    assert sorted(map(int, held)) == sorted(released)

    for name in ("holdout", "holdout_signatures", "data_sample"):
        (run / f"files/{name}.json").unlink()
    config = (run / "config.yaml").read_text()
    (run / "config.yaml").write_text(
        config.replace("format_version: 2", "format_version: 1\nedition: 4")
    )
    scores = json.loads(truestep("eval", run, "--data", tmp_path / "reversed", "--json").out)
    assert scores == pytest.approx(summary(run)["eval"])


def test_the_search_reads_each_item_once_and_gives_up_on_random_items(tmp_path):
    names, reads = list(map(str, range(3000))), []

    def search(item):
        reads.clear()
        holdout = Holdout(RunFiles(tmp_path))
        held = holdout.choose(names, lambda: range(300), lambda i: reads.append(i) or item(i))
        holdout.keep()
        return held

    search(lambda index: b"held" if index < 300 else b"kept")
    assert search(lambda index: b"held" if index >= 2700 else b"kept") == set(range(2700, 3000))
    assert len(reads) < 3000 + 3 * 300
    assert search(lambda index: b"%4d" % len(reads)) == set(range(300))
    assert len(reads) < 3 * 300
