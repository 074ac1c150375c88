"""Reading examples by class from LEO's embedding files, a NumPy archive, or class folders."""

import logging
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from truestep.errors import InputError
from truestep.interop import read_numpy_pickle
from truestep.recipes.common.folders import (
    SPLITS,
    class_folders,
    find_split,
    find_splits,
    list_images,
    split_in,
)
from truestep.recipes.common.formats import unread_format
from truestep.recipes.common.holdout import Contents, Holdout
from truestep.recipes.common.images import PixelRange, examine
from truestep.recipes.common.inventory import Inventory
from truestep.recipes.common.reader import PictureReader
from truestep.recipes.common.text import some

logger = logging.getLogger("truestep")

MAX_ARRAY_BYTES = 16 << 30
_DAMAGED = (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error)


@dataclass(frozen=True)
class Split:
    """One split's examples by class: uint8 images (n, 3, S, S), or float32 vectors (n, D)."""

    origin: str
    classes: dict[str, Tensor]

    @property
    def features(self) -> int | None:
        """The length D of the vectors, or None if the split holds images."""
        first = next(iter(self.classes.values()))
        return first.shape[1] if first.ndim == 2 else None


def read_splits(
    tree: Inventory,
    image_size: int,
    reader: PictureReader,
    holdout: Holdout,
    *,
    training: bool = True,
    train_on_scored: bool = False,
) -> dict[str, Split]:
    """Read the "train", "val" and "test" splits of the data in `tree`.

    If the data has no splits, classes are held out for "val" and "test". With `training=False`, as
    when a run is scored on data in another place, all three splits are then the whole data instead,
    unless it is the run's training data.
    """
    root = tree.root
    entries = [root] if root.is_file() else tree.files(root)
    archives = [path for path in entries if path.suffix.lower() == ".npz"]
    if len(archives) > 1:
        raise InputError(f"{root} holds {len(archives)} .npz files. Give --data one of them.")
    if archives:
        splits = _read_archive(tree, archives[0], image_size)
        for split in splits:
            tree.read(split, archives)
        tree.account()
    elif folder := _embeddings_folder(tree):
        splits = {
            split: _read_embeddings(path) for split, path in _embeddings(tree, folder).items()
        }
    else:
        splits = _read_folders(tree, image_size, reader, training)
    _check_together(tree, splits, may_share=train_on_scored)
    candidates = _candidates(splits["train"])
    if len(splits) > 1:
        holdout.remember(*candidates)
    elif not (training or holdout.was_chosen_from(*candidates)):
        return dict.fromkeys(SPLITS, splits["train"])
    return _with_all_splits(splits, holdout)


def as_pixels(pictures: Sequence[Image.Image], image_size: int) -> Tensor:
    """Crop each image to its central square and resize it. Return uint8 (n, 3, S, S)."""
    squares = [ImageOps.fit(picture.convert("RGB"), (image_size,) * 2) for picture in pictures]
    return torch.from_numpy(np.stack([np.asarray(square) for square in squares])).permute(
        0, 3, 1, 2
    )


def read_pictures(paths: Sequence[Path], image_size: int, reader: PictureReader) -> Tensor:
    return torch.cat([as_pixels([reader.open(path)], image_size) for path in paths])


def read_vectors(path: Path, features: int) -> Tensor:
    """Read a .npy file of one or more vectors as a float32 tensor (n, features)."""
    try:
        values = np.lib.format.open_memmap(path, mode="r")
    except _DAMAGED as error:
        raise InputError(
            f"{path} can't be read ({error}). This run was trained on embeddings, so it takes "
            ".npy files of them."
        ) from None
    vectors = _as_vectors(np.atleast_2d(values), str(path))
    if vectors.shape[1] != features:
        raise InputError(
            f"{path} holds vectors of {vectors.shape[1]} numbers, but the run's have {features}."
        )
    return vectors


def _as_vectors(values: object, origin: str) -> Tensor:
    if not isinstance(values, np.ndarray) or values.dtype.kind not in "fiu":
        raise InputError(f"{origin} must hold its embeddings as an array of numbers.")
    if values.ndim != 2 or not values.size:
        raise InputError(f"{origin} must hold one vector a row, but has the shape {values.shape}.")
    vectors = torch.from_numpy(np.array(values, dtype=np.float32))
    if len(bad := (~vectors.isfinite().all(dim=1)).nonzero()):
        raise InputError(f"{origin}: row {int(bad[0])} is not finite. Remove or compute it again.")
    return vectors


def _embeddings_folder(tree: Inventory) -> Path | None:
    """Return the only folder with `train_embeddings.pkl`, at most two levels down, or None.

    LEO's published files are in `<data set>/<crop>/`.
    """
    if (root := tree.root).is_file():
        advice = unread_format(tree, root) or " Give --data its folder."
        raise InputError(f"{root} is neither a folder nor a .npz file.{advice}")
    files = [Path(path) for path in tree.paths() if path.endswith("train_embeddings.pkl")]
    for depth in range(3):
        found = sorted(
            path.parent
            for path in files
            if path.name == "train_embeddings.pkl"
            and len(path.parts) - len(root.parts) == depth + 1
        )
        if len(found) > 1:
            raise InputError(
                f"{root} holds several sets of embeddings. Give --data one of: "
                f"{', '.join(map(str, found))}."
            )
        if found:
            return found[0]
    return None


def _embeddings(tree: Inventory, folder: Path) -> dict[str, Path]:
    """Return each split's file of embeddings in `folder`, and account for the data's files."""
    present = tree.files(folder)
    named = {split: folder / f"{split}_embeddings.pkl" for split in SPLITS}
    files = {split: path for split, path in named.items() if path in present}
    for split, path in files.items():
        tree.read(split, [path])
    for path in present:
        if path.suffix == ".pkl" and (said := split_in(path.stem)) and said not in files:
            says = f"is named as the {said} split, but would not be read"
            tree.conflict([path], says, f"To read it, name it {named[said].name}.")
    tree.account()
    return files


def _read_embeddings(path: Path) -> Split:
    content = read_numpy_pickle(path)
    keys = content.get("keys") if isinstance(content, Mapping) else None
    if not isinstance(keys, list | tuple | np.ndarray) or "embeddings" not in content:
        raise InputError(f"{path} must hold a dict of 'embeddings' and their list of 'keys'.")
    vectors = _as_vectors(content["embeddings"], str(path))
    if len(keys) != len(vectors):
        raise InputError(f"{path} has {len(keys)} keys for {len(vectors)} embeddings.")
    rows = defaultdict(list)
    for row, key in enumerate(keys):
        text = key.decode("latin1") if isinstance(key, bytes) else str(key)
        parts = text.split("-", 2)
        if len(parts) != 3:
            raise InputError(f"{path}: key {row} is {text[:80]!r}, not '<any>-<class>-<file>'.")
        rows[parts[1]].append(row)
    return Split(str(path), {name: vectors[rows[name]] for name in sorted(rows)})


def _read_archive(tree: Inventory, path: Path, image_size: int) -> dict[str, Split]:
    try:
        with zipfile.ZipFile(path) as listing, np.load(path) as archive:
            too_large = sum(part.file_size for part in listing.infolist()) > MAX_ARRAY_BYTES
            wanted = [] if too_large else [*SPLITS, *(f"{split}_classes" for split in SPLITS)]
            arrays = {key: archive[key] for key in wanted if key in archive}
            unread = [key for key in archive if key not in arrays]
    except (*_DAMAGED, MemoryError) as error:
        raise InputError(f"{path} can't be read as NumPy arrays ({error}).") from None
    if too_large:
        raise InputError(f"{path} unpacks to more than the limit of {MAX_ARRAY_BYTES >> 30} GiB.")
    if "train" not in arrays:
        raise InputError(f"{path} has no array named 'train'. Name them train, val and test.")
    for key in unread:
        if (split := split_in(key)) and split not in arrays:
            fault = f"{path} has the array {key!r}, which would not be read as the {split} split."
            tree.disagree(fault, f"Save it under the name {split}.")
    if unread:
        logger.warning("Only train, val and test are read from %s, and not %s.", path, some(unread))

    splits = {}
    for split in (split for split in SPLITS if split in arrays):
        images, origin = np.asarray(arrays[split]), f"{path} ({split})"
        shaped = images.ndim >= 4 and images.shape[4:] in ((), (3,)) and images.size
        if images.dtype != np.uint8 or not shaped:
            raise InputError(
                f"{origin} is {images.dtype} of shape {images.shape}, but must be uint8 of shape "
                "(classes, examples, height, width), with a last axis of 3 for colour."
            )
        numbered = [f"{split} {number}" for number in range(len(images))]
        names = [str(name) for name in np.ravel(arrays.get(f"{split}_classes", numbered))]
        if not len(images) == len(names) == len(set(names)):
            raise InputError(f"{path}: {split}_classes must hold {len(images)} different names.")
        pixels = (
            as_pixels([Image.fromarray(x) for x in examples], image_size) for examples in images
        )
        splits[split] = Split(origin, dict(zip(names, pixels, strict=True)))
    return splits


def _read_folders(
    tree: Inventory, image_size: int, reader: PictureReader, training: bool
) -> dict[str, Split]:
    root = tree.root
    if (seen := unread_format(tree, root)) and not list_images(root, tree=tree):
        raise InputError(f"{root} holds no pictures.{seen}")
    folders = find_splits(root, loosely=True, tree=tree)
    # A folder such as "bullet train" is a class, unless another split's folder is beside it.
    if not (find_split(root, "train", tree=tree) or ("train" in folders and len(folders) > 1)):
        folders = {"train": root}
        scored = find_splits(root, loosely=False, tree=tree).values()
        if training and (nested := [folder for folder in scored if tree.folders(folder)]):
            says = "is named as a split and holds folders, but would be one class"
            tree.conflict(nested, says, "Put the training classes in a folder train.")
    found = {split: class_folders(path, tree=tree) for split, path in folders.items()}
    for split, classes in found.items():
        tree.read(split, (path for files in classes.values() for path in files))
    tree.account("To use such a split, put its classes in a folder val or test beside train.")
    paths = [path for classes in found.values() for files in classes.values() for path in files]
    reader.begin(root, own_data=False)
    reader.check(paths, total=len(paths), started=False, examine=_decode)
    splits = {}
    for split, classes in found.items():
        good = {name: [p for p in files if not reader.is_bad(p)] for name, files in classes.items()}
        pixels = {
            name: read_pictures(files, image_size, reader) for name, files in good.items() if files
        }
        splits[split] = Split(str(folders[split]), pixels)
    return splits


def _decode(path: Path, *, thoroughly: bool) -> PixelRange | None:
    return examine(path, thoroughly=True)


def _check_together(tree: Inventory, splits: dict[str, Split], *, may_share: bool) -> None:
    """Refuse splits with different vector lengths, and scored classes that training has too."""
    train = splits["train"]
    for other in (splits[name] for name in SPLITS[1:] if name in splits):
        if other.features != train.features:
            raise InputError(
                f"{other.origin} holds vectors of {other.features} numbers, but {train.origin} "
                f"of {train.features}. Use one embedder for all splits."
            )
        if not may_share and (seen := sorted(train.classes.keys() & other.classes.keys())):
            tree.disagree(
                f"{other.origin} shares {len(seen)} classes with training, such as {seen[0]!r}, "
                "so its score would say little about new classes.",
                "Put each class in one split, or set train_on_scored=true.",
            )


def _candidates(train: Split) -> tuple[list[str], Contents]:
    """Return the names from which `Holdout` picks the classes to hold out, and their contents.

    `Holdout` stores a flat list of names, so each class is listed twice: as "val/cat" and as
    "test/cat". The contents are a function from a name's index to its split and an example of its
    class. That example doesn't depend on the files' order, so that renamed data is recognised.
    """
    names = [f"{split}/{name}" for name in train.classes for split in SPLITS[1:]]
    examples = list(train.classes.values())

    def contents(index: int) -> bytes:
        lowest = min(map(np.ndarray.tobytes, examples[index // 2].numpy()), default=b"")
        return SPLITS[1 + index % 2].encode() + lowest

    return names, contents


def _with_all_splits(splits: dict[str, Split], holdout: Holdout) -> dict[str, Split]:
    """Return "train", "val" and "test", filling in the splits that `splits` lacks.

    If there is only one of "val" and "test", it serves as both. If there is neither, each gets a
    fifth of the training classes.
    """
    train = splits["train"]
    if len(splits) == 3:
        return splits
    if len(splits) == 2:
        (other,) = (split for split in splits.values() if split is not train)
        logger.info("%s serves both for validation and as the test.", other.origin)
        return {"train": train, "val": other, "test": other}
    logger.info("%s is not split, so a fifth of its classes go to val and to test.", train.origin)
    shares: dict[str, dict[str, Tensor]] = {split: {} for split in SPLITS}
    candidates, contents = _candidates(train)
    # Of every five classes, the fourth goes to val and the fifth to test.
    fifths = [2 * n + n % 5 - 3 for n in range(len(train.classes)) if n % 5 >= 3]
    held = dict(
        candidates[index].split("/", 1)[::-1]
        for index in holdout.choose(candidates, lambda: fifths, contents)
    )
    for name, examples in train.classes.items():
        shares[held.get(name, "train")][name] = examples
    return {split: Split(f"{train.origin} ({split} share)", shares[split]) for split in SPLITS}
