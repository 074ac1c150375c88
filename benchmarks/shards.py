"""Parquet and tar shards beside loose files: pictures a second, start-up and memory.

The rates are those of the `classify` recipe's loader on one core, over the same JPEGs. Start-up is
all that a new process does until its first batch, with an empty cache and the check of each
picture. Memory is that process's peak. The clock is CPU time.
"""

import io
import os
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet
import torch
from PIL import Image
from torch.utils.data import DataLoader

from benchmarks.measuring import (
    argument_parser,
    in_new_process,
    interleave,
    memory_mb,
    print_table,
    save,
    say,
    scaled,
)
from benchmarks.pictures import BATCH_SIZE, pictures_a_second, write_pictures
from truestep.recipes.classify import Classify
from truestep.recipes.common.files import RunFiles
from truestep.recipes.runner.plan import make_plan

RATES = {"500x375": ((500, 375), 256, 224), "32x32": ((32, 32), 1024, 32)}
"""The pictures' size, their number, and the size of the network's input."""
MOST_PICTURES = 100_000
ROWS_A_SHARD = 10_000

Rows = Sequence[tuple[str, bytes, int]]


def main(arguments: list[str] | None = None) -> None:
    options = argument_parser(__doc__, repeats=7).parse_args(arguments)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        os.environ["HF_DATASETS_CACHE"] = str(root / "cache")
        rates = {
            case: feeding(root / case, size, scaled(count, options.scale, 4), side, options.repeats)
            for case, (size, count, side) in RATES.items()
        }
        starts = growth(root, scaled(MOST_PICTURES // 10, options.scale, 10))

    rows = [
        [
            case,
            *own.values(),
            *(f"{own[kind].median / own['loose'].median:.2f}x" for kind in WRITERS),
        ]
        for case, own in rates.items()
    ]
    print_table(["Pictures a second", "loose", *WRITERS, *(f"{k} / loose" for k in WRITERS)], rows)
    rows = [
        [
            case,
            f"{few['seconds']:.1f} and {many['seconds']:.1f}",
            f"{many['seconds'] / few['seconds']:.1f}x",
            f"{many['reading_seconds'] / few['reading_seconds']:.1f}x",
            f"{many['megabytes'] - few['megabytes']:.0f}",
        ]
        for case, (few, many) in starts.items()
    ]
    print_table(["Ten times the pictures", "Seconds", "Ratio", "Without imports", "More MB"], rows)
    results = {"pictures_a_second": rates, "start_up": starts}
    save(options.out, "shards", results, whole=options.scale >= 1)


def feeding(root: Path, size: tuple[int, int], count: int, side: int, repeats: int) -> Any:
    write_pictures(root / "loose", size, count, [])
    for split in ("train", "val"):
        files = sorted((root / "loose" / split).glob("*/*.jpg"))
        rows = [(f"{f.parent.name}_{f.stem}", f.read_bytes(), int(f.parent.name)) for f in files]
        for kind, write in WRITERS.items():
            write(root / kind, f"{split}-0", rows)
    trials = {
        kind: partial(pictures_a_second, loader(root / kind, side)) for kind in ("loose", *WRITERS)
    }
    return interleave(trials, repeats)


def loader(data: Path, side: int) -> Callable[[], Iterable[Any]]:
    keys = [f"batch_size={BATCH_SIZE}", f"image_size={side}", "workers=0"]
    recipe = Classify(make_plan("classify", keys, data).settings, RunFiles(data / "run"))
    recipe.read_data()
    whole = recipe.train_data()
    on_host = DataLoader(whole.dataset.dataset, BATCH_SIZE, True, collate_fn=whole.collate_fn)
    return lambda: on_host


def growth(root: Path, few: int) -> dict[str, list[dict[str, float]]]:
    """Pictures of about 4 kB, so that 100,000 of them would take 400 MB if they were held."""
    pixels = np.random.default_rng(0).integers(0, 255, (64, 64, 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=90)
    jpeg, found = file.getvalue(), dict[str, list[dict[str, float]]]()
    for kind, write in WRITERS.items():
        for count in (few, 10 * few):
            say(f"{count:,} pictures in {kind}")
            folder = root / f"{kind}-{count}"
            for first in range(0, count, ROWS_A_SHARD):
                numbers = range(first, min(first + ROWS_A_SHARD, count))
                rows = [(f"{n:07}", commented(jpeg, f"{count} {n}"), n % 10) for n in numbers]
                write(folder, f"train-{first:07}", rows)
            found.setdefault(kind, []).append(in_new_process(start, folder))
    return found


def commented(jpeg: bytes, text: str) -> bytes:
    """The same picture in other bytes, which Parquet can't store once for all rows."""
    return jpeg[:2] + b"\xff\xfe" + (len(text) + 2).to_bytes(2) + text.encode() + jpeg[2:]


def start(data: Path) -> dict[str, float]:
    torch.set_num_threads(1)
    imported = time.process_time()
    next(iter(loader(data, 32)()))
    seconds = time.process_time()
    return {"seconds": seconds, "reading_seconds": seconds - imported, "megabytes": memory_mb()}


def write_parquet(folder: Path, stem: str, rows: Rows) -> None:
    cells = [
        {"image": {"bytes": data, "path": f"{key}.jpg"}, "label": label}
        for key, data, label in rows
    ]
    folder.mkdir(exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(cells), folder / f"{stem}.parquet")


def write_tar(folder: Path, stem: str, rows: Rows) -> None:
    folder.mkdir(exist_ok=True)
    with tarfile.open(folder / f"{stem}.tar", "w") as archive:
        for key, picture, label in rows:
            for name, data in {f"{key}.jpg": picture, f"{key}.cls": b"%d" % label}.items():
                entry = tarfile.TarInfo(name)
                entry.size = len(data)
                archive.addfile(entry, io.BytesIO(data))


WRITERS = {"Parquet": write_parquet, "tar": write_tar}

if __name__ == "__main__":
    main()
