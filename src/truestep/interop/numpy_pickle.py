"""A reader for pickles of NumPy arrays and plain containers, which runs no code from the file."""

import math
import mmap
import os
import pickle
import re
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from truestep.interop.faults import DamagedFileError, reading

MOST_OBJECTS = 10_000_000
DEEPEST_TUPLE = 100
_CONTAINER_COST = 10

_PLAIN_DTYPE = re.compile(r"[biufcSUO]\d{1,6}")
_CONTAINER_CODES = pickle.EMPTY_LIST + pickle.EMPTY_DICT + pickle.EMPTY_SET + pickle.MARK
_TUPLE_CODES = pickle.TUPLE + pickle.TUPLE1 + pickle.TUPLE2 + pickle.TUPLE3
_CLASS_CODES = pickle.INST + pickle.OBJ + pickle.NEWOBJ + pickle.NEWOBJ_EX
_REGISTRY_CODES = pickle.EXT1 + pickle.EXT2 + pickle.EXT4


def read_numpy_pickle(path: str | os.PathLike[str]) -> Any:
    """Read a pickle that holds only NumPy arrays, numbers, text and plain containers.

    Unlike `pickle.load`, this never imports or calls what the file names. The strings of a Python 2
    pickle are decoded as latin1.

    Args:
        path: The pickle file.

    Returns:
        The object that was pickled.

    Raises:
        InputError: If the file is damaged, refers to any other class or function, holds over 10
            million objects (a list, dict or set counts as ten), or has arrays that would take more
            than four times the file's size.
    """
    path = Path(path)
    # Unpickling damaged bytes can raise any kind of exception.
    with reading(path, "a pickle of NumPy arrays", Exception), path.open("rb") as file:
        if not path.stat().st_size:
            raise DamagedFileError("it is empty")
        # A file's `read(n)` allocates n bytes even if a damaged length asks for more than there
        # are. A memory map's `read` does not.
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return _Unpickler(content).load()


class _Instructions(dict[int, Callable[["_Unpickler"], None]]):
    """The unpickler's handlers, by opcode. Looking up any other raises `DamagedFileError`."""

    def __missing__(self, code: int) -> Callable[["_Unpickler"], None]:
        raise DamagedFileError(
            f"it holds the instruction {code:#04x}, which plain data never needs"
        )


class _Unpickler(pickle._Unpickler):
    """An unpickler for NumPy arrays and plain containers, with limits on their size.

    It builds arrays from checked parts, since NumPy trusts the state that a pickle hands it. Its
    base class is the pure-Python unpickler, because the C unpickler sizes its memo by an index from
    the file, and its BUILD opcode can't be replaced.
    """

    stack: list[Any]
    read: Callable[[int], bytes]

    def __init__(self, content: mmap.mmap) -> None:
        super().__init__(content, encoding="latin1")
        self._size = len(content)
        self._bytes_left = 4 * self._size
        self._objects_left = MOST_OBJECTS
        # Maps a tuple's id to its depth, its number of items at all depths, and the tuple itself,
        # which is held so that Python can't reuse the id.
        self._tuples: dict[int, tuple[int, int, tuple[Any, ...]]] = {}

    def find_class(self, module: str, name: str) -> Any:
        """Return a safe stand-in for an allowed class or function, and refuse any other name."""
        home = module.replace("numpy._core", "numpy.core").replace("__builtin__", "builtins")
        makers = {
            "numpy.ndarray": "ndarray",  # only ever an argument of _reconstruct
            "numpy.dtype": _dtype,
            "numpy.core.multiarray._reconstruct": lambda *_: np.empty(0),
            "numpy.core.multiarray.scalar": lambda dtype, data: self._array(data, dtype, ())[()],
            "numpy.core.numeric._frombuffer": self._array,
            "_codecs.encode": lambda text, _: self._bytes(text),
            "builtins.bytes": lambda: b"",
            "builtins.set": lambda items=(): set(self._counted(items)),
            "builtins.frozenset": lambda items=(): frozenset(self._counted(items)),
            "collections.OrderedDict": lambda items=(): OrderedDict(self._counted(items)),
        }
        if (maker := makers.get(f"{home}.{name}")) is None:
            raise DamagedFileError(
                f"it refers to {module[:80]}.{name[:80]}, and only NumPy arrays and plain "
                "containers are allowed. None of it was run"
            )
        return maker

    def _count_against_limits(self, objects: int = 0, size: int = 0) -> None:
        self._objects_left -= objects
        self._bytes_left -= size
        if self._objects_left < 0:
            raise DamagedFileError(f"it holds more than {MOST_OBJECTS:,} objects")
        if self._bytes_left < 0:
            raise DamagedFileError("its arrays would take more than four times the file's size")

    def _counted(self, items: Any) -> Any:
        """Count a container's items against the limit on objects, and return the container."""
        self._count_against_limits(objects=_CONTAINER_COST + len(items))
        return items

    def _bytes(self, data: str | bytes | bytearray) -> bytes | bytearray:
        if not isinstance(data, str | bytes | bytearray):
            raise DamagedFileError(f"an array's content is a {type(data).__name__}, not bytes")
        self._count_against_limits(size=len(data))
        return data.encode("latin1") if isinstance(data, str) else data

    def _array(self, data: Any, dtype: np.dtype, shape: Any, order: Any = "C") -> np.ndarray:
        content = self._bytes(data)
        if not isinstance(dtype, np.dtype):
            raise DamagedFileError("an array has no element type")
        if not dtype.itemsize and not shape:  # an empty string scalar
            return np.zeros((), dtype)
        return np.frombuffer(content, dtype).reshape(shape, order=order).copy(order)

    def _build(self) -> None:
        """Handle the BUILD opcode, which may set the state only of a dtype or a new array."""
        state, target = self.stack.pop(), self.stack[-1]
        if isinstance(target, np.dtype):
            order = state[1]
            if order not in ("<", ">", "|", "="):
                raise DamagedFileError("an element type has no byte order")
            target.__setstate__(target.newbyteorder(order).__reduce__()[2])  # type: ignore[attr-defined]
        elif isinstance(target, np.ndarray) and not target.size and target.base is None:
            self._fill(target, *state[1:])
        elif not isinstance(target, OrderedDict):  # an OrderedDict's attributes are dropped
            raise DamagedFileError(f"it sets the state of a {type(target).__name__}")

    def _fill(self, array: np.ndarray, shape: Any, dtype: Any, fortran: Any, data: Any) -> None:
        """Give an empty array its shape, dtype and data, after checking that they agree."""
        if len(shape) > 32 or not all(type(n) is int and 0 <= n < 2**63 for n in shape):
            raise DamagedFileError("an array has an impossible shape")
        if not isinstance(dtype, np.dtype):
            raise DamagedFileError("an array has no element type")
        data = list(self._counted(data)) if dtype.hasobject else bytes(self._bytes(data))
        needed = math.prod(shape) * (1 if dtype.hasobject else dtype.itemsize)
        if len(data) != needed:
            raise DamagedFileError(
                f"an array of shape {shape} has {len(data)} bytes instead of {needed}"
            )
        array.__setstate__((1, tuple(shape), dtype, bool(fortran), data))  # type: ignore[arg-type]

    def _read_bytearray(self) -> None:
        """Handle the BYTEARRAY8 opcode, checking the length before any memory is allocated."""
        length = int.from_bytes(self.read(8), "little")
        if length > self._size:
            raise DamagedFileError(f"a length field says {length:,} bytes, more than the file has")
        self.stack.append(bytearray(self.read(length)))

    def _check_tuple(self) -> None:
        """Refuse the tuple on top of the stack if it is nested too deeply or has too many items.

        An inner tuple's items count each time that it occurs. Hashing a tuple visits all of them by
        recursion in C, which could crash or hang.
        """
        new = self.stack[-1]
        inner = [self._tuples[id(item)] for item in new if id(item) in self._tuples]
        depth = 1 + max((depth for depth, _, _ in inner), default=0)
        items = len(new) + sum(items for _, items, _ in inner)
        if depth > DEEPEST_TUPLE or items > self._size:
            raise DamagedFileError(
                f"it nests tuples over {DEEPEST_TUPLE} deep, or repeats them endlessly"
            )
        if inner or any(type(item) is tuple for item in new) or len(new) > 8:
            self._tuples[id(new)] = (depth, items, new)


def _dtype(code: Any, *_: Any) -> np.dtype:
    if not isinstance(code, str) or not _PLAIN_DTYPE.fullmatch(code):
        raise DamagedFileError("it holds an array whose elements are not plain numbers or text")
    return np.dtype("O" if code[0] == "O" else code, copy=True)


def _with_limits(code: int, run: Callable[[Any], None]) -> Callable[[_Unpickler], None]:
    """Wrap the handler of an opcode so that each call counts against the file's limits."""
    cost = _CONTAINER_COST if code in _CONTAINER_CODES else 1
    makes_tuple = code in _TUPLE_CODES

    def instruction(unpickler: _Unpickler) -> None:
        unpickler._count_against_limits(objects=cost)
        run(unpickler)
        if makes_tuple:
            unpickler._check_tuple()

    return instruction


_REPLACED = {pickle.BUILD[0]: _Unpickler._build, pickle.BYTEARRAY8[0]: _Unpickler._read_bytearray}
_Unpickler.dispatch = _Instructions(  # type: ignore[assignment]
    (code, _with_limits(code, run))
    for code, run in (pickle._Unpickler.dispatch | _REPLACED).items()
    if code not in _CLASS_CODES + _REGISTRY_CODES
)
