"""Pictures that are no files of their own keep their holdout in any order."""

import io
import json
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from support.command import refusal, summary, truestep
from support.foreign_files import write_image_records
from support.picture_folders import TINY, write_classes, write_splits
from support.readers import started, unread
from truestep.errors import InputError
from truestep.recipes.common.files import RunFiles
from truestep.recipes.common.holdout import Holdout
from truestep.recipes.runner.trained import TrainedRun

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


def test_a_released_run_scores_no_training_row_in_any_order(tmp_path):
    for name, rows in {"data": range(COUNT), "reversed": range(COUNT)[::-1]}.items():
        (tmp_path / name).mkdir()
        write_idx(tmp_path / name, list(rows))
    data, reversed_, run = (tmp_path / name for name in ("data", "reversed", "run"))
    keys = *TINY, "batch_size=40", "epochs=4"
    truestep("train", "classify", *keys, "--data", data, "--out", run, "--max-steps", 27)
    held, expected = json.loads((run / "files/holdout.json").read_text()), summary(run)["eval"]
    released = sorted(range(COUNT), key=lambda row: zlib.crc32(b"%d" % row))[:40]
    assert sorted(map(int, held)) == sorted(released)

    for name in ("holdout", "holdout_signatures", "data_sample"):
        (run / f"files/{name}.json").unlink()
    config = (run / "config.yaml").read_text()
    (run / "config.yaml").write_text(
        config.replace("format_version: 2", "format_version: 1\nedition: 4")
    )

    def scores(run, data):
        return json.loads(truestep("eval", run, "--data", data, "--json").out)

    assert scores(run, reversed_) == pytest.approx(expected)
    resumed = shutil.copytree(run, tmp_path / "resumed")
    truestep("resume", resumed, "--data", reversed_, "--max-steps", 28)
    (recipe := TrainedRun(resumed).recipe).read_data()
    assert torch.equal(recipe.splits.val.pixels[:, 0], torch.tensor(PIXELS[sorted(released)[::-1]]))

    (tmp_path / "longer").mkdir()
    write_idx(tmp_path / "longer", [*range(COUNT), *range(COUNT // 2)])
    assert scores(run, tmp_path / "longer") == pytest.approx(expected)
    write_idx(data, list(range(COUNT))[::-1])
    assert "training rows could be scored" in refusal("resume", run)
    write_idx(data, list(range(COUNT)))

    moved = data.rename(tmp_path / "moved")  # Only the recorded loss is left to compare with.
    assert scores(run, moved) == pytest.approx(expected)
    assert "training rows could be scored" in refusal("eval", run, "--data", reversed_)
    (run / "summary.json").unlink()
    assert "training rows could be scored" in refusal("resume", run, "--data", reversed_)
    truestep("resume", run, "--data", moved, "--max-steps", 28)
    assert json.loads((run / "files/holdout.json").read_text()) == held


@pytest.mark.parametrize("write", [write_classes, write_splits])
def test_items_that_were_trained_on_do_not_replace_lost_validation_items(write, tmp_path):
    data = write(tmp_path / "data", 10)
    for path in started("classify", data, tmp_path / "files").splits.val.paths:
        Path(path).unlink()
    shutil.rmtree(data / "val", ignore_errors=True)
    with pytest.raises(InputError, match="none of the items that this run validates on"):
        started("classify", data, tmp_path / "files")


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
