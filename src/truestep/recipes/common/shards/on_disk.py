"""Finding the shards in a folder, and grouping them by the split that their names give."""

import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from truestep.errors import InputError
from truestep.recipes.common.folders import SUFFIXES, split_in
from truestep.recipes.common.inventory import Inventory
from truestep.recipes.common.shards.parquet import ParquetShard
from truestep.recipes.common.shards.shard import Shard
from truestep.recipes.common.shards.tar import TarShard
from truestep.recipes.common.text import some

_TABLES, _TARS = (".parquet", ".pq", ".arrow"), (".tar", ".tar.gz", ".tgz")
_MOST_ILLUSTRATIONS = 10
"""A data set's README may show a few loose pictures, from one folder. More are data."""


def local_splits(
    tree: Inventory, is_other_data: Callable[[list[Path]], bool] | None
) -> dict[str, list[Shard]] | None:
    """Return the shards of pictures in `tree` by the name of their split, or None if it has none.

    Parquet files without pictures are skipped, since tar shards may have their metadata in them. A
    tar file beside other data is taken for the archive from which that data was unpacked.
    """
    paths = [str(tree.root)] if tree.root.is_file() else list(tree.paths())
    shards = [Path(path) for path in paths if path.lower().endswith(_TABLES + _TARS)]
    shards = [f for f in shards if f.is_file() and not f.match("cache-*.arrow")]
    tables: list[Shard] = [ParquetShard(f, f) for f in shards if f.suffix.lower() in _TABLES]
    tars: list[Shard] = [TarShard(f, f) for f in shards if f.suffix.lower() not in _TABLES]
    files = list(map(Path, paths)) if shards else []
    if not shards or (is_other_data and is_other_data(files)):
        return None
    loose = [file for file in files if file.suffix.lower() in SUFFIXES or not file.suffix]
    if len(loose) > _MOST_ILLUSTRATIONS or len({f.parent for f in loose if f.suffix}) > 1:
        if packed := [table.path for table in tables if _holds_pictures(table)]:
            repair = "To read the shards, leave the loose pictures out with ignore_files."
            tree.conflict(packed, f"holds pictures, beside {len(loose):,} loose ones", repair)
        return None

    if with_pictures := [table for table in tables if table.columns().pictures]:
        return _grouped(with_pictures, tree)
    groups = _grouped(tars, tree)
    previews = (members[0].columns() for members in groups.values())
    if any(each.pictures and len(each.pictures + each.values) > 1 for each in previews):
        return groups
    if tables and not loose:
        raise InputError(
            f"{tables[0].path} has no column of encoded pictures, as bytes or as the `Image` "
            f"feature of datasets. Its other columns are {some(tables[0].columns().values)}."
        )
    return None


def _holds_pictures(table: Shard) -> bool:
    try:
        return bool(table.columns().pictures)
    except InputError:
        return False


def _grouped(shards: list[Shard], tree: Inventory) -> dict[str, list[Shard]]:
    """Group shards by their path up to the last part that names a split, without its numbering.

    So `data/train-00001-of-00009.parquet` is in "data/train", and `val/a/7.tar` is in "val".
    """
    groups = defaultdict[str, list[Shard]](list)
    for shard in sorted(shards, key=lambda shard: _in_numeric_order(str(shard.path))):
        *folders, name = tree.name_of(shard.path).split("/")
        parts = [*folders, _without_numbering(name)]
        last = max((n for n, part in enumerate(parts) if split_in(part)), default=len(parts))
        groups["/".join(parts[: last + 1]).rstrip("/") or "."].append(shard)
    return dict(groups)


def _without_numbering(name: str) -> str:
    """Return a shard's name up to its first number, or the first after the name of its split."""
    stem = re.sub(r"\.[a-z]+(\.gz)?$", "", name, flags=re.IGNORECASE)
    starts = (stem[: number.start()] for number in re.finditer(r"\d+", stem))
    cut = next((start for start in starts if split_in(start) == split_in(stem)), stem)
    return re.sub(r"(?<![^-_. ])\d+[-_. ]", "", cut).rstrip("-_. ")


def _in_numeric_order(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)
