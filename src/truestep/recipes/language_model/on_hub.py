"""The files of a data set on the Hugging Face Hub, by split."""

import fnmatch
import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants

from truestep.errors import InputError
from truestep.recipes.common.hub import HubName, NotOnHub, open_hub
from truestep.recipes.common.shards.on_hub import download, hub_listing
from truestep.recipes.common.text import some
from truestep.recipes.language_model.records import SUFFIXES, suffix_of
from truestep.recipes.language_model.splits import Files, split_named

logger = logging.getLogger("truestep")


def hub_files(text: str, commits: dict[str, str], ignore: Sequence[str]) -> dict[str, Files]:
    """Download a data set, and group its files by the split that the Hub's name for it gives.

    The files are read as they were written. Only other formats are converted by `datasets`.

    Args:
        text: OWNER/NAME[:SUBSET][@REVISION].
        commits: The commit to read, by `text`. If it has none, the newest is read, and is added.
        ignore: Globs of the Hub's splits to leave out.
    """
    try:
        hub, listing = hub_listing(text, commits)
        listed = listing["files"]
    except NotOnHub as error:
        hub, listed = HubName.parse(text), _prepared_splits(text, error)
    groups: dict[str | None, list[str]] = {}
    for name in listed:
        if not any(fnmatch.fnmatchcase(name, glob) for glob in ignore):
            groups.setdefault(split_named(name), []).append(name)
    for split, names in groups.items():
        if split and names[1:]:
            raise InputError(
                f"{text} has several {split} splits: {some(names)}. Leave all but one out, as in "
                f"'ignore_files=[{names[-1]}]'."
            )
    if "train" not in groups and None in groups:
        groups["train"] = groups.pop(None)
    elif unnamed := groups.pop(None, None):
        logger.warning("Not read, since their names say no split: %s.", some(unnamed))
    if not groups:
        raise InputError(f"ignore_files leaves none of the splits of {text}.")

    files: dict[str, Files] = {}
    for split, names in groups.items():
        logger.info("Read as %s: %s of %s.", split, some(names), text)
        files[str(split)] = {
            path: hub.name.partition("/")[2] if split_named(name) else name
            for name in names
            for path in _paths(hub, name, listed[name])
        }
    return files


def _prepared_splits(text: str, error: NotOnHub) -> dict[str, list[str]]:
    """Under HF_HUB_OFFLINE, return the splits that `datasets` has cached, each without files."""
    if constants.HF_HUB_OFFLINE:
        with suppress(InputError):
            return {split: [] for split in open_hub(*HubName.parse(text))}
    raise error


def _paths(hub: HubName, split: str, names: list[str]) -> list[Path]:
    if names and all(suffix_of(Path(name)) in SUFFIXES for name in names):
        return [download(hub, name) for name in names]
    return [Path(file["filename"]) for file in open_hub(*hub)[split].cache_files]
