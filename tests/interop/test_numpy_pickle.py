import os
import pickle
from collections import OrderedDict

import numpy as np
import pytest

from truestep.errors import InputError
from truestep.interop import numpy_pickle, read_numpy_pickle


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "data.pkl").write_bytes(content)
        return read_numpy_pickle(tmp_path / "data.pkl")

    return read


@pytest.mark.parametrize("protocol", range(6))
def test_arrays_and_containers_come_back(protocol, read):
    grid = np.arange(600, dtype=np.float32).reshape(20, 30)
    arrays = [grid, grid.T, grid, grid.astype(">i4"), grid > 9, np.zeros((0, 3)), np.array(2.5)]
    arrays += [np.array(["é", "abc"]), np.array([b"ab"]), np.array(["a", 1], object)]
    plain = [OrderedDict(a=(1, (2,))), {1, 2}, None, b"\xff", b"", np.float32(2), np.str_("")]
    content = read(pickle.dumps({"arrays": arrays, "plain": plain}, protocol))
    assert content["plain"] == plain
    for array, expected in zip(content["arrays"], arrays, strict=True):
        np.testing.assert_array_equal(array, expected)
        assert array.dtype.name == expected.dtype.name and array.flags.writeable


def test_python_2_keeps_bytes_in_text(read):
    content = read(
        b"(dp0\nS'caf\\xe9'\np1\ncnumpy.core.multiarray\n_reconstruct\np2\n(cnumpy\nndarray\np3\n"
        b"(I0\ntp4\nS'b'\np5\ntp6\nRp7\n(I1\n(I2\ntp8\ncnumpy\ndtype\np9\n(S'f4'\np10\nI0\nI1\n"
        b"tp11\nRp12\n(I3\nS'<'\np13\nNNNI-1\nI-1\nI0\ntp14\nbI00\n"
        b"S'\\x00\\x00\\x80?\\x00\\x00\\x00\\xc0'\np15\ntp16\nbs."
    )
    assert content["café"].tolist() == [1.0, -2.0]


def test_nothing_else_is_run(read, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for content in (MakesFolder(), np.array([MakesFolder()])):
        with pytest.raises(InputError, match=r"data\.pkl.*refers to \w+\.mkdir"):
            read(pickle.dumps({"weight": content}))
    assert not (tmp_path / "ran").exists()


def reconstructed(*state):
    class Array:
        def __reduce__(self):
            return *np.empty(0).__reduce__()[:2], (1, *state)

    return Array()


SHARED = bytes(1000)


@pytest.mark.parametrize(
    ("content", "fault"),
    [
        (b"", "empty"),
        (b"\x80\x04\x8e" + (2**45).to_bytes(8, "little"), "cut or damaged"),
        (b"\x80\x05\x96" + (2**45).to_bytes(8, "little"), "more than the file has"),
        (b"\x80\x02})" + b"\x85" * 10**6 + b"Ns.", "nests tuples"),
        (b"\x80\x02})" + b"2\x86" * 60 + b"Ns.", "nests tuples"),
        (b"cnumpy\nndarray\n(I9999999999\ntR.", "cut or damaged"),
        (b"(inumpy\ndtype\n.", "plain data never needs"),
        (pickle.dumps(np.zeros(2, [("a", "f4")])), "not plain numbers"),
        (pickle.dumps(reconstructed((10**12,), np.dtype("f4"), False, b"1234")), "4 bytes instead"),
        (pickle.dumps(reconstructed((10**9,), np.dtype("O"), False, [])), "0 bytes instead"),
        (
            pickle.dumps(
                [reconstructed((1000,), np.dtype("u1"), False, SHARED) for _ in range(50)]
            ),
            "four times",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_false_sizes_and_shapes_are_refused(content, fault, read):
    with pytest.raises(InputError, match=fault):
        read(content)


def test_the_count_of_objects_is_capped(read, monkeypatch):
    monkeypatch.setattr(numpy_pickle, "MOST_OBJECTS", 1000)
    with pytest.raises(InputError, match="more than 1,000 objects"):
        read(pickle.dumps([[] for _ in range(100)]))
