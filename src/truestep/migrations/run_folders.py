"""Bring a run folder of format 1 up to the current format, in memory.

A `config.yaml` of format 1 names the rules that its run began with by an `edition` from 1 to 4. A
file without that key has edition 1. Nothing here writes a file: training writes the results.
"""

import contextlib
import filecmp
import functools
import itertools
import json
import os
import random
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from PIL import Image

from truestep._support.credentials import without_url_secrets
from truestep.errors import InputError
from truestep.migrations.label_tables import table_settings
from truestep.migrations.language_data import TextRule

FORMAT_VERSION = 2
"""The format of the run folders that truestep writes."""

HoldoutRule = Callable[[Sequence[str]], list[str]]
"""Takes the names of the training items in listing order, and returns the holdout list."""

DataRule = Callable[[Sequence[str]], bool]
"""Takes the names of the items in some data, and returns whether it is the run's training data."""

_LAST_EDITION = 4
# Keys that only one family of recipes has. They also identify a user's subclass of a recipe.
_CLASSIFY, _THOR, _SEGMENT, _FEWSHOT = "check_images", "thor", "output_stride", "ways"
_TRANSLATE = "source_language"
_NEW_TABLE_SETTINGS = {
    "ignore_files": "[]",
    "labels": "null",
    "train_on_scored": "false",
    "train_split": "null",
}
_FIRST_START = {"chats", "unpacked"}

_SUFFIXES_WITH_DEPTH = (".png", ".tif", ".tiff", ".ppm", ".pgm")
_SUFFIXES = (*_SUFFIXES_WITH_DEPTH, ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".webp")
_TRAIN, _VAL, _TEST = {"train", "training"}, {"val", "valid", "validation"}, {"test", "testing"}

# Scaling these ranges to 0-255 and rounding gives the levels of edition 1, which kept the upper
# byte of a 16-bit integer and the whole part of a float. The keys are the starts of Pillow's modes.
_PIXEL_RANGES = {"I": [127.5, 65407.5], "F": [0.4999, 255.4999]}


@dataclass
class Migration:
    """What an older run folder needs in order to be used as a current one.

    Attributes:
        config: The contents of `config.yaml` in the current format.
        missing_files: The values of JSON files that the run's `files/` lacks, by file name.
        holdout_rule: How the run chose its validation items, if it kept no list of them.
        data_rule: How to recognise the run's data after a move, since it kept no content hashes.
        training_data: The run's data, if it still exists, from which to take the missing hashes.
        loss_tolerance: If that data is gone, how closely other files must give the run's recorded
            loss in order to count as that data, as a share of the loss.
        guessed: The keys whose values were derived from such other files, each with the value that
            a new run has, as YAML.
        text_rule: How a language-model run turned its files into tokens.
        notices: A sentence for each behaviour that has changed and that no setting can restore.
    """

    config: dict[str, Any]
    missing_files: dict[str, Any] = field(default_factory=dict)
    holdout_rule: HoldoutRule | None = None
    data_rule: DataRule | None = None
    training_data: Path | None = None
    loss_tolerance: float | None = None
    guessed: dict[str, str] = field(default_factory=dict)
    text_rule: TextRule | None = None
    notices: list[str] = field(default_factory=list)


def migrate_run(config: Mapping[str, Any], folder: Path, data: Path | None = None) -> Migration:
    """Return what the run in `folder` needs to be used by this release: its config, and old rules.

    Nothing is written. For a run in the current format, the result has only its unchanged config.

    Args:
        config: The contents of the run's `config.yaml`.
        folder: The run folder, in which `files/classes.txt` is read.
        data: Where to look at the run's data if it has moved from the path in `config`.
    """
    migration = Migration(migrate_config(config, data))
    edition = _edition(config)
    # This file is never rewritten, so it tells such a run even after its config is of format 2.
    with contextlib.suppress(OSError, ValueError, AttributeError):
        if json.loads((folder / "files/first_start.json").read_bytes()).keys() == _FIRST_START:
            migration.text_rule = TextRule(config.get("max_length"))
    if config.get("format_version") == 1 and config.get("data") and data:
        migration.data_rule = functools.partial(_is_training_data, config, folder, data)
        migration.training_data = _data_folder(config, None)
        if data.exists() and not Path(config["data"]).exists():
            migration.loss_tolerance = _loss_tolerance(config, data)
            guessed = _NEW_TABLE_SETTINGS.keys() & migration.config.get("run_defaults", {}).keys()
            migration.guessed = {key: _NEW_TABLE_SETTINGS[key] for key in sorted(guessed)}
        elif data == migration.training_data and _has_newer_packed_files(data, folder):
            migration.training_data, migration.loss_tolerance = None, _loss_tolerance(config, data)
    if edition < 3 and _CLASSIFY in config:
        migration.notices.append(
            "Large JPEGs are decoded at a reduced size, so scores on them can differ slightly. "
            "Augmentation draws other random numbers."
        )
    if edition > 1:
        return migration

    root = _data_folder(config, data)
    if config.keys() & {_CLASSIFY, _SEGMENT, _FEWSHOT}:
        migration.notices.append(
            "Pictures without an extension are read, and a folder with a name such as dev or "
            "seg_test can count as a split. If that changes the number of training pictures, move "
            "those files aside until the current epoch is finished."
        )
        if len(_deep_modes(root)) > 1 and not migration.config.get("pixel_range"):
            migration.notices.append(
                "16-bit and float pictures are scaled by one common range (see pixel_range)."
            )
    if _CLASSIFY in config:
        share = config.get("holdout", 0.1)
        migration.holdout_rule = functools.partial(_share_of_each_class, share=share)
    elif _SEGMENT in config:
        migration.holdout_rule = _every_tenth_picture
        migration.missing_files = _segment_files(folder, root)
        migration.notices.append("Data without a classes.txt is named by a list like labelmap.txt.")
    elif _TRANSLATE in config:
        migration.holdout_rule = _random_tenth
        migration.notices.append("`eval --data` scores all of other data that has no splits.")
    return migration


def migrate_config(config: Mapping[str, Any], data: Path | None = None) -> dict[str, Any]:
    """Return the contents of a settings file of any format in the current format.

    For a run of format 1, each key whose default has changed gets the value that the run used. The
    entry `run_defaults` lists these values, so that the run's original command still resumes it
    with them. A URL loses any secret that was stored in it. `data` is where to look at the run's
    data if it has moved.
    """
    if config.get("format_version") != 1:
        return dict(config)
    edition, defaults = _edition(config), _picked(config, "split_on_oom")
    if _THOR in config:
        rule = ("damping", "factor_decay", "kl_clip") if edition < 4 else ()
        defaults["thor"] = _picked(config["thor"], "block_size", *rule)
        if edition < 4 or config.get("optimizer") != "thor":
            defaults |= _picked(config, "lr")
    if edition == 1:
        defaults |= _first_edition_values(config, _data_folder(config, data))
    if edition > 1 and _TRANSLATE in config:
        defaults["tsv_line_breaks"] = False
    places = (Path(path) for path in (config.get("data"), data) if isinstance(path, str | Path))
    if _CLASSIFY in config and (place := next(filter(Path.exists, places), None)):
        defaults |= table_settings(config, place, read_tables=edition > 1)
    heading = {"format_version": FORMAT_VERSION} | ({"run_defaults": defaults} if defaults else {})
    stored = {key: without_url_secrets(value) for key, value in config.items() if key != "edition"}
    saving = stored.get("checkpoint")
    if isinstance(saving, dict) and saving.get("every_minutes") is None:  # That was the default.
        stored["checkpoint"] = {k: v for k, v in saving.items() if k != "every_minutes"}
    return stored | {key: value for key, value in defaults.items() if key != "thor"} | heading


def migrate_user_settings(
    settings: Mapping[str, Any], origins: Mapping[Any, str]
) -> dict[str, Any]:
    """Return a user's settings without the obsolete key `edition`, which chose a set of defaults.

    Only edition 4 matches the present defaults, so any other raises `InputError`. `origins` says
    where each key was written, for the message.
    """
    edition = settings.get("edition", _LAST_EDITION)
    if edition != _LAST_EDITION:
        raise InputError(
            f"{origins['edition',]}: edition={edition} is not supported. Remove the key. A run "
            "that has started keeps its settings and validation items if --out names its folder. "
            "For a new run, the earlier defaults were warmup_overlaps=true in edition 1, and "
            "lr=0.003 thor.damping=0.003 thor.factor_decay=0.9 thor.kl_clip=0.001 for the recipe "
            "thor in editions 1 to 3."
        )
    return {key: value for key, value in settings.items() if key != "edition"}


def _edition(config: Mapping[str, Any]) -> int:
    """Return the edition, from 1 to 4, of the defaults with which a stored run began.

    A config in the current format counts as edition 4, the last.
    """
    if config.get("format_version") != 1:
        return _LAST_EDITION
    edition = config.get("edition", 1)
    if edition not in range(1, _LAST_EDITION + 1):
        raise InputError(f"the run's config.yaml has the unknown edition {edition!r}.")
    return edition


def _first_edition_values(config: Mapping[str, Any], root: Path | None) -> dict[str, Any]:
    """Return the settings that reproduce the behaviour of the oldest runs (edition 1).

    Some depend on the folders and pictures in the data folder `root`.
    """
    values: dict[str, Any] = {}
    if config.get("amp_level", "O0") != "O0":
        values["amp_casting"] = config.get("amp_casting", "rules")
    if config.keys() & {_CLASSIFY, _SEGMENT}:
        values["warmup_overlaps"] = config.get("warmup_overlaps", True)
    if _CLASSIFY in config and config.get("recipe") != "mindcv":  # MindCV's file decides these.
        if config.get("pretrained"):
            values |= _picked(config, "crop_pct", "interpolation", "squash")
        if root and config.get("val_split") is None:
            values |= _validation_folder(root)
    if config.keys() & {_CLASSIFY, _SEGMENT, _FEWSHOT} and not config.get("pixel_range"):
        modes = _deep_modes(root)
        values |= {"pixel_range": _PIXEL_RANGES[modes[0]]} if len(modes) == 1 else {}
    return values


def _picked(values: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {key: values[key] for key in keys if key in values}


def _data_folder(config: Mapping[str, Any], moved: Path | None) -> Path | None:
    paths = (Path(path) for path in (config.get("data"), moved) if isinstance(path, str | Path))
    return next((path for path in paths if path.is_dir()), None)


def _has_newer_packed_files(data: Path, folder: Path) -> bool:
    """Return whether IDX, CIFAR or MindRecord files are newer than the run in `folder`."""
    if not (classes := folder / "files/classes.txt").is_file():
        return False
    paths = itertools.chain(data.glob("*"), data.glob("[tT]rain*/*"))
    packed = (path for path in paths if re.search(r"ubyte|\.bin$|\.mindrecord", path.name))
    return any(path.stat().st_mtime > classes.stat().st_mtime for path in packed)


def _loss_tolerance(config: Mapping[str, Any], data: Path) -> float:
    """Return by what share a run's loss on its data may differ on another device or release."""
    if _edition(config) < 3 and _CLASSIFY in config and any(data.rglob("*.[jJ][pP]*[gG]")):
        return 0.1  # Large JPEGs are decoded at another size.
    return 1e-3 if config.get("amp_level", "O0") == "O0" else 1e-2


def _is_training_data(
    config: Mapping[str, Any], folder: Path, data: Path, names: Sequence[str]
) -> bool:
    """Return whether `data`, whose items have these names, is the data that an old run trained on.

    It must have most of the run's listed validation items, and the same files as the original data,
    where those still exist. If nothing is left to compare with, a run that held items out takes it
    for its data, so that no training item is scored.
    """
    listing, trained_on = folder / "files/holdout.json", Path(config["data"])
    if listing.is_file():
        listed, present = json.loads(listing.read_bytes()), set(names)
        if 2 * sum(name in present for name in listed) <= len(listed):
            return False
        if not config.keys() & {_CLASSIFY, _SEGMENT, _FEWSHOT}:  # The names are content hashes.
            return True
    if trained_on.exists():
        return trained_on == data or _has_same_files(trained_on, data)
    is_packed = _CLASSIFY in config and names[0].isdecimal()  # Such data never got a list.
    return listing.is_file() or is_packed or _edition(config) == 1


def _has_same_files(original: Path, copy: Path) -> bool:
    """Return whether `copy` has most of the first files in `original`, which may be one file."""
    below = (path for path in original.rglob("[!.]*") if path.is_file())
    files = [original] if original.is_file() else list(itertools.islice(below, 64))
    pairs = [(file, copy / file.relative_to(original)) for file in files]
    return 2 * sum(b.is_file() and filecmp.cmp(a, b, shallow=False) for a, b in pairs) > len(pairs)


def _validation_folder(root: Path) -> dict[str, Any]:
    """Return the `val_split` setting that keeps an old run on the validation data that it used.

    The oldest runs ignored a folder such as `dev`, which would now be taken for validation. If
    `root` may have one, `val_split` names the test folder, or is False. Otherwise {} is returned.
    """
    folders = _subfolders(root)
    if len(folders) == 1:  # the folder that unpacking an archive adds
        folders = _subfolders(*folders.values())
    if folders.keys() & _VAL or not folders.keys() & _TRAIN or folders.keys() <= _TRAIN | _TEST:
        return {}
    if not _subfolders(folders[min(folders.keys() & _TRAIN)]):  # a class of pictures of trains
        return {}
    tests = sorted(folders.keys() & _TEST)
    return {"val_split": folders[tests[0]].name if tests else False}


def _subfolders(folder: Path) -> dict[str, Path]:
    paths = (path for path in folder.iterdir() if path.is_dir() and _is_visible(path.name))
    return {path.name.lower(): path for path in paths}


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "@eaDir")


@functools.lru_cache(maxsize=2)  # One command migrates its run's config several times.
def _headers(root: Path | None) -> Counter[tuple[bool, str, tuple[int, int]]]:
    """Read the headers of the PNG, TIFF and PPM files below `root`, and count each kind of file.

    A kind is (whether it is in a folder of masks, Pillow's mode, size). Only these formats can be
    masks, or have more than 8 bits.
    """
    found: Counter[tuple[bool, str, tuple[int, int]]] = Counter()
    for parent, folders, names in os.walk(root, followlinks=True) if root else ():
        here = Path(parent).resolve()
        folders[:] = [
            name
            for name in sorted(folders)
            if _is_visible(name) and not here.is_relative_to((here / name).resolve())
        ]
        below = Path(os.path.relpath(parent, root)).parts
        is_mask = any(part.lower() in ("masks", "gtfine") for part in below)
        for name in names:
            if name.lower().endswith(_SUFFIXES_WITH_DEPTH) and (here / name).is_file():
                try:
                    with Image.open(here / name, formats=("PNG", "TIFF", "PPM")) as image:
                        found[is_mask, image.mode, image.size] += 1
                except (OSError, ValueError, Image.DecompressionBombError):
                    continue  # The recipe reports unreadable pictures.
    return found


def _deep_modes(root: Path | None) -> list[str]:
    """Return a list with "F" if `root` has float pictures, and "I" if integers of over 8 bits."""
    return sorted({mode[0] for is_mask, mode, _ in _headers(root) if not is_mask} & {"I", "F"})


def _segment_files(folder: Path, root: Path | None) -> dict[str, Any]:
    """Return, by name, the contents of the JSON files that the oldest segmentation runs lack.

    `mask_values.json` maps a mask's pixel values to classes. `usual_size.json` has the commonest
    size of the masks in `root`, if there are any.
    """
    listing, files = folder / "files/classes.txt", dict[str, Any]()
    classes = listing.read_bytes().splitlines() if listing.is_file() else []
    # Masks held class numbers, except those of Cityscapes. With an empty table the recipe works
    # out the values from the data, as it does for a new run.
    is_cityscapes = len(classes) == 19 and classes[:2] == [b"road", b"sidewalk"]
    values = [] if is_cityscapes else [*range(len(classes)), 255]
    files["mask_values.json"] = {str(value): value for value in values}
    for (is_mask, _, size), _ in _headers(root).most_common():
        if is_mask:
            files.setdefault("usual_size.json", list(size))
    return files


def _listed_pictures(names: Sequence[str]) -> list[str]:
    """Return the names with a known picture extension. The oldest runs ignored all other files."""
    return [name for name in names if name.lower().endswith(_SUFFIXES)]


def _share_of_each_class(names: Sequence[str], share: float) -> list[str]:
    """Return the pictures that the oldest classification runs held out for validation.

    They are a `share` of each class folder, ranked by a checksum of their position in `names`.
    """
    listed = _listed_pictures(names)
    paths = [name.split("/") for name in listed]
    levels = enumerate(zip(*paths, strict=False))
    class_depth = next((depth for depth, folders in levels if len(set(folders)) > 1), 0)
    classes = defaultdict(list)
    for position, parts in enumerate(paths):
        classes[parts[class_depth]].append(position)
    held = []
    for positions in classes.values():
        count = min(max(round(share * len(positions)), 1), len(positions) - 1)
        held += sorted(positions, key=lambda position: zlib.crc32(b"%d" % position))[:count]
    return [listed[position] for position in held]


def _every_tenth_picture(names: Sequence[str]) -> list[str]:
    return _listed_pictures(names)[::10]


def _random_tenth(names: Sequence[str]) -> list[str]:
    """Return the sentence pairs that the oldest translation runs held out for validation.

    They are a seeded random tenth, at most 1,000. Each is named "NAME#N" for the Nth copy of a
    pair, so other copies stay in the training data. Holding those out too would shorten the epoch,
    and a run could not resume inside it.
    """
    chosen = set(random.Random(0).sample(range(len(names)), min(max(len(names) // 10, 1), 1000)))
    held, copies = [], Counter[str]()
    for position, name in enumerate(names):
        copies[name] += 1
        if position in chosen:
            held.append(f"{name}#{copies[name]}")
    return held
