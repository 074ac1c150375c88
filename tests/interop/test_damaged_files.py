"""Cut and changed files: each is read, or refused by name, within a cap on memory."""

import random
import shutil
import tracemalloc
from contextlib import contextmanager

import pytest

from support.foreign_files import REFERENCE, ckpt_entry, varint
from truestep.errors import InputError
from truestep.interop import MindRecordDataset
from truestep.interop.formats import read_weight_file

FILES = REFERENCE / "files"
TRIALS = 300


def mutations(content):
    """Seeded changes of the bytes in use: flipped bits, huge lengths, and runs added or lost."""
    rng = random.Random(0)
    in_use = [at for at in range(len(content)) if any(content[max(at - 4, 0) : at + 4])]
    for _ in range(TRIALS):
        at, run = rng.choice(in_use), rng.choice([1, 2, 4, 8])
        patch, replaced = rng.choice(
            [
                (bytes([content[at] ^ 1 << rng.randrange(8)]), 1),
                (b"\xff" * (run - 1) + b"\x7f", run),
                (rng.randbytes(run), run),
                (rng.randbytes(run), 0),
                (b"", run),
            ]
        )
        if (changed := content[:at] + patch + content[at + replaced :]) != content:
            yield changed


@contextmanager
def memory_cap(megabytes=4):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < megabytes * 2**20
    finally:
        tracemalloc.stop()


def accepted(read, path, contents):
    """Those of `contents` that `read` takes. All others must be refused with the file's name."""
    read()  # imports don't count towards the cap
    taken = []
    with memory_cap():
        for content in contents:
            path.write_bytes(content)
            try:
                read()
            except InputError as error:
                assert str(path.parent) in str(error) and str(error).isprintable()
            else:
                taken.append(len(content))
    return taken


def copy_of(name, folder):
    for file in FILES.glob(name.split(".")[0] + ".*"):
        shutil.copyfile(file, folder / file.name)
    return folder / name, (FILES / name).read_bytes()


@pytest.mark.parametrize("name", ["sliced.ckpt", "dtypes.ckpt", "half.pdparams"])
def test_changed_weights(name, tmp_path):
    path, content = copy_of(name, tmp_path)
    assert len(accepted(lambda: read_weight_file(path), path, mutations(content))) < TRIALS


def test_a_checksum_catches_every_change(tmp_path):
    path, content = copy_of("crc.ckpt", tmp_path)
    assert not accepted(lambda: read_weight_file(path), path, mutations(content))
    path.write_bytes(content[:100] + bytes([content[100] ^ 1]) + content[101:])
    with pytest.raises(InputError, match="checksum is wrong"):
        read_weight_file(path)


@pytest.mark.parametrize("name", ["sliced.ckpt", "weights.pdparams"])
def test_cut_weights_never_look_whole(name, tmp_path):
    path, content = copy_of(name, tmp_path)
    whole = read_weight_file(path).entries
    cuts = (content[:end] for end in range(0, len(content), 11))
    for end in accepted(lambda: read_weight_file(path), path, cuts):
        # A cut between two tensors leaves a valid file, which load_weights then finds short.
        path.write_bytes(content[:end])
        assert read_weight_file(path).entries.keys() < whole.keys()


@pytest.mark.parametrize(
    ("content", "fault"),
    [
        (b"", "empty"),
        (b"\x0a" + varint(2**50) + bytes(30), "claims 1,125,899,906,842,624 bytes"),
        (ckpt_entry("w", "Float32", [2**20, 2**20], bytes(8)), "'w' has 8 bytes"),
        (ckpt_entry("w", "Float31", [2], bytes(8)), "unknown element type 'Float31'"),
        (b"".join(ckpt_entry(name, "Int8", [1], b"1") for name in "aba"), "'a' twice"),
        (b"version https://git-lfs", "no entry starts at byte 0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_faults_in_a_ckpt_are_named(content, fault, tmp_path):
    (tmp_path / "bad.ckpt").write_bytes(content)
    with pytest.raises(InputError, match=f"bad.ckpt.*{fault}"):
        read_weight_file(tmp_path / "bad.ckpt")


@pytest.mark.parametrize("name", ["mixed.mindrecord1", "mixed.mindrecord1.db"])
def test_changed_and_cut_records(name, tmp_path):
    path, content = copy_of(name, tmp_path)

    def read():
        return list(MindRecordDataset(tmp_path / "mixed.mindrecord0"))

    assert len(accepted(read, path, mutations(content))) < TRIALS
    if not name.endswith(".db"):
        path.write_bytes(content)
        cuts = (content[:end] for end in [*range(0, len(content), 499), len(content) - 1])
        assert not accepted(read, path, cuts)
