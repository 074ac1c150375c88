"""Peak memory of reading a 500 MB MindSpore checkpoint, and the time for a random MindRecord row.

python -m benchmarks.interop
"""

import random
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import measuring
from tests.support.foreign_files import write_ckpt, write_image_records
from truestep.interop import MindRecordDataset
from truestep.interop.mindspore_ckpt import read_ckpt

ROW_BYTES = 1000


def peak_rise_mb(path: Path) -> float:
    before = measuring.memory_mb(peak=False)
    read_ckpt(path)
    return measuring.memory_mb() - before


def measure_ckpt(folder: Path, megabytes: int, tensors: int) -> dict[str, float]:
    array = np.ones(megabytes * 10**6 // 4 // tensors, np.float32)
    path = write_ckpt(folder / "large.ckpt", ((f"w{n}", array) for n in range(tensors)), True)
    size, rise = path.stat().st_size / 1e6, measuring.in_new_process(peak_rise_mb, path)
    return {"tensors": tensors, "file_mb": size, "peak_rise_mb": rise, "ratio": rise / size}


def microseconds_a_row(dataset: MindRecordDataset, rng: random.Random, reads: int) -> float:
    rows = rng.choices(range(len(dataset)), k=reads)
    start = time.process_time()
    for row in rows:
        dataset[row]
    return (time.process_time() - start) / reads * 1e6


def main() -> None:
    arguments = measuring.argument_parser(__doc__, repeats=7).parse_args()
    scale, rng = arguments.scale, random.Random(0)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        ckpts = [measure_ckpt(folder, measuring.scaled(500, scale), count) for count in (200, 1)]
        trials = {}
        for count in (measuring.scaled(20_000, scale), measuring.scaled(200_000, scale)):
            rows = ((n % 10, rng.randbytes(ROW_BYTES)) for n in range(count))
            dataset = MindRecordDataset(write_image_records(folder / f"{count}.mindrecord", rows))
            trials[f"{count:,}"] = partial(microseconds_a_row, dataset, rng, 5000)
        times = measuring.interleave(trials, arguments.repeats)

    measuring.print_table(
        ["Tensors", "File, MB", "Peak memory added, MB", "Times the file"],
        [
            [c["tensors"], f"{c['file_mb']:.0f}", f"{c['peak_rise_mb']:.0f}", f"{c['ratio']:.2f}"]
            for c in ckpts
        ],
    )
    measuring.print_table(["Rows", "CPU microseconds for a random row"], times.items())
    results = {"ckpt": ckpts, "mindrecord_microseconds": times}
    measuring.save(arguments.out, "interop", results, whole=scale == 1)


if __name__ == "__main__":
    main()
