"""The shards of a data set on the Hugging Face Hub.

`datasets` says which files make up each split. They are downloaded into the Hub's usual cache and
read like local shards, so a split that is not used is never fetched.
"""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError

from truestep.errors import InputError
from truestep.recipes.common.hub import (
    HubName,
    NotOnHub,
    find_commit,
    import_datasets,
    open_hub,
    reading,
)
from truestep.recipes.common.shards import cache
from truestep.recipes.common.shards.parquet import ParquetShard
from truestep.recipes.common.shards.shard import Shard
from truestep.recipes.common.shards.tar import TarShard
from truestep.recipes.common.text import some

_SHARDED = ("parquet", "arrow", "webdataset")


def hub_splits(text: str, commits: dict[str, str]) -> dict[str, Callable[[], list[Shard]]]:
    """Return a function that fetches the shards of each split, by the split's name on the Hub.

    The arguments are those of `hub_listing`.
    """
    hub, listing = hub_listing(text, commits)
    if listing["format"] not in (*_SHARDED, "imagefolder"):
        raise InputError(
            f"{hub.name} on the Hub holds {listing['format']} files, but pictures are read from "
            "Parquet, tar shards or folders. Check --data."
        )
    return {split: partial(_shards, text, hub, listing, split) for split in listing["files"]}


def download(hub: HubName, name: str) -> Path:
    """Return the local copy of the data set's file `name`, which is fetched unless it is cached."""
    with reading(f"{name} of {hub.name}"):
        return Path(hf_hub_download(hub.name, name, repo_type="dataset", revision=hub.revision))


def hub_listing(text: str, commits: dict[str, str]) -> tuple[HubName, dict[str, Any]]:
    """Return the data set's name at its commit, and its "format", "files" by split and "features".

    Args:
        text: OWNER/NAME[:SUBSET][@REVISION].
        commits: The commit to read, by `text`. If it has none, the newest is read, and is added.
            Without a network, the newest is the last that was read on this machine.
    """
    if text not in commits:
        try:
            commits[text] = find_commit(text)
            cache.store(_entry(text), commits[text])
        except NotOnHub:
            if not (last := cache.load(_entry(text))):
                raise
            commits[text] = last
    hub = HubName.parse(text)._replace(revision=commits[text])
    if not (listing := cache.load(_entry(hub))):
        listing = _listing(hub)
        cache.store(_entry(hub), listing)
    return hub, listing


def hub_file(text: str, commits: dict[str, str], name: str) -> Path | None:
    """Fetch the file `name` at the commit that `hub_splits` read, if the data set has it."""
    repo, where = HubName.parse(text).name, {"repo_type": "dataset", "revision": commits[text]}
    found = try_to_load_from_cache(repo, name, **where)  # It also knows that a file is absent.
    if found is None:
        with reading(f"{name} of {repo}"), suppress(EntryNotFoundError):
            found = hf_hub_download(repo, name, repo_type="dataset", revision=commits[text])
    return Path(found) if isinstance(found, str) else None


def _entry(name: str | HubName) -> Path:
    return (
        cache.cache_folder() / f"hub-{hashlib.sha256(ascii(name).encode()).hexdigest()[:32]}.json"
    )


def _listing(hub: HubName) -> dict[str, Any]:
    """Return the data set's format, the files of each split, and the features in its card."""
    datasets, place = import_datasets(hub.name), f"hf://datasets/{hub.name}"
    with reading(hub.name):
        try:
            builder = datasets.load_dataset_builder(place, hub.subset, revision=hub.revision)
        except ValueError:
            names = datasets.get_dataset_config_names(place, revision=hub.revision)
            if hub.subset in names or (hub.subset is None and len(names) < 2):
                raise
            raise InputError(
                f"{hub.name} has the subsets {some(names, 20)}. Name one, as in "
                f"--data {hub.name}:{names[0]}"
            ) from None
    start = f"{place}@{hub.revision}/"
    files = {
        str(split): [url.removeprefix(start) for url in urls]
        for split, urls in builder.config.data_files.items()
    }
    features = builder.info.features
    return {"format": builder.name, "files": files, "features": features and features.to_dict()}


def _shards(text: str, hub: HubName, listing: dict[str, Any], split: str) -> list[Shard]:
    if listing["format"] not in _SHARDED:  # `datasets` lists loose pictures in an Arrow file.
        files = [Path(file["filename"]) for file in open_hub(*hub)[split].cache_files]
        return [ParquetShard(Path(text, file.name), file) for file in files]
    shards: list[Shard] = []
    for name in listing["files"][split]:
        file = download(hub, name)
        if listing["format"] == "webdataset":
            shards.append(TarShard(Path(text, name), file))
        else:
            shards.append(ParquetShard(Path(text, name), file, listing["features"] or {}))
    return shards
