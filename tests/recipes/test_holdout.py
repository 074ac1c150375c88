"""Pictures that are no files of their own keep their holdout in any order."""

import io

import numpy as np
import pytest
from PIL import Image

from support.foreign_files import write_image_records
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
